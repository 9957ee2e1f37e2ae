"""A window, a shrunk image and a cached one give the model what the whole image gives."""

import collections
import ctypes
import itertools
import multiprocessing
import re
import struct
from pathlib import Path
from unittest import mock

import cv2
import mmcv
import numpy as np
import psutil
import pytest
import torch

from mmgpuaug.cache import CacheRoom
from mmgpuaug.files import EncodedImage, nvcodec
from mmgpuaug.kernels.memory import release_host_buffers
from mmgpuaug.lazy import reading

from ..support import (
    LOAD,
    PACK,
    InMemory,
    error,
    images_of,
    noise,
    our_loader,
    photo_paths,
    photos,
    preprocessor_for,
    python,
    stock,
    stock_images,
    stock_samples,
)
from .support import file_loader, jpeg, model_input, sources_of

pytestmark = pytest.mark.usefixtures('nvimgcodec')
SAMPLINGS = ['4:4:4', '4:2:2', '4:2:0', 'grey']
EXTRAS = [{}, dict(progressive=True), dict(restart_marker_blocks=3), dict(restart_marker_rows=1)]
RESIZE = dict(type='Resize', scale=40)


@pytest.fixture
def windows(monkeypatch):
    """Whether each call of the window decoder has worked."""
    nvcodec.window_decoder()
    calls, real = [], nvcodec.JpegDecoder.decode_into

    def counted(*arguments):
        calls.append(real(*arguments))
        return calls[-1]

    monkeypatch.setattr(nvcodec.JpegDecoder, 'decode_into', counted)
    return calls


def scatter(rng, photo, folder):
    """Eight files, one of each turn. Their noise makes a wrong chroma sample or row show."""
    paths = []
    for turn in range(1, 9):
        height, width = rng.integers(280, 420, size=2).tolist()
        image = mmcv.imresize(photo, (width, height)) // 2 + noise(height, width, 3, seed=turn) // 2
        paths.append(folder / f'{turn}.jpg')
        paths[-1].write_bytes(jpeg(image, rng.choice(SAMPLINGS), turn, **rng.choice(EXTRAS)))
    paths.append(folder / 'other.png')
    mmcv.imwrite(image, str(paths[-1]))
    return paths


def recipes(rng):
    scaling = dict(
        interpolation=str(rng.choice(['nearest', 'bilinear', 'bicubic'])),
        backend=str(rng.choice(['cv2', 'pillow'])),
    )
    size, corner = rng.integers(8, 200, size=2).tolist(), rng.integers(-20, 270, size=2).tolist()
    crop = dict(type='RandomResizedCrop', scale=40, crop_ratio_range=(0.01, 0.6), **scaling)
    flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
    edge, centre = (
        dict(type='ResizeEdge', scale=70, **scaling),
        dict(type='CenterCrop', crop_size=56),
    )
    pad = dict(type='Pad', pad_to_square=True, padding_mode='reflect')
    return [
        [crop, flip],
        [flip, dict(type='RandomCrop', crop_size=tuple(size))],
        [dict(type='CropWindow', size=tuple(size), anchor=tuple(corner)), crop],
        [edge, centre],
        [edge, crop, dict(type='Rotate', angle=20, prob=1.0)],
        [dict(type='CenterCrop', crop_size=150), dict(type='RotateToPortrait'), crop],
        [dict(type='RandomCrop', crop_size=120, padding=9), dict(type='AutoContrast', prob=1.0)],
        [pad, {**RESIZE, **scaling}, flip],
    ]  # fmt: skip


def masks(path):
    height, width = mmcv.imread(str(path)).shape[:2]
    return dict(gt_seg_map=noise(height, width), gt_masks=noise(2, height, width) > 128)


