"""The image cache in a run."""

import gc
import itertools
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.registry import FUNCTIONS, TRANSFORMS

from mmgpuaug import UsageError
from mmgpuaug.cache import cached_bytes, memory
from mmgpuaug.engine.options import Options
from mmgpuaug.files import EncodedImage
from mmgpuaug.guards.batches import still_paused
from mmgpuaug.tuning.limits import Limits

from ..guards.test_workers import GIB, MIB, ROOMY, guarded
from ..support import (
    NO_VALIDATION,
    BrightNet,
    Watch,
    bright_crop,
    build,
    flower_config,
    hook,
    log_of,
)
from .support import in_ring, sources_of

RESIZE = dict(type='Resize', scale=32)


def two_epochs(data, tmp_path, *hooks, machine=ROOMY, edit=lambda cfg: None, **options):
    """The runner, and all that its model was given."""
    cfg = flower_config(data, tmp_path, samples=(16, 8), **{'train_cfg.max_epochs': 2, **options})
    edit(cfg)
    watch = Watch()
    runner = guarded(cfg, machine, watch, *hooks)
    return runner, torch.cat([inputs.cpu() for _, inputs, _ in watch.batches])


def hit_rates(runner):
    return re.findall(r'image cache in (\w+): (\d+)% of (\d+) images', log_of(runner))


@pytest.fixture(scope='module')
def uncached(data, tmp_path_factory):
    runner, inputs = two_epochs(data, tmp_path_factory.mktemp('run'), gpuaug=dict(cache=False))
    assert 'image cache' not in log_of(runner)
    return inputs


@pytest.mark.parametrize('workers, start', [(0, 'fork'), (2, 'fork'), pytest.param(1, 'spawn', marks=pytest.mark.slow)])  # fmt: skip
def test_it_outlives_the_workers_and_changes_no_input(data, tmp_path, uncached, workers, start):
    def edit(cfg):
        if start == 'spawn':
            cfg.train_dataloader.multiprocessing_context = start

    gc.collect()
    others = cached_bytes()
    runner, inputs = two_epochs(data, tmp_path, workers=workers, edit=edit)
    assert torch.equal(inputs, uncached)
    assert hit_rates(runner) == [
        ('train', '0', '16'), ('val', '0', '8'), ('train', '100', '16'), ('val', '100', '8')
    ]  # fmt: skip
    held = {
        mode: runner.message_hub.get_info(f'cache/{mode}')['bytes'] for mode in ('train', 'val')
    }
    assert 0 < held['val'] - 8 * 3 * 32 * 32 < 4000 and held['train'] > 16 * 100_000
    assert cached_bytes() == others, 'it is freed when training ends'


@pytest.mark.parametrize('lack', ['size', 'budget', 'memory'])
def test_a_set_that_does_not_fit_is_kept_in_part(data, tmp_path, uncached, monkeypatch, lack):
    options, machine = {}, ROOMY
    if lack == 'size':
        options = dict(cache='2MB')
    elif lack == 'budget':
        machine = replace(ROOMY, memory=8 * MIB)
    else:  # something else takes it during the run
        free = itertools.chain([GIB] * 3, itertools.repeat(0))
        monkeypatch.setattr(memory, 'available_memory', lambda: next(free))
        monkeypatch.setattr(memory, 'is_time_to_look', lambda end, size: size > 100_000)
    runner, inputs = two_epochs(data, tmp_path, machine=machine, gpuaug=options)
    assert torch.equal(inputs, uncached)
    train, val = (int(rate) for _, rate, _ in hit_rates(runner)[2:])
    assert 0 < train < 100
    if lack != 'memory':
        held = [runner.message_hub.get_info(f'cache/{mode}')['bytes'] for mode in ('train', 'val')]
        assert val == 100 and sum(held) <= (2e6 if lack == 'size' else 2 * MIB)
        assert re.search(
            r'the decoded set needs about .*, so about \d+% of it fits', log_of(runner)
        )


