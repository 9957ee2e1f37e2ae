"""A user's steps, at any place in any recipe, give stock's sample from the same seed."""

import copy
import random

import mmcv
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.dataset import BaseDataset, pseudo_collate

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.cache import CacheRoom
from mmgpuaug.lazy.record import Place

from ..support import (
    LOAD,
    PACK,
    InMemory,
    images_of,
    our_loader,
    photos,
    stock,
    stock_images,
    stock_samples,
)

CROP, FLIP = dict(type='RandomResizedCrop', scale=24), dict(type='RandomFlip', prob=0.5)
# The `cpu` kernels give these exactly, so no bound hides a fault.
EXACT = [
    CROP,
    FLIP,
    dict(type='RandomFlip', prob=0.6, direction=['vertical', 'diagonal']),
    dict(type='Resize', scale=(40, 30)),
    dict(type='ResizeEdge', scale=28),
    dict(type='CenterCrop', crop_size=20),
    dict(type='RandomCrop', crop_size=16, padding=3, pad_if_needed=True),
    dict(type='Pad', size_divisor=16),
    dict(type='Rotate', angle=25.0, prob=0.7),
    dict(type='Translate', magnitude=0.2, prob=0.7),
    dict(type='Invert', prob=0.5),
    dict(type='Posterize', bits=3, prob=0.5),
    dict(type='Cutout', shape=5, prob=0.7),
]
GEOMETRIC = {'RandomResizedCrop', 'RandomFlip', 'Resize', 'ResizeEdge', 'CenterCrop', 'RandomCrop'}
GEOMETRIC |= {'Pad', 'Rotate', 'Translate'}
TARGETS = ['gt_seg_map', 'gt_bboxes']


def edits_the_label(results):
    results['gt_label'] += np.random.randint(3) + random.randrange(3) + int(torch.randint(3, ()))
    return results


def reads(results):
    results['gt_label'] += int(results['img'].sum()) % 7
    return results


def edits_in_place(results):
    results['img'][::2] //= 2
    return results


def replaces_the_image(results):
    return {**results, 'img': 255 - results['img']}


def copies(results):
    return copy.deepcopy(results)


def edits_the_targets(results):
    if 'gt_seg_map' in results:
        results['gt_seg_map'][::3] = 9
        results['gt_bboxes'][:, 2:] += 0.5
    return results


def drops(results):
    return None if np.random.rand() < 0.3 else results


def raises(results):
    if np.random.rand() < 0.3:
        raise LookupError('unlucky')
    return results


USERS = [edits_the_label, reads, edits_in_place, replaces_the_image, copies, edits_the_targets]
USERS += [drops, raises]


class Retrying(BaseDataset):
    """Stock draws another sample for one that is dropped. This does so after an error too."""

    def __init__(self, records, pipeline):
        self.records = records
        super().__init__(pipeline=pipeline, lazy_init=True, serialize_data=False)
        self.data_list, self._fully_initialized = records, True

    def prepare_data(self, idx):
        try:
            return super().prepare_data(idx)
        except LookupError:
            return None


