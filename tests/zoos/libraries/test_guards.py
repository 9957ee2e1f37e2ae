"""The guards leave no trace in the steps of mmdet's that keep samples, and count its targets."""

import pytest
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS

from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.tuning.limits import Limits
from tests.loader.support import in_ring
from tests.support import our_loader

from . import support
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
