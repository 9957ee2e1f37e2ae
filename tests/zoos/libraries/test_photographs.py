"""Mosaics of large photographs: what travels, what is decoded, and what the steps' caches hold."""

import gc
import json
import tracemalloc
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, MODELS
from torch.utils.data import Subset

from benchmarks.zoo_recipes import link_fundus, zoo_recipe
from mmgpuaug.cache import CacheRoom
from mmgpuaug.files import EncodedImage
from mmgpuaug.kernels.memory import release_host_buffers
from mmgpuaug.lazy import peek
from tests.support import our_loader

from .support import (
    BOXES,
    LOAD,
    PACKS,
    assert_same_batches,
    build,
    by_both_routes,
    dataset_config,
    readers,
    with_stocks,
)
from .test_steps import AFFINE, CACHED_MOSAIC, MOSAIC, RTMDET

RESIZE_FIRST = dict(type='Resize', scale=(640, 640), keep_ratio=True)


@pytest.fixture(scope='module')
def photographs(data, tmp_path_factory):
    """By their size, folders of the fundus photographs. They have 12 megapixels."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ('12MP', '1080p')}
    link_fundus(data / 'fundus', folders['12MP'])
    records = json.loads((folders['12MP'] / 'instances.json').read_text())
    (folders['1080p'] / 'images').mkdir()
    records.update(images=records['images'][:6], annotations=records['annotations'][:6])
    for image, instance in zip(records['images'], records['annotations'], strict=True):
        name = f'images/{image["file_name"]}'
        half = cv2.imread(str(folders['12MP'] / name), cv2.IMREAD_REDUCED_COLOR_2)
        cv2.imwrite(str(folders['1080p'] / name), half[:1080, :1920])
        image.update(height=1080, width=1920)
        instance['bbox'] = [value / 2 for value in instance['bbox']]
    (folders['1080p'] / 'instances.json').write_text(json.dumps(records))
    return folders


def recipe(name, folder, first=None):
    config = zoo_recipe(name, folder).train_dataloader.dataset
    if first:
        config.get('dataset', config).pipeline.insert(2, first)
    return build(DATASETS, config, 'mmdet')


def watching(method):
    real = getattr(EncodedImage, method)
    return mock.patch.object(EncodedImage, method, autospec=True, side_effect=real)


def bytes_freed_with(caches):
    """By the allocator's own account, which must have been running since they were empty."""

    def taken():
        gc.collect(1)
        release_host_buffers()
        return tracemalloc.get_traced_memory()[0]

    before = taken()
    for cache in caches:
        cache.clear()
    return before - taken()


def caches_of(dataset):
    return [s.results_cache for s in dataset.pipeline.transforms if hasattr(s, 'results_cache')]


def stocks_bytes(caches):
    """Those of the arrays alone."""
    return sum(np.prod(peek(one, 'img').shape) for cache in caches for one in cache)


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.parametrize(
    'name, size, first',
    [('RTMDet', '1080p', None), ('RTMDet', '1080p', RESIZE_FIRST), ('RTMDet', '12MP', None),
     ('RTMDet', '12MP', RESIZE_FIRST), ('YOLOX', '1080p', None)],
    ids=['1080p', '1080p, resized', '12 MP', '12 MP, resized', 'YOLOX'],
)  # fmt: skip
def test_little_travels_and_the_sample_is_stocks(photographs, name, size, first):
    count = 6 if name == 'RTMDet' else 2
    own, plain = (Subset(recipe(name, photographs[size], first), range(count)) for _ in range(2))
    ours = build(MODELS, dict(type='GpuDetDataPreprocessor', kernels='cpu'), 'mmdet')
    stock = build(MODELS, dict(type='DetDataPreprocessor'), 'mmdet')
    loader = our_loader(own, ours, size=2, collate=pseudo_collate)
    for batch, theirs in with_stocks(loader, plain):
        sources = peek(batch, 'inputs').sources
        assert sources.starts[-1] <= 2 * 8_000_000
        assert_same_batches([(ours(batch, True), stock(theirs, True))], 0.5)
    # The last batch has mosaics. They are left to the device, and their pieces are small.
    assert len(sources) > 2 and sources.images.sizes.max() <= 640 and not readers(loader)
    if name == 'RTMDet':
        held = [source for one in caches_of(own.dataset)[0] for source in one.sources.values()]
        assert max(held) <= 3 * 640 * 640


