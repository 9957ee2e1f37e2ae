"""Files as people have them."""

import csv
import io
import shutil
import struct
from importlib.util import find_spec
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmengine.dataset import BaseDataset, default_collate
from PIL import Image
from torch.utils.data import DataLoader

from mmgpuaug import PackRawInputs, UsageError
from mmgpuaug.feed import FeedLoader, FeedOptions, upload
from mmgpuaug.files import LoadOptions

from ..support import build, error, flower_config, images_of, log_of, photo_paths, preprocessor_for

MODES = [
    'worker',
    pytest.param(
        'device', marks=pytest.mark.skipif(not find_spec('torchcodec'), reason='needs torchcodec')
    ),
]


class Files(BaseDataset):
    def __init__(self, paths, pipeline):
        super().__init__(pipeline=pipeline, serialize_data=False, lazy_init=True)
        self.data_list, self._fully_initialized = [dict(img_path=path) for path in paths], True


def loaded(paths, decode='worker', stock_arguments=(), **options):
    """The one batch that our loader makes of these files."""
    dataset = Files(
        paths, [mmcv.LoadImageFromFile(**dict(stock_arguments)), PackRawInputs('train')]
    )
    load = LoadOptions(on_device=decode == 'device', **options)
    stock = DataLoader(dataset, len(paths), collate_fn=default_collate)
    return next(iter(FeedLoader(stock, FeedOptions(load=load))))


def as_stock(path, **arguments):
    return mmcv.LoadImageFromFile(**arguments)(dict(img_path=str(path)))['img']


@pytest.fixture(scope='module')
def formats(data):
    with open(data / 'formats' / 'index.csv') as file:
        paths = [data / 'formats' / row['path'] for row in csv.DictReader(file)]
    assert len(paths) == 69
    return [paths[k] for k in np.random.default_rng(0).permutation(len(paths))]


@pytest.mark.parametrize('decode', MODES)
def test_every_format_in_mixed_batches(formats, data, decode):
    paths = formats + photo_paths(data, 30)
    for start in range(0, len(paths), 11):
        batch = loaded(paths[start : start + 11], decode)
        staged = batch['inputs']
        for i, path in enumerate(paths[start : start + 11]):
            assert np.array_equal(staged[i].permute(1, 2, 0), as_stock(path)), path
            assert batch['data_samples'][i].ori_shape == staged[i].shape[1:]


@pytest.fixture
def awkward(data, tmp_path):
    """Small files: every EXIF turn, grey, progressive, CMYK, and a PNG named .jpg."""
    photo = Image.open(photo_paths(data, 1)[0]).resize((75, 50))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        photo.save(tmp_path / f'{orientation}.jpg', exif=exif)
    photo.convert('L').save(tmp_path / 'grey.jpg')
    photo.convert('CMYK').save(tmp_path / 'cmyk.jpg')
    photo.save(tmp_path / 'progressive.png', 'JPEG', progressive=True)
    photo.save(tmp_path / 'png.jpg', 'PNG')
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize('decode', MODES)
def test_case_14_awkward_files_in_one_batch(awkward, backend, decode):
    nvjpeg = decode == 'device' and backend[1].type == 'cuda'  # it rounds and upsamples its own way
    batch = loaded(awkward, decode)
    assert sum(map(bool, batch['inputs'].sources.jpegs)) == (10 if decode == 'device' else 0)
    for ours, path in zip(images_of(preprocessor_for([], backend)(batch)), awkward, strict=True):
        assert error(ours, as_stock(path)) <= 4 * nvjpeg, path
    steps = [
        dict(type='CenterCrop', crop_size=(41, 30)),
        dict(type='Resize', scale=24, backend='pillow'),
    ]
    result = preprocessor_for(steps, backend)(loaded(awkward, decode))
    for ours, path in zip(images_of(result), awkward, strict=True):
        crop = mmcv.CenterCrop((41, 30))(dict(img=as_stock(path)))['img']
        assert error(ours, mmcv.imresize(crop, (24, 24), backend='pillow')) <= 0.5 + 3 * nvjpeg, (
            path
        )


@pytest.mark.parametrize('planar', [False, True])
def test_the_cuda_decoding_path_with_either_layout(awkward, planar):
    """The host decoder stands in for nvJPEG."""
    real = pytest.importorskip('torchcodec.decoders').decode_jpeg

    def decode(files, device):
        return [image.contiguous() if planar else image for image in real(files)]

    on_cuda = upload._decode_on_cuda
    with (
        mock.patch.object(upload, 'device_decoder', return_value=decode),
        mock.patch.object(
            upload, '_decode_on_cuda', lambda *a: on_cuda(*a[:3], torch.device('cpu'))
        ),
    ):
        batch = loaded(awkward, 'device')['inputs'].sources
        encoded = [i for i, jpeg in enumerate(batch.jpegs) if jpeg]
        images = upload._with_decoded(batch, encoded, torch.device('cuda'))
    assert all(np.array_equal(images.tensor(i), as_stock(path)) for i, path in enumerate(awkward))


