"""The device's decoder. Without a card, nvImageCodec's CPU back end or a stand-in takes the calls."""

from collections import Counter
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmpretrain.datasets import CustomDataset
from mmpretrain.registry import DATASETS

from mmgpuaug import UsageError
from mmgpuaug.files.header import jpeg_header
from mmgpuaug.loader import decoding, stage, upload
from mmgpuaug.loader.decoding import DeviceDecoder
from mmgpuaug.loader.head import Head

from ..fake_codec import KINDS, fails_on_grey
from ..support import Watch, are_equal, build, flower_config, log_of, noise, photos
from .support import CPU, file_loader, jpeg, model_input

pytestmark = pytest.mark.usefixtures('nvimgcodec')
CROP = [dict(type='RandomResizedCrop', scale=32)]


def inputs(jpeg_paths, steps=CROP, seed=0, **read):
    return model_input(file_loader(jpeg_paths, steps, **read), seed)[1]['inputs']


def train(data, tmp_path, root, workers=0, dataset=(), steps=None, **options):
    """The runner, and the model's inputs in training."""
    cfg = flower_config(data, tmp_path, steps, workers=workers, samples=(1, 4))
    cfg.gpuaug, watch = {'cache': False, **options}, Watch()
    cfg.train_dataloader.dataset.update(dict(dataset), data_root=str(root), indices=None)
    runner = build(cfg, watch)
    runner.train()
    return runner, torch.cat(watch.inputs(True)).cpu()


@pytest.mark.parametrize('seed', range(6))
def test_any_mixture_of_files_and_pixels_is_one_call_into_one_buffer(
    jpeg_paths, tmp_path, card, seed
):
    rng = np.random.default_rng(seed)
    mmcv.imwrite(noise(50, 60, 3), str(tmp_path / 'a.png'))
    files = [*rng.permutation(jpeg_paths)[:7], *[tmp_path / 'a.png'] * (seed % 3)]
    files, kinds = list(rng.permutation(files)), frozenset(KINDS[: 4 - seed % 2])
    steps = CROP if seed < 4 else [dict(type='Resize', scale=32)]
    sources, result = model_input(file_loader(files, steps, device_kinds=kinds), seed)
    assert torch.equal(result['inputs'], inputs(files, steps, seed))
    (call,) = card.calls
    assert call.kinds == [one.kind for one in sources.jpegs if one] and not call.stalls

    head = Head([])
    head.nbytes = 64
    buffer = torch.cat([torch.arange(64, dtype=torch.uint8), sources.data])
    staged = stage(head.write(buffer, sources), CPU)
    first, last = card.calls[-1].targets
    assert staged.data.data_ptr() + 64 <= first and last == staged.data.data_ptr() + len(
        staged.data
    )
    assert staged.data[:64].tolist() == list(range(64))
    assert are_equal(staged.images.arrays(), stage(sources, CPU).images.arrays())


def test_the_engine_gets_all_of_a_batch_whatever_came_first(jpeg_paths, card):
    files, jpegs = model_input(file_loader(jpeg_paths[:1], CROP, device_kinds=True))[0].encoded()
    decoder, size = DeviceDecoder(), 3 * jpegs[0].window[2] * jpegs[0].window[3]
    assert upload.decodes_on(CPU)  # doctor's look, with a decoder of its own
    card.calls.clear()
    for count in (8, 256, 250, 100, 256):
        decoder.fill(torch.empty(count * size, dtype=torch.uint8), files * count, jpegs * count)
    assert [call.on_engine for call in card.calls] == [8, 256, 250, 100, 256]
    assert len({call.decoder for call in card.calls}) == 2
    assert ':preallocate_batch_size=256' in card.started[-1]


@pytest.mark.parametrize(
    'change, failed, cause',
    [
        (fails_on_grey, 4, 'it gave no image'),
        (mock.Mock(side_effect=RuntimeError('no nvJPEG')), 16, "it raised RuntimeError('no nvJPEG')"),
        (mock.Mock(side_effect=RuntimeError('CUDA: out of memory')), 16, 'it ran out of memory'),
    ],
)  # fmt: skip
def test_what_the_card_fails_on_is_counted_and_decoded_on_the_host(jpeg_paths, card, change, failed, cause):  # fmt: skip
    card.change, loader = change, file_loader(jpeg_paths, CROP, device_kinds=True)
    assert torch.equal(model_input(loader)[1]['inputs'], inputs(jpeg_paths))
    tally = loader.routing.decoder.take_tally()
    assert (tally.files, tally.failures) == (16, Counter({cause: failed}))
    assert loader.routing.decoder.take_tally().files == 0