@pytest.fixture(scope='module')
def files(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp('small')
    for number, image in enumerate(photos(data, 4, shrink=5)):
        mmcv.imwrite(image, str(folder / f'{number}.jpg'))
    return sorted(map(str, folder.iterdir()))


def record(path, targets):
    found = dict(img_path=path, gt_label=1)
    if targets:
        found.update(
            gt_seg_map=mmcv.imread(path)[..., 1] // 64, gt_bboxes=np.float32([[4, 6, 30, 25]])
        )
    return found


def named(step):
    """Stock's geometric steps leave most targets behind. Ours, run alone, take them along."""
    if not isinstance(step, dict):
        return step
    if 'transforms' in step:
        return dict(step, transforms=list(map(named, step['transforms'])))
    return dict(step, type=f'mmgpuaug.{step["type"]}') if step['type'] in GEOMETRIC else step


ONE = st.sampled_from(EXACT) | st.sampled_from(USERS)
HELD = st.builds(
    dict, type=st.just('RandomApply'), transforms=st.lists(ONE, min_size=1, max_size=2)
)


def built(recipe, targets):
    pack = dict(PACK, algorithm_keys=TARGETS if targets else ())
    return [stock(one) if isinstance(one, dict) else one for one in (LOAD, *recipe, pack)]


@pytest.mark.filterwarnings('ignore')
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(ONE | HELD, max_size=7), st.booleans(), st.booleans(), st.integers(0, 999))
def test_users_steps_anywhere_give_stocks_sample(files, recipe, targets, cached, seed):
    records, preprocessor = [record(one, targets) for one in files], GpuDataPreprocessor()
    dataset = Retrying(records, built(recipe, targets))
    loader = our_loader(dataset, preprocessor, seed, collate=pseudo_collate)
    loader.cache = CacheRoom(cached << 20, len(files))
    for _ in range(1 + cached):
        (batch,) = loader
    result = preprocessor(batch, True)
    plain = [{key: one[key] for key in ('img_path', 'gt_label')} for one in records]
    if targets:
        oracle = Retrying(records, built(list(map(named, recipe)), targets))
    else:
        oracle = Retrying(plain, built(recipe, targets))
    theirs = stock_samples(oracle, range(len(files)), batch.key)
    for ours, image in zip(images_of(result), stock_images(theirs), strict=True):
        assert np.array_equal(ours, image)
    for ours, sample in zip(result['data_samples'], theirs, strict=True):
        expected = sample['data_samples']
        assert torch.equal(ours.gt_label, expected.gt_label)
        for key, value in expected.metainfo_items():
            assert np.array_equal(ours.get(key), value), key
        if targets:
            height, width = expected.gt_seg_map.shape
            assert np.array_equal(ours.gt_seg_map[:height, :width], expected.gt_seg_map)
            boxes, loose = ours.gt_bboxes.numpy(), expected.gt_bboxes
            if 'Rotate' not in str(recipe):
                np.testing.assert_allclose(boxes, loose, atol=1e-3)
            else:  # step by step, a turned box is boxed again each time, so it grows
                assert len(boxes) <= len(loose)
                assert ((boxes - loose[: len(boxes)]) * (1, 1, -1, -1) > -1e-3).all()


def test_an_error_of_a_users_step_keeps_its_type(files):
    def fails(results):
        raise ZeroDivisionError

    for workers in (0, 1):
        with pytest.raises(ZeroDivisionError):
            list(our_loader(InMemory(files, [LOAD, CROP, fails, PACK]), workers=workers))


def rows_of(files, steps, cache=None):
    dataset = InMemory([record(one, False) for one in files], [LOAD, *steps, PACK])
    loader = our_loader(dataset)
    loader.cache = cache or loader.cache
    loader.findings.cache_use = loader.cache.use
    for _ in range(2):
        list(loader)
    return {row.step: row for row in loader.rows()}


@pytest.mark.parametrize('place', range(3))
def test_a_step_that_only_edits_the_label_leaves_all_the_gain(files, place):
    steps, cache = [CROP, FLIP], CacheRoom(1 << 20, len(files))
    steps.insert(place, edits_the_label)
    rows = rows_of(files, steps, cache)
    assert rows['RandomResizedCrop'].runs == rows['RandomFlip'].runs == Place.DEVICE
    assert rows['edits_the_label'].why == 'it reads no pixels' and cache.use['hits'] == len(files)


def test_the_table_names_the_step_that_made_the_pixels(files):
    cache = CacheRoom(1 << 20, len(files))
    rows = rows_of(files, [CROP, reads, FLIP], cache)
    assert rows['RandomResizedCrop'][2:] == (Place.WORKERS, 'reads needs its result')
    assert rows['RandomFlip'].runs == Place.DEVICE and cache.use['hits'] == len(files)
    assert '100% of the images' in rows['reads'].why and 'DeviceTransform' in rows['reads'].why