def test_loaders_with_the_same_steps_hold_a_file_once(data, tmp_path):
    def edit(cfg):
        cfg.val_dataloader.dataset = cfg.train_dataloader.dataset

    runner, _ = two_epochs(data, tmp_path, train=[RESIZE], edit=edit)
    assert [rate for _, rate, _ in hit_rates(runner)] == ['0', '100', '100', '100']
    assert runner.message_hub.get_info('cache/val')['bytes'] < 20 * 3 * 32 * 32


def test_the_workers_come_before_the_cache(data, tmp_path):
    machine, asked = replace(ROOMY, memory=GIB), dict(cache='10GB')
    runners = [
        two_epochs(data, tmp_path, machine=machine, workers=2, gpuaug=one)[0]
        for one in (asked, dict(cache=False))
    ]
    assert [one.train_dataloader.num_workers for one in runners] == [2, 2]
    loaders = runners[0].train_dataloader, runners[0].val_dataloader
    ring = loaders[0].ring.slot_bytes * (2 * loaders[0].prefetch_factor + 2)
    assert loaders[0].cache.size > 0 and ring + sum(one.cache.size for one in loaders) <= 0.8 * GIB


@TRANSFORMS.register_module()
class HalvesLabel:
    def __call__(self, results):
        results['gt_label'] //= 2
        return results


@TRANSFORMS.register_module()
class DarkensInPlace:
    def __call__(self, results):
        results['img'] //= 2
        return results