@pytest.mark.parametrize('size', ['small', '1080p'])
@pytest.mark.parametrize('first', [[], [dict(RESIZE_FIRST, scale=(100, 100))]], ids=['', 'resized'])
def test_the_steps_caches_hold_no_more_than_stocks(collages, photographs, traced, size, first):
    """``CachedMixUp`` outlasts the first cache here, so it alone holds its mosaics' sources."""
    mosaic, *between, mix_up, _ = RTMDET
    steps = [LOAD, BOXES, *first, mosaic, *between, dict(mix_up, max_cached_images=12)]
    folder = collages if size == 'small' else photographs[size]
    config = dataset_config('mmdet', folder, [*steps, PACKS['mmdet']])
    dataset, count = build(DATASETS, config, 'mmdet'), 32 if size == 'small' else 12
    loader = our_loader(Subset(dataset, np.arange(count) % 6), size=4, collate=pseudo_collate)
    assert sum(len(batch['data_samples']) for batch in loader) == count
    caches = caches_of(dataset)
    # Beside its array, each of stock's samples has annotations, and each of ours has its ops.
    most = stocks_bytes(caches) + 4096 * sum(map(len, caches))
    assert 12 * 48 * 48 < bytes_freed_with(caches) <= most


def test_a_hook_may_change_the_size_of_a_cached_mosaic(photographs):
    """What was shrunk for the earlier size must not serve for the new one."""
    steps = [LOAD, BOXES, dict(CACHED_MOSAIC, prob=1.0), PACKS['mmdet']]

    class Growing(Subset):
        def __getitem__(self, index):
            self.dataset.pipeline.transforms[2].img_scale = (48, 48) if index < 5 else (80, 64)
            return self.dataset[index % 6]

        __getitems__ = None

    config = dataset_config('mmdet', photographs['1080p'], steps)
    pairs = by_both_routes('mmdet', lambda: Growing(build(DATASETS, config, 'mmdet'), range(7)))
    assert_same_batches(pairs, 0.5)


def test_a_file_that_a_mosaic_does_not_show_is_not_decoded(collages):
    zoom = dict(AFFINE, scaling_ratio_range=(2, 2))  # it shows the top left corner alone
    config = dict(
        type='MultiImageMixDataset',
        dataset=dataset_config('mmdet', collages, [LOAD, BOXES]),
        pipeline=[dict(MOSAIC, center_ratio_range=(1, 1.5)), zoom, PACKS['mmdet']],
    )
    with watching('_decode_whole') as decode:
        assert_same_batches(by_both_routes('mmdet', config), 0.5)
    assert 8 <= decode.call_count <= 16  # stock decodes 32


def second_pass(dataset, room):
    """Its images, how many files it decodes, and how many of those not straight into the batch."""
    preprocessor = build(MODELS, dict(type='GpuDetDataPreprocessor', kernels='cpu'), 'mmdet')
    loader = our_loader(dataset, preprocessor, size=2, collate=pseudo_collate)
    loader.cache, loader.findings.cache_use = room, room.use
    list(loader)
    room.use.clear()
    with watching('_decode_whole') as decodes, watching('decode') as detours:
        images = torch.cat([preprocessor(batch, True)['inputs'] for batch in loader])
    return images, decodes.call_count, detours.call_count


@pytest.mark.parametrize('name', ['YOLOX', 'RTMDet'])
def test_the_image_cache_keeps_a_mosaics_photographs_at_the_size_that_it_uses(photographs, name):
    dataset = Subset(recipe(name, photographs['1080p']), range(6))
    room = CacheRoom(5_000_000, 6)  # less than one of them takes when it is decoded
    assert second_pass(dataset, room)[1] == 0 and room.use['hits'] == room.use['images'] >= 6


def test_a_cache_that_is_too_small_adds_no_work_to_a_mosaic(collages):
    inner = dataset_config('mmdet', collages, [LOAD, BOXES])
    config = dict(type='MultiImageMixDataset', dataset=inner, pipeline=[MOSAIC, PACKS['mmdet']])
    dataset, room = build(DATASETS, config, 'mmdet'), CacheRoom(130_000, 8)
    expected, all_decodes, _ = second_pass(dataset, CacheRoom())
    images, decodes, detours = second_pass(dataset, room)
    assert torch.equal(images, expected) and not detours
    assert 0 < room.use['hits'] == all_decodes - decodes < all_decodes == room.use['images']
