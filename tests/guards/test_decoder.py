"""Where JPEGs are decoded. Without a card, nvImageCodec's CPU back end takes the same calls."""

from dataclasses import replace
from unittest import mock

import mmcv
import numpy as np
import pytest
import simplejpeg
import torch

from mmgpuaug import UsageError
from mmgpuaug.files import nvcodec
from mmgpuaug.files.header import jpeg_header
from mmgpuaug.guards import decoder
from mmgpuaug.loader import upload

from ..loader.support import jpeg
from ..support import Watch, bright_crop, flower_config, log_of, photos
from .test_workers import ROOMY, guarded

pytestmark = pytest.mark.usefixtures('nvimgcodec')
KINDS = ['4:2:0', '4:2:0 progressive', '4:4:4', 'grey']
ONE_CORE = replace(ROOMY, cores=1)


@pytest.fixture(scope='module')
def folder(data, tmp_path_factory):
    """A class for each kind of JPEG."""
    root = tmp_path_factory.mktemp('kinds')
    for number, image in enumerate(photos(data, 16)):
        sampling, _, progressive = KINDS[number % 4].partition(' ')
        content = jpeg(image, sampling, 1 + number // 2, progressive=bool(progressive))
        (root / str(number % 4)).mkdir(exist_ok=True)
        (root / f'{number % 4}/{number}.jpg').write_bytes(content)
    return root


@pytest.fixture
def card(monkeypatch):
    """Whatever the device is, it counts as a fast card."""
    monkeypatch.setattr(decoder, 'card_rate', lambda device: 5000)


@pytest.fixture
def run(data, tmp_path, folder):
    def run(machine=ONE_CORE, steps=None, workers=0, root=folder, **options):
        """The log, the kinds that travelled encoded, and the model's inputs."""
        cfg = flower_config(data, tmp_path, steps, workers=workers, samples=(1, 4))
        cfg.gpuaug = {'cache': False, **options}
        cfg.train_dataloader.dataset.update(data_root=str(root), indices=None)
        encoded, watch = set(), Watch()
        real = upload._decoded

        def note(batch, device):
            encoded.update(one.path for one in batch.jpegs if one)
            return real(batch, device)

        with mock.patch.object(upload, '_decoded', note):
            runner = guarded(cfg, machine, watch)
        kinds = {KINDS[int(p.split('/')[-2])] if str(root) in p else 'val' for p in encoded}
        return log_of(runner), sorted(kinds), torch.cat(watch.inputs(True)).cpu()

    return run


def stand_in(monkeypatch, change):
    """The decoder gives `change(kind, file, window, image)` in place of each image."""
    real = nvcodec.JpegDecoder.decode

    def decode(self, files, windows):
        found = zip(map(bytes, files), windows, real(self, files, windows), strict=True)
        return [change(jpeg_header(one[0]).kind, *one) for one in found]

    monkeypatch.setattr(nvcodec.JpegDecoder, 'decode', decode)


def repeats_chroma(kind, file, window, image):
    top, left, height, width = window
    whole = simplejpeg.decode_jpeg(file, 'BGR', fastupsample=True)
    return torch.from_numpy(whole[top : top + height, left : left + width].copy())


def scrambles_progressive(kind, file, window, image):
    return image.permute(2, 0, 1).reshape(image.shape) if 'progressive' in kind else image


def shifts_grey_windows(kind, file, window, image):
    return image.roll(1, 1) if kind == 'grey' and window[0] else image


@pytest.mark.parametrize('workers', [0, 1])
def test_auto_takes_the_card_when_the_cores_are_too_few(run, card, workers, either_device):
    log, kinds, inputs = run(workers=workers)
    assert kinds == KINDS and log.count(f'decodes {", ".join(KINDS)} JPEGs, as 1 core(s)') == 1
    difference = 58 * (inputs - run(decode='worker')[2]).abs().mean(dim=(1, 2, 3))
    assert difference.max() <= 0.5 * (either_device.type == 'cuda')


@pytest.mark.parametrize(
    'fault, refused',
    [(repeats_chroma, KINDS[:2]), (scrambles_progressive, KINDS[1:2]), (shifts_grey_windows, KINDS[3:])],
)  # fmt: skip
def test_a_kind_that_the_decoder_gets_wrong_stays_in_the_workers(run, card, monkeypatch, fault, refused):  # fmt: skip
    stand_in(monkeypatch, fault)
    log, kinds, inputs = run()
    (line,) = [line for line in log.splitlines() if 'grey levels from stock' in line]
    assert kinds == [kind for kind in KINDS if kind not in refused]
    assert all(f'the workers decode {kind} JPEGs, since' in line for kind in refused)
    assert torch.equal(inputs, run(decode='worker')[2])


def test_a_decoder_that_cannot_start_leaves_all_to_the_workers(run, card):
    with mock.patch.object(upload, 'device_decoder', side_effect=RuntimeError('no nvJPEG')):
        log, kinds, _ = run()
    assert not kinds and sum('no nvJPEG' in line for line in log.splitlines()) == 1


@pytest.mark.parametrize(
    'options, reason',
    [
        (dict(machine=ROOMY), '64 core(s) can keep up'),
        (dict(cache='auto'), 'the image cache keeps what they decode'),
        (dict(on_bad_file='skip'), 'bad files may be skipped'),
        (dict(steps=[bright_crop(), dict(type='Resize', scale=32)]), 'a network'),
    ],
)
def test_when_auto_means_the_workers(run, card, options, reason):
    log, kinds, _ = run(**options)
    assert not kinds and log.count(f'the workers decode, since {reason}') == 1


def test_without_the_library(run, card):
    with mock.patch.object(nvcodec, 'library', return_value=None):
        auto, asked = run(), run(decode='device')
    assert auto[1] == asked[1] == [] and torch.equal(auto[2], asked[2])
    assert auto[0].count('would need about') == 1 and nvcodec.INSTALL in auto[0]
    assert asked[0].count('since it needs nvImageCodec') == 1 and nvcodec.INSTALL in asked[0]


def test_device_decodes_every_kind_and_validation_too(run, either_device):
    _, kinds, inputs = run(decode='device', workers=1)
    difference = 58 * (inputs - run(decode='worker')[2]).abs().mean(dim=(1, 2, 3))
    assert kinds == [*KINDS, 'val'] and difference.max() <= 0.5 * (either_device.type == 'cuda')


def test_an_image_of_another_shape_than_its_header_is_decoded_on_the_host(run):
    class Transposing:
        def __init__(self, real):
            self.real = real

        def decode(self, *arguments, **options):
            images = self.real.decode(*arguments, **options)
            return [np.asarray(image).transpose(1, 0, 2) for image in images]

    one = upload.device_decoder(torch.device('cpu'))
    steps = [dict(type='CropWindow', size=(40, 32), anchor=(50, 60))]
    with mock.patch.object(one, '_decoder', Transposing(one._decoder)):
        inputs = run(decode='device', steps=steps)[2]
    assert torch.equal(inputs, run(decode='worker', steps=steps)[2])


@pytest.mark.parametrize(
    'options',
    [dict(decode='worker'), dict(cache='auto'), dict(decode='auto'), dict(decode='device')],
    ids=['window', 'cache', 'auto', 'device'],
)
@pytest.mark.parametrize('workers', [0, 1])
def test_a_file_that_fails_only_in_the_decoder_is_named(
    data, run, card, tmp_path, options, workers
):
    (tmp_path / 'files/0').mkdir(parents=True)
    for number, image in enumerate(photos(data, 8)):
        content = jpeg(mmcv.imresize(image, (400, 400)))
        if number == 5:  # no such component
            scan = content.rindex(b'\xff\xda')
            content = content[: scan + 5] + b'\x63' + content[scan + 6 :]
        (tmp_path / f'files/0/{number}.jpg').write_bytes(content)
    steps = [dict(type='RandomCrop', crop_size=32)]
    with pytest.raises(UsageError, match=r'Cannot load .*files/0/5\.jpg: '):
        run(steps=steps, workers=workers, root=tmp_path / 'files', **options)