@FUNCTIONS.register_module()
def collate_and_darken(samples):
    return default_collate([{**one, 'inputs': one['inputs'] // 2} for one in samples])


@pytest.mark.parametrize(
    'user, place, workers, kept',
    [
        ('HalvesLabel', 0, 1, 'resized'),
        ('HalvesLabel', 2, 0, 'resized'),
        ('DarkensInPlace', 0, 0, 'decoded'),
        ('DarkensInPlace', 1, 1, 'resized'),
        ('DarkensInPlace', 2, 0, 'resized'),
        ('collate_and_darken', None, 1, 'resized'),
    ],
)
def test_it_serves_whatever_a_users_code_reads(data, tmp_path, user, place, workers, kept):
    steps = [dict(type='Resize', scale=40), dict(type='RandomCrop', crop_size=32)]
    if place is not None:
        steps.insert(place, dict(type=user))

    def edit(cfg):
        cfg.update(NO_VALIDATION)
        if place is None:
            cfg.train_dataloader.collate_fn = dict(type=user)

    runner, inputs = two_epochs(data, tmp_path, train=steps, workers=workers, edit=edit)
    _, fresh = two_epochs(data, tmp_path, train=steps, edit=edit, gpuaug=dict(cache=False))
    assert torch.equal(inputs, fresh)
    assert hit_rates(runner) == [('train', '0', '16'), ('train', '100', '16')]
    held = runner.message_hub.get_info('cache/train')['bytes']
    assert 0 < held - 16 * 3 * 40 * 40 < 8000 if kept == 'resized' else held > 16 * 100_000
    assert runner.train_dataloader.cache.need < 3 * held


def test_a_step_that_a_hook_edits_is_a_miss(data, tmp_path):
    def shrink(runner):
        runner.train_dataloader.dataset.pipeline.transforms[1].scale = 60 - 20 * runner.epoch

    steps = [dict(type='ResizeEdge', scale=80), dict(type='RandomCrop', crop_size=32)]
    runs = [
        two_epochs(data, tmp_path, hook(before_train_epoch=shrink), train=steps, gpuaug=dict(cache=cache))
        for cache in ('auto', False)
    ]  # fmt: skip
    assert torch.equal(runs[0][1], runs[1][1]) and hit_rates(runs[0][0])[2] == ('train', '0', '16')


@pytest.mark.usefixtures('nvimgcodec')
@pytest.mark.parametrize('cache', ['auto', False])
def test_a_known_box_is_all_that_is_read_of_a_large_photograph(data, tmp_path, cache):
    crop = bright_crop(model=dict(type='BrightNet', level=130), margin=50)
    cfg = flower_config(data, tmp_path, [crop, RESIZE], gpuaug=dict(cache=cache))
    cfg.update(**NO_VALIDATION, train_cfg=dict(by_epoch=True, max_epochs=3))  # fmt: skip
    cfg.train_dataloader.dataset.update(data_root=str(data / 'fundus/images'), with_label=False, indices=2)  # fmt: skip
    cfg.train_dataloader.sampler.shuffle, watch, epochs = False, Watch(), []

    def note(runner, batch):
        paused, size = still_paused(batch) is not None, int(sources_of(batch).starts[-1])
        epochs.append((whole.call_count, part.call_count, paused, size < 8e6))
        for sample in batch['data_samples']:
            sample.set_gt_label(0)

    seen = BrightNet.seen
    with (
        mock.patch.object(EncodedImage, '_decode_whole', autospec=True, side_effect=EncodedImage._decode_whole) as whole,
        mock.patch.object(EncodedImage, 'decode_window', autospec=True, side_effect=EncodedImage.decode_window) as part,
    ):  # fmt: skip
        guarded(cfg, ROOMY, hook(before_train_iter=note), watch)
    assert epochs == [
        (2, 0, True, False),
        *[(2, 0 if cache else parts, False, True) for parts in (2, 4)],
    ]
    assert BrightNet.seen - seen == 3  # one is the trial before the run
    assert all(torch.equal(watch.inputs(True)[0], later) for later in watch.inputs(True))


@pytest.mark.slow
@pytest.mark.parametrize('batch_size', [16, 32])
def test_large_photographs_keep_their_workers_and_take_little_shared_memory(data, tmp_path, batch_size):  # fmt: skip
    # A smaller crop than a tenth has under a megapixel, and may take its batch out of its slot.
    steps, held = [dict(type='RandomResizedCrop', scale=224, crop_ratio_range=(0.1, 1.0))], []
    cfg = flower_config(data, tmp_path, steps, workers=2, gpuaug=dict(cache=False))
    cfg.update(NO_VALIDATION)
    images = dict(cfg.train_dataloader.dataset, data_root=str(data / 'fundus/images'), with_label=False, indices=16)  # fmt: skip
    cfg.train_dataloader.batch_size = batch_size
    cfg.train_dataloader.dataset = dict(type='RepeatDataset', times=4, dataset=images)

    def note(runner, batch):
        for sample in batch['data_samples']:
            sample.set_gt_label(0)
        ring = os.fstat(runner.train_dataloader.ring.file.descriptor).st_blocks * 512
        held.append((ring, in_ring(batch)))

    runner = guarded(cfg, replace(ROOMY, shared_memory=2 * GIB), hook(before_train_iter=note))
    assert (runner.train_dataloader.num_workers, runner.train_dataloader.prefetch_factor) == (2, 2)
    assert len(held) == 64 // batch_size and all(ring < 256 * MIB and used for ring, used in held)


def test_the_option_takes_sizes_as_people_write_them():
    sizes = {'16GB': 16e9, '1.5 GiB': 1.5 * GIB, '512m': 512e6, False: 0, 'auto': 'auto'}
    assert {text: Options(cache=text).cache_size() for text in sizes} == sizes
    for wrong in (16, '16', 'lots', '-1GB'):
        with pytest.raises(UsageError, match=r"gpuaug\.cache=.*such as '16GB'"):
            Options(cache=wrong)


def test_a_test_run_keeps_nothing(data, tmp_path):
    runner = build(flower_config(data, tmp_path))
    with mock.patch.object(Limits, 'read', return_value=ROOMY):
        runner.test()
    assert runner.test_dataloader.cache.cache is None and not hit_rates(runner)