def assert_same(ours, theirs):
    assert torch.equal(ours['inputs'], theirs['inputs'])
    for a, b in zip(ours['data_samples'], theirs['data_samples'], strict=True):
        assert (a.img_shape, a.ori_shape) == (b.img_shape, b.ori_shape)
        assert all(torch.equal(a.get(key), b.get(key)) for key in b.keys() if 'gt_' in key)  # noqa: SIM118


@pytest.mark.slow
@pytest.mark.parametrize('seed', range(4))
def test_every_way_of_reading_gives_the_same_input(data, tmp_path, monkeypatch, windows, seed):
    monkeypatch.setattr(reading, 'LARGE_PIXELS', 40_000 if seed % 2 else 1 << 20)
    rng, ways = np.random.default_rng(seed), collections.Counter()
    paths = scatter(rng, photos(data, 4)[seed], tmp_path)
    for steps in recipes(rng):

        def read(steps=steps, **options):
            return model_input(file_loader(paths, steps, fields=masks, **options), seed)

        whole, expected = read(windows=False)
        assert whole.shortcut is None and len(expected['data_samples'][0].gt_masks) == 2
        room = CacheRoom(1 << 24, len(paths))
        for options in ({}, dict(device_kinds=True), dict(cache=room), dict(cache=room)):
            sources, result = read(**options)
            assert_same(result, expected)
            ways.update(shrunk=bool(sources.shortcut and sources.shortcut.done.any()))
            ways.update(smaller=bool(sources.starts[-1] < whole.starts[-1] / 2))
        assert room.use == dict(hits=len(paths), images=2 * len(paths))
    assert len(windows) > 12 and all(windows) and ways['shrunk'] and ways['smaller'] > 12


@pytest.mark.parametrize('sampling', SAMPLINGS)
def test_a_window_has_stocks_pixels_in_every_turn(tmp_path, windows, sampling):
    rng, paths = np.random.default_rng(0), []
    for turn in range(1, 9):
        paths.append(tmp_path / f'{turn}.jpg')
        image = noise(*rng.integers(290, 330, size=2), 3, seed=turn)
        paths[-1].write_bytes(jpeg(image, sampling, turn, **EXTRAS[turn % 4]))
    for x, y, side in [(0, 0, 9), (15, 17, 1), (16, 32, 16), (131, 77, 101), (250, 3, 40)]:
        step = dict(type='CropWindow', size=(side, side + 5), anchor=(x, y))
        found = images_of(model_input(file_loader(paths, [step]))[1])
        for ours, path in zip(found, paths, strict=True):
            assert error(ours, mmcv.imread(str(path))[y : y + side + 5, x : x + side]) == 0
    assert windows == [True] * 24  # none of a progressive file, and none of one pixel


def test_of_a_large_image_that_is_scaled_and_then_cut_only_that_part_is_decoded(
    data, tmp_path, monkeypatch, windows
):
    monkeypatch.setattr(reading, 'LARGE_PIXELS', 40_000)
    rng = np.random.default_rng(0)
    paths = scatter(rng, photos(data, 1)[0], tmp_path)
    flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
    for seed, scaling in enumerate(itertools.product(['bicubic', 'lanczos'], ['cv2', 'pillow'])):
        resize = dict(type='Resize', scale=(170, 150), interpolation=scaling[0], backend=scaling[1])
        steps = [flip, resize, dict(type='RandomCrop', crop_size=(40, 55)), flip]
        expected = model_input(file_loader(paths, steps, windows=False), seed)[1]
        assert_same(model_input(file_loader(paths, steps), seed)[1], expected)
    assert len(windows) >= 12 and all(windows)


def test_an_image_that_a_full_cache_lacks_is_read_as_with_no_cache(data):
    paths = photo_paths(data, 8)
    steps = [dict(type='ResizeEdge', scale=128), dict(type='CenterCrop', crop_size=112)]
    plain, expected = model_input(file_loader(paths, steps))
    room = CacheRoom(140_000, len(paths))  # for three
    model_input(file_loader(paths, steps, room))
    room.use.clear()
    with mock.patch.object(reading.Reading, '_resampled', side_effect=AssertionError):
        sources, result = model_input(file_loader(paths, steps, room))
    assert_same(result, expected)
    assert (room.use['hits'], room.use['images']) == (3, 8)
    lengths = np.diff(sources.starts).tolist()
    assert lengths == [3 * 112 * 112] * 3 + np.diff(plain.starts).tolist()[3:]


