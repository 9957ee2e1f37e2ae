"""``open_image`` through the loader, against ``Image.open(path).convert('RGB')``."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, UnidentifiedImageError
from torchvision.transforms import v2

import mmgpuaug
from mmgpuaug.files import EncodedImage, LoadOptions, Opener
from mmgpuaug.files.pillow import FILE_SYSTEM, PillowDecoder
from mmgpuaug.files.reader import Reader
from mmgpuaug.lazy import making

WHOLE = v2.PILToTensor()


class Files(torch.utils.data.Dataset):
    def __init__(self, files, transform=WHOLE, opened=mmgpuaug.open_image):
        self.files, self.transform, self.opened = files, transform, opened

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(self.opened(self.files[index]))


def by_pillow(file):
    with Image.open(file) as image:
        return image.convert('RGB')


def loader_of(dataset, cache=False):
    return mmgpuaug.DataLoader(dataset, 8, collate_fn=list, cache=cache)


def assert_pillows(loader):
    theirs = Files(loader.dataset.files, loader.dataset.transform, by_pillow)
    ours = [image for batch in loader for image in batch]
    assert [str(f) for n, f in enumerate(theirs.files) if not torch.equal(ours[n], theirs[n])] == []


@pytest.fixture
def jpeg(data):
    return (data / 'formats/pillow/flower.jpg').read_bytes()


@pytest.mark.filterwarnings('ignore:Palette images with Transparency')
def test_every_format_has_pillows_pixels_and_waits(data):
    files = sorted(
        path for path in data.glob('formats/*/*.*') if path.suffix not in ('.txt', '.md')
    )
    assert len(files) > 60
    with mock.patch.object(making, 'rendered', wraps=making.rendered) as rendered:
        assert_pillows(loader_of(Files(files)))
    assert not rendered.called


def test_a_window_of_a_jpeg_is_not_turned_by_its_exif(data):
    files = sorted(data.glob('formats/exif/*.jpg'))[1::2]
    windows = mock.patch.object(
        EncodedImage, 'decode_window', autospec=True, side_effect=EncodedImage.decode_window
    )
    with windows as decode:
        assert_pillows(loader_of(Files(files, v2.Compose([v2.CenterCrop((101, 203)), WHOLE]))))
    assert [call.args[2].max() < 210 for call in decode.call_args_list] == [True] * len(files)


def test_the_cards_decoder_gets_a_file_with_no_exif_and_the_stored_window(data):
    path = str(data / 'formats/exif/Landscape_6.jpg')
    file = Opener(LoadOptions(), Reader(), FILE_SYSTEM, PillowDecoder.now(), turns=False).put_off(
        path
    )
    sent = np.empty(len(file.data), np.uint8)
    record = file.write_encoded(np.array([1500, 20]), np.array([40, 60]), sent)
    assert (record.orientation, record.whole, record.window) == (
        1,
        (1800, 1200),
        [1500, 20, 40, 60],
    )
    assert not Image.open(io.BytesIO(sent)).getexif()


def test_a_later_epoch_comes_from_the_cache(data):
    files = [data / 'formats/pillow' / name for name in ('flower.jpg', 'hopper.gif', 'pal8.bmp')]
    loader = loader_of(Files(files), cache='16MB')
    assert_pillows(loader)
    with (
        mock.patch.object(EncodedImage, 'decode', side_effect=AssertionError),
        mock.patch.object(PillowDecoder, '__call__', side_effect=AssertionError),
    ):
        assert_pillows(loader)


def test_the_cache_keeps_apart_what_other_decoders_make_of_a_file(jpeg):
    from mmgpuaug.zoos.mmcv.loading import MmcvDecoder

    decoders = MmcvDecoder(), PillowDecoder('1', False), PillowDecoder('1', True)
    assert len({EncodedImage(jpeg, '', decoder).digest for decoder in decoders}) == 3


def test_outside_the_loader_it_is_an_ordinary_image(data):
    path = data / 'formats/exif/Landscape_6.jpg'
    image = mmgpuaug.open_image(path)
    assert type(image) is Image.Image and image == by_pillow(path)


def test_it_takes_names_of_any_type_and_open_files(data, jpeg):
    path, moved_on = data / 'formats/pillow/hopper.png', io.BytesIO(jpeg)
    moved_on.read(5)
    assert_pillows(loader_of(Files([path, str(path), bytes(path), moved_on])))
    assert not moved_on.closed


@pytest.mark.parametrize(
    'content, error',
    [
        (lambda jpeg: None, FileNotFoundError),
        (lambda jpeg: b'', UnidentifiedImageError),
        (lambda jpeg: b'no image', UnidentifiedImageError),
        (lambda jpeg: jpeg[: len(jpeg) // 2], OSError),
        # Its header passes, so only the decoding that was put off finds the fault.
        (lambda jpeg: jpeg.replace(b'\xff\xdb', b'\xff\xfe'), OSError),
    ],
)
def test_a_bad_file_raises_pillows_error_where_a_dataset_can_catch_it(
    tmp_path, jpeg, content, error
):
    path, bad = tmp_path / 'bad.jpg', content(jpeg)
    if bad is not None:
        path.write_bytes(bad)
    with pytest.raises(error) as theirs:
        by_pillow(path)
    with pytest.raises(error) as ours:
        list(loader_of(Files([path])))
    assert (ours.type, str(ours.value)) == (theirs.type, str(theirs.value))

    def forgiving(file):
        try:
            return mmgpuaug.open_image(file)
        except error:
            return Image.new('RGB', (2, 3))

    ((good, blank),) = loader_of(Files([io.BytesIO(jpeg), path], opened=forgiving))
    assert (good.shape, blank.shape) == ((3, 360, 480), (3, 3, 2))


def test_pillows_own_settings_hold(tmp_path, jpeg):
    (cut := tmp_path / 'cut.jpg').write_bytes(jpeg[: len(jpeg) // 2])
    loader = loader_of(Files([cut]), cache='16MB')
    with mock.patch.object(ImageFile, 'LOAD_TRUNCATED_IMAGES', True):
        assert_pillows(loader)
    with pytest.raises(OSError, match='truncated'):
        list(loader)
    with (
        mock.patch.object(Image, 'MAX_IMAGE_PIXELS', 1000),
        pytest.raises(Image.DecompressionBombError),
    ):
        list(loader_of(Files([io.BytesIO(jpeg)])))
