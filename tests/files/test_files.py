"""Files as people have them."""

import csv
import io
import shutil
import struct
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmpretrain.datasets import PackInputs
from PIL import Image, ImageFile, PngImagePlugin

from mmgpuaug import UsageError
from mmgpuaug.files import LoadOptions
from mmgpuaug.lazy import ReadOptions

from ..loader.support import Files, sources_of
from ..support import (
    build,
    error,
    flower_config,
    images_of,
    log_of,
    our_loader,
    photo_paths,
    preprocessor_for,
    stock,
)

MODES = ['worker', 'device']
pytestmark = pytest.mark.usefixtures('nvimgcodec')


def loaded(paths, decode='worker', stock_arguments=(), steps=(), **options):
    """The one batch that our loader makes of these files."""
    first = mmcv.LoadImageFromFile(**dict(stock_arguments))
    dataset = Files(paths, [first, *map(stock, steps), PackInputs()])
    load, read = LoadOptions(**options), ReadOptions(device_kinds=decode == 'device')
    return next(iter(our_loader(dataset, load=load, read=read)))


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


@pytest.mark.slow
@pytest.mark.parametrize('decode', MODES)
def test_awkward_files_in_one_batch(awkward, backend, decode):
    nvjpeg = decode == 'device' and backend[1].type == 'cuda'  # it rounds its own way
    batch = loaded(awkward, decode)
    assert sum(map(bool, sources_of(batch).jpegs)) == (10 if decode == 'device' else 0)
    for ours, path in zip(images_of(preprocessor_for([], backend)(batch)), awkward, strict=True):
        assert error(ours, as_stock(path)) <= 0.5 * nvjpeg, path
    steps = [
        dict(type='CenterCrop', crop_size=(41, 30)),
        dict(type='Resize', scale=24, backend='pillow'),
    ]
    result = preprocessor_for([], backend)(loaded(awkward, decode, steps=steps))
    for ours, path in zip(images_of(result), awkward, strict=True):
        crop = mmcv.CenterCrop((41, 30))(dict(img=as_stock(path)))['img']
        assert error(ours, mmcv.imresize(crop, (24, 24), backend='pillow')) <= 0.5 + 0.5 * nvjpeg, (
            path
        )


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
def test_a_bad_file_is_named(broken, name, decode):
    with pytest.raises(UsageError, match=f'Cannot load .*files/{name}.jpg: '):
        loaded([broken / f'{name}.jpg'], decode)


@pytest.mark.parametrize('decode', MODES)
def test_training_may_skip_and_count_but_validation_never(broken, data, tmp_path, decode):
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
        mock.patch('cv2.imdecode', side_effect=AssertionError),
        pytest.raises(UsageError, match=r'300 x 200.*max_pixels is 59,999'),
    ):
        loaded([tmp_path / 'a'], max_pixels=59_999)
    assert loaded([tmp_path / 'a'], max_pixels=60_000)['inputs'][0].shape == (3, 200, 300)


def test_the_default_limit_stops_a_bomb(tmp_path):
    Image.new('1', (20_000, 20_000)).save(tmp_path / 'bomb.png')
    with pytest.raises(UsageError, match='20000 x 20000'):
        loaded([tmp_path / 'bomb.png'])


def huge_webp(path):
    Image.new('RGB', (16, 16)).save(path, 'WEBP', lossless=True)
    content = bytearray(path.read_bytes())
    struct.pack_into('<I', content, 21, 15_999 << 14 | 15_999)
    path.write_bytes(content)
    return '16000 x 16000', {}


def png_with_a_long_text(path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text('notes', 'x' * 2_000_000, zip=True)
    Image.new('1', (15_000, 15_000)).save(path, 'PNG', pnginfo=notes)
    return '15000 x 15000', {}


def too_large_for_pillow(path):
    Image.new('1', (17_000, 11_000)).save(path, 'PNG')
    return '187000000 pixels', dict(imdecode_backend='pillow')


@pytest.mark.parametrize('make', [huge_webp, png_with_a_long_text, too_large_for_pillow])
def test_an_oversized_file_is_refused_by_path_and_can_be_skipped(data, tmp_path, make):
    size, arguments = make(tmp_path / 'huge')
    good, skipped = photo_paths(data, 1)[0], torch.zeros(1)
    with (
        mock.patch('cv2.imdecode', side_effect=AssertionError),
        mock.patch.object(ImageFile.ImageFile, 'load', side_effect=AssertionError),
        pytest.raises(UsageError, match=f'Cannot load .*/huge: .*{size}'),
    ):
        loaded([tmp_path / 'huge'], stock_arguments=arguments, skipped=skipped)
    batch = loaded([tmp_path / 'huge', good], stock_arguments=arguments, skipped=skipped, skip=True)
    assert [one.img_path for one in batch['data_samples']] == [str(good)] * 2 and skipped >= 1


def test_a_small_png_with_a_long_text_loads_as_in_stock(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text('notes', 'x' * 2_000_000, zip=True)
    Image.effect_noise((30, 20), 50).save(tmp_path / 'a.png', pnginfo=notes)
    assert np.array_equal(loaded([tmp_path / 'a.png'])['inputs'][0].permute(1, 2, 0), as_stock(tmp_path / 'a.png'))  # fmt: skip
    with pytest.raises(UsageError, match=r'Cannot load .*/a\.png: '):  # as stock cannot either
        loaded([tmp_path / 'a.png'], stock_arguments=dict(imdecode_backend='pillow'))