def test_without_the_library_decoding_stops_below_the_window(data, tmp_path, monkeypatch):
    monkeypatch.setattr(nvcodec, 'window_decoder', lambda: None)
    image, paths = photos(data, 1)[0][:200, :200] // 2 + noise(200, 200, 3) // 2, []
    for number, (sampling, extra) in enumerate(itertools.product(SAMPLINGS, EXTRAS)):
        paths.append(tmp_path / f'{number}.jpg')
        paths[-1].write_bytes(jpeg(image, sampling, **extra))
    for top in (0, 31, 32, 77):
        steps = [dict(type='CropWindow', size=(50, 1 + top), anchor=(9, top))]
        sources, result = model_input(file_loader(paths, steps))
        for ours, path in zip(images_of(result), paths, strict=True):
            assert error(ours, mmcv.imread(str(path))[top : 2 * top + 1, 9:59]) == 0
        heights = [200 if 'progressive' in extra else 2 * top + 3 for extra in EXTRAS]
        assert sources.images.sizes.tolist() == [[height, 200] for height in heights] * 4

    monkeypatch.setattr(reading, 'LARGE_PIXELS', 20_000)  # the worker scales these
    steps = [dict(type='Resize', scale=60), dict(type='RandomCrop', crop_size=20)]
    expected, real = model_input(file_loader(paths, steps, windows=False))[1], EncodedImage._decode_whole  # fmt: skip
    with mock.patch.object(EncodedImage, '_decode_whole', autospec=True, side_effect=real) as spy:
        assert_same(model_input(file_loader(paths, steps))[1], expected)
    assert sum(len(call.args[1]) < 200 for call in spy.call_args_list) >= 4


@pytest.mark.parametrize('library', [True, False])
def test_a_window_of_a_damaged_file_that_stock_reads_has_stocks_pixels(
    data, tmp_path, monkeypatch, library
):
    """Both ways to a window stop early, and so meet other damage than stock's decoder."""
    if not library:
        monkeypatch.setattr(nvcodec, 'window_decoder', lambda: None)
    rng, path = np.random.default_rng(0), tmp_path / 'a.jpg'
    image, outcomes = mmcv.imresize(photos(data, 1)[0], (400, 360)), collections.Counter()
    steps = [dict(type='CropWindow', size=(90, 80), anchor=(100, 150))]
    for trial in range(48):
        content = bytearray(jpeg(image, **EXTRAS[trial % 4]))
        at = int(rng.integers(content.index(b'\xff\xda'), len(content) - 40))
        content[at : at + 20] = [b'', rng.bytes(20), b'\xff\xd9', b'\xff\xc4'][trial // 4 % 4]
        path.write_bytes(content)
        expected = mmcv.imfrombytes(bytes(content))
        outcomes.update([expected is None])
        if expected is not None:
            found = images_of(model_input(file_loader([path], steps))[1])[0]
            assert error(found, expected[150:230, 100:190]) == 0, trial
    assert outcomes[False] > 24


def test_exif_between_the_scans_of_a_progressive_file(data, tmp_path):
    image, path = photos(data, 1)[0], tmp_path / 'a.jpg'
    turned = jpeg(image, turn=6, progressive=True)
    start = turned.index(b'\xff\xe1')
    end = start + 2 + struct.unpack_from('>H', turned, start + 2)[0]
    plain = turned[:start] + turned[end:]
    second = plain.index(b'\xff\xc4', plain.index(b'\xff\xda'))
    path.write_bytes(plain[:second] + turned[start:end] + plain[second:])
    expected = mmcv.imread(str(path))
    crop = [dict(type='CropWindow', size=(50, 60), anchor=(30, 20))]
    for on_device in (False, True):
        for steps, wanted in (([], expected), (crop, expected[20:80, 30:80])):
            result = model_input(file_loader([path], steps, device_kinds=on_device))[1]
            assert error(images_of(result)[0], wanted) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    'step',
    [dict(type='ColorJitter', brightness=0.4, contrast=0.4), dict(type='Rotate', angle=20.0, prob=1.0)],
    ids=['ColorJitter', 'Rotate'],
)  # fmt: skip
def test_little_travels_of_a_large_photograph_that_is_shrunk_late(data, step):
    paths = [*sorted((data / 'fundus/images').iterdir())[:2], *photo_paths(data, 2)]
    steps = [LOAD, step, dict(type='Resize', scale=224), dict(type='RandomFlip', prob=0.5), PACK]
    (batch,) = our_loader(InMemory(map(str, paths), steps), workers=1)
    lengths = np.diff(sources_of(batch).starts).tolist()
    theirs = stock_samples(InMemory(map(str, paths), steps), range(4), batch.key)
    shapes = [sample['data_samples'].ori_shape for sample in theirs]
    assert shapes[0] == shapes[1] == (2848, 4288) and lengths[:2] == [3 * 224 * 224] * 2
    assert lengths[2:] == [3 * h * w for h, w in shapes[2:]], 'small ones wait for the device'
    found = images_of(preprocessor_for([])(batch, True))
    assert max(map(error, found, stock_images(theirs))) <= 0.1