def test_failures_are_logged_with_each_epoch(data, tmp_path, jpeg_paths, card):
    card.change = fails_on_grey
    runner, _ = train(data, tmp_path, jpeg_paths[0].parent.parent, workers=1, decode='device')
    log = log_of(runner)
    assert log.count('decoder on cpu failed on') == 1
    assert log.count('in train: 16 JPEGs, of which it failed on 4 (for 4, it gave no image)') == 1
    assert log.count('decoder in val: 4 JPEGs, and no failure') == 1
    assert runner.message_hub.get_info('decoder/train') == dict(files=16, failed=4)
    assert not card.alive


def test_the_library_decodes_every_kind_in_all_phases(data, tmp_path, jpeg_paths, either_device):
    root = jpeg_paths[0].parent.parent
    with mock.patch.object(decoding, 'decode_stored') as on_host:
        runner, found = train(data, tmp_path, root, workers=1, decode='device')
    assert not on_host.called and f'the {either_device.type} decoder in train' in log_of(runner)
    assert runner.message_hub.get_info('decoder/train') == dict(files=16, failed=0)
    assert runner.message_hub.get_info('decoder/val') == dict(files=4, failed=0)
    difference = 58 * (found - train(data, tmp_path, root, decode='worker')[1]).abs()
    assert difference.mean(dim=(1, 2, 3)).max() <= 0.5 * (either_device.type == 'cuda')


@pytest.mark.gpu
def test_on_a_card_the_decoded_pixels_are_in_memory_of_torch(jpeg_paths):
    sources = model_input(file_loader(jpeg_paths * 16, CROP, device_kinds=True))[0]
    device, before = torch.device('cuda', 0), torch.cuda.memory_allocated()
    sources.decoder.take_tally()
    staged = stage(sources, device)
    tally = sources.decoder.take_tally()
    assert (tally.files, tally.failures) == (256, Counter())
    assert 0 <= torch.cuda.memory_allocated() - before - len(staged.data) < 2 << 20


def test_a_file_with_two_frames_is_no_plain_jpeg():
    """A decoder could take the other frame's size, and fill only a part of the image's place."""
    content = jpeg(noise(40, 48, 3))
    start = content.index(b'\xff\xc0')
    frame = content[start : start + 19]
    assert jpeg_header(content).size == (40, 48)
    for marker in b'\xc0\xc3':
        other = frame[:1] + bytes([marker]) + frame[2:5] + b'\x00\x10\x00\x10' + frame[9:]
        assert jpeg_header(content[:start] + other + content[start:]) is None


@DATASETS.register_module()
class SkipsWhatItCannotRead(CustomDataset):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except AssertionError:  # stock's error for a file that OpenCV gives nothing for
            return super().__getitem__(index + 1)


@pytest.fixture(scope='module')
def one_bad(data, tmp_path_factory):
    """A folder in which one file has a sound header, and fails in any decoder."""
    root = tmp_path_factory.mktemp('bad')
    (root / '0').mkdir()
    for number, image in enumerate(photos(data, 8)):
        content = jpeg(mmcv.imresize(image, (400, 400)))
        if number == 5:  # no such component
            scan = content.rindex(b'\xff\xda')
            content = content[: scan + 5] + b'\x63' + content[scan + 6 :]
        (root / f'0/{number}.jpg').write_bytes(content)
    return root


@pytest.mark.parametrize(
    'options',
    [dict(decode='worker'), dict(cache='auto'), dict(decode='device')],
    ids=['window', 'cache', 'device'],
)
@pytest.mark.parametrize('workers', [0, 1])
def test_a_file_that_fails_only_in_the_decoder_is_named(data, tmp_path, one_bad, options, workers):
    steps = [dict(type='RandomCrop', crop_size=32)]
    with pytest.raises(UsageError, match=r'Cannot load .*/0/5\.jpg: '):
        train(data, tmp_path, one_bad, workers=workers, steps=steps, **options)


def test_a_dataset_sees_the_file_that_card_and_host_fail_on(data, tmp_path, one_bad, either_device):
    options = dict(workers=1, dataset=dict(type='SkipsWhatItCannotRead'))
    runner, found = train(data, tmp_path, one_bad, decode='device', **options)
    assert runner.message_hub.get_info('decoder/train') == dict(files=8, failed=1)
    assert torch.equal(found, train(data, tmp_path, one_bad, decode='worker', **options)[1])