@pytest.mark.parametrize('decode', MODES)
def test_damage_that_stock_reads_past_gives_stocks_pixels(awkward, tmp_path, decode):
    turned = awkward[5].read_bytes()
    exif = turned[turned.index(b'\xff\xe1') :]
    exif = exif[: 2 + struct.unpack_from('>H', exif, 2)[0]]
    variants = [
        turned + b'trailing bytes',
        turned[:-60] + b'\xff\xd9',
        turned.replace(b'Exif\0\0MM', b'Exif\0\0XX'),
        awkward[2].read_bytes()[:2] + exif + awkward[2].read_bytes()[2:],  # two that disagree
        turned[:2] + b'\xff' + turned[2:],
    ]
    for variant in variants:
        (tmp_path / 'v.jpg').write_bytes(variant)
        staged = loaded([tmp_path / 'v.jpg'], decode)['inputs']
        assert np.array_equal(staged[0].permute(1, 2, 0), as_stock(tmp_path / 'v.jpg'))


@pytest.mark.parametrize(
    'arguments',
    [
        dict(color_type='grayscale'),
        dict(imdecode_backend='pillow'),
        dict(color_type='color_ignore_orientation'),
    ],
)
def test_the_stock_steps_arguments_hold(awkward, arguments):
    packed = loaded(awkward, 'device', arguments)['inputs']
    for i, path in enumerate(awkward):
        assert np.array_equal(
            packed[i].permute(1, 2, 0), np.atleast_3d(as_stock(path, **arguments))
        )


@pytest.fixture
def broken(data, tmp_path):
    folder, good = tmp_path / 'files', photo_paths(data, 6)
    folder.mkdir()
    for path in good:
        shutil.copy(path, folder)
    png = io.BytesIO()
    Image.open(good[0]).save(png, 'PNG')
    contents = dict(
        cut=good[0].read_bytes()[:9000], cut_png=png.getvalue()[:9000], empty=b'', text=b'<html>'
    )
    for name, content in contents.items():
        (folder / f'{name}.jpg').write_bytes(content)
    names = [path.name for path in good] + [f'{name}.jpg' for name in (*contents, 'missing')]
    (folder / 'list.txt').write_text(''.join(f'{name} 0\n' for name in names))
    return folder


@pytest.mark.parametrize('decode', MODES)
@pytest.mark.parametrize('name', ['cut', 'cut_png', 'empty', 'text', 'missing'])
def test_case_15_a_bad_file_is_named(broken, name, decode):
    with pytest.raises(UsageError, match=f'Cannot load .*files/{name}.jpg: '):
        loaded([broken / f'{name}.jpg'], decode)


@pytest.mark.parametrize('decode', MODES)
def test_case_15_training_may_skip_and_count_but_validation_never(broken, data, tmp_path, decode):
    cfg = flower_config(
        data, tmp_path, workers=1, gpuaug=dict(on_bad_file='skip', decode=decode, workers=False)
    )
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.update(data_root=str(broken), ann_file='list.txt', indices=None)
    cfg.val_dataloader.dataset.pipeline[0] = dict(type='LoadImageFromFile', ignore_empty=True)
    runner = build(cfg)
    with pytest.raises(UsageError, match=r'Cannot load .*files/cut'):
        runner.train()
    skipped = int(runner._skipped.sum())
    assert (
        runner.iter == 2
        and skipped >= 5
        and f'a bad file was skipped {skipped} time(s)' in log_of(runner)
    )


@pytest.mark.parametrize('kind', ['JPEG', 'PNG', 'BMP'])
def test_a_huge_image_is_refused_from_its_header(tmp_path, kind):
    Image.new('RGB', (300, 200)).save(tmp_path / 'a', kind)
    with (
        mock.patch('mmcv.imfrombytes', side_effect=AssertionError),
        pytest.raises(UsageError, match=r'300 x 200.*max_pixels is 59,999'),
    ):
        loaded([tmp_path / 'a'], max_pixels=59_999)
    assert loaded([tmp_path / 'a'], max_pixels=60_000)['inputs'][0].shape == (3, 200, 300)


def test_the_default_limit_stops_a_bomb(tmp_path):
    Image.new('1', (20_000, 20_000)).save(tmp_path / 'bomb.png')
    with pytest.raises(UsageError, match='20000 x 20000'):
        loaded([tmp_path / 'bomb.png'])