@pytest.mark.slow
@pytest.mark.processes
def test_padding_and_shrinking_large_photographs_takes_the_memory_of_one_as_in_stock(data):
    """In a new process, since what earlier tests left in the heap changes both peaks."""
    python('-c', f'from {__name__} import *; compare_peaks(Path({str(data)!r}))')


def compare_peaks(data):
    paths = sorted((data / 'fundus/images').iterdir())[:4]
    steps = [dict(type='Pad', pad_to_square=True, padding_mode='reflect'), dict(type='Resize', scale=224)]  # fmt: skip

    def theirs(paths):
        pipeline = mmcv.Compose([mmcv.LoadImageFromFile(), *map(stock, steps)])
        images = [pipeline(dict(img_path=str(path)))['img'] for path in paths]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()

    def ours(paths):
        return model_input(file_loader(paths, steps))[1]['inputs']

    assert torch.equal(ours(paths), theirs(paths))
    release_host_buffers()
    peaks = [resident_peak(work, paths) for work in (ours, theirs)]
    photograph = 3 * 4288 * 2848  # each side holds one, and its padded copy
    # Ours keeps those two buffers for reuse, so the batch's own files and result lie beside them.
    peaks[0] -= sum(path.stat().st_size for path in paths) + ours(paths).nbytes
    assert [peak / photograph for peak in peaks] == pytest.approx([2.5, 2.5], abs=0.07), peaks


def resident_peak(work, measured):
    """The most memory that it takes, in a new process whose high-water mark starts afresh."""
    fork = multiprocessing.get_context('fork')
    peak = fork.Value('q')

    def measure():
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        cv2.setNumThreads(0)
        ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages, which round each buffer up
        work(measured[:1])
        release_host_buffers()
        ctypes.CDLL(None).malloc_trim(0)  # free pages of the parent's heap would hide new ones
        Path('/proc/self/clear_refs').write_text('5')
        before = psutil.Process().memory_info().rss
        work(measured)
        peak.value = (
            1024 * int(re.search(r'VmHWM:\s+(\d+)', Path('/proc/self/status').read_text())[1])
            - before
        )

    child = fork.Process(target=measure, daemon=True)
    child.start()
    child.join(60)
    return peak.value
