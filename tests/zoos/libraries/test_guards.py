"""The guards leave no trace in the steps of mmdet's that keep samples, and count its targets."""

from dataclasses import replace
from itertools import islice

import pytest
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from mmgpuaug.bench.routes import config_routes
from mmgpuaug.cli import main
from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.tuning.limits import Limits
from tests.loader.support import in_ring
from tests.support import NO_VALIDATION, build, log_of, our_loader

from . import support
from .recipes import small
from .support import BOXES, LOAD, PACKS

ROOMY = Limits(cores=4, memory=1 << 36, shared_memory=1 << 36, descriptors=1000)


def loader_of(library, folder, steps, **options):
    config = support.dataset_config(library, folder, [LOAD, BOXES, *steps, PACKS[library]])
    dataset = support.build(DATASETS, config, library)
    return our_loader(dataset, size=4, collate=pseudo_collate, cache='auto', **options)


@pytest.mark.parametrize('workers', [0, 1])
def test_measuring_puts_nothing_in_the_cache_of_a_mosaic(collages, workers):
    """It mixes in the samples that it has seen, so one more would change every later batch."""
    steps = [dict(type='CachedMosaic', img_scale=(48, 48), max_cached_images=6)]
    guarded, plain = (loader_of('mmdet', collages, steps, workers=workers) for _ in range(2))
    WorkerGuardHook().guard(dict(train=guarded), ROOMY)
    assert guarded.cache.size and not guarded.dataset.pipeline.transforms[2].results_cache
    for ours, theirs in zip(guarded, plain, strict=True):
        support.assert_same(list(ours['data_samples']), list(theirs['data_samples']))
        support.assert_same(list(ours['inputs']), list(theirs['inputs']))


def test_a_slot_has_room_for_the_maps_beside_the_pixels(collages):
    loader = loader_of(
        'mmseg', collages, [dict(type='Resize', scale=(400, 400))], workers=1, has_head=True
    )
    WorkerGuardHook().guard(dict(train=loader), ROOMY)
    assert loader.ring.slot_bytes > 4 * 400 * 400 and all(map(in_ring, loader))


def by_two_datasets(cfg):
    """Each dataset has its own batch size."""
    loader = cfg.train_dataloader
    loader.dataset = dict(type='ConcatDataset', datasets=[loader.dataset.copy() for _ in range(2)])
    loader.sampler, loader.batch_size = dict(type='MultiDataSampler', dataset_ratio=[1, 2]), [2, 3]
    loader.batch_sampler = dict(type='MultiDataAspectRatioBatchSampler', num_datasets=2)


def endless(cfg):
    cfg.train_dataloader.update(batch_size=2, sampler=dict(type='InfiniteSampler'))


@pytest.mark.parametrize('runner', ['Runner', 'GpuAugRunner'])
@pytest.mark.parametrize('change', [by_two_datasets, endless])
def test_mmdets_batch_samplers_give_stocks_batches(collages, tmp_path, monkeypatch, change, runner):
    """With no room in /dev/shm, the guard restarts the workers that stock's loop has started."""
    monkeypatch.setattr(Limits, 'read', lambda **_: replace(ROOMY, shared_memory=0))
    cfg = small('Mask R-CNN', collages, tmp_path, workers=1, **NO_VALIDATION)
    cfg.train_cfg, cfg.default_hooks.checkpoint = dict(by_epoch=False, max_iters=4), None
    cfg.custom_hooks = [dict(type='WorkerGuardHook')]
    change(cfg)
    built, seen = build(cfg, stock_runner=runner == 'Runner'), []

    def note(batch, **_):
        seen.append([sample.img_id for sample in batch['data_samples']])
        return {}

    built.model.train_step = note
    built.train()
    stock = Runner.build_dataloader(dict(cfg.train_dataloader, num_workers=0, persistent_workers=False), built.seed)  # fmt: skip
    assert seen == [[index % 8 for index in batch] for batch in islice(stock.batch_sampler, 4)]
    assert 'could not measure' not in log_of(built)


def test_the_commands_take_a_batch_size_for_each_dataset(collages, tmp_path):
    cfg = small('Mask R-CNN', collages, tmp_path, gpuaug=dict(cache_dir=str(tmp_path / 'cache')), **NO_VALIDATION)  # fmt: skip
    by_two_datasets(cfg)
    assert {
        route.cfg.train_dataloader.batch_size for route in config_routes(cfg, 'train').values()
    } == {3}
    cfg.dump(tmp_path / 'config.py')
    assert not main(['cache', str(tmp_path / 'config.py')])
