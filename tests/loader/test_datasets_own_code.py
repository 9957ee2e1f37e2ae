"""What a dataset does with the dict that it gave its pipeline, and after a pause."""

import contextlib
import copy

import cv2
import mmcv
import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmpretrain.datasets import PackInputs
from torch.utils.data import IterableDataset, Subset

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.cache import CacheRoom

from ..support import (
    LOAD,
    NORM,
    PACK,
    InMemory,
    bright_crop,
    noise,
    our_loader,
    photo_paths,
    stock,
    stock_samples,
    with_stock,
)
from .test_user_code import INVERT, Custom, same_as_stock

CROP = dict(type='RandomResizedCrop', scale=6)


@pytest.mark.parametrize(
    'read',
    [
        lambda image: image.mean(),
        lambda image: np.mean(image),
        lambda image: np.asarray(image)[0, 0, 0],
        lambda image: np.stack([image, image]).std(),
        lambda image: (image // 2 + image[0]).sum(),
        lambda image: copy.deepcopy(image).sum(),
    ],
)
def test_the_image_that_is_left_in_its_dict_is_stocks_even_behind_an_except(read):
    def load(dataset, results):
        sample = dataset.pipeline(results)
        with contextlib.suppress(Exception):
            sample['data_samples'].set_gt_label(int(read(results['img'])))
        return sample

    assert all(same_as_stock(Custom(load)))


def test_opencv_gets_that_image_too():
    def load(dataset, results):
        sample = dataset.pipeline(results)
        sample['data_samples'].set_gt_label(int(cv2.sumElems(results['img'])[0]))
        return sample

    assert len(same_as_stock(Custom(load))) == 3


def test_a_dataset_in_a_clone_of_mmpretrain_is_the_users_too(monkeypatch):
    def load(dataset, results):
        sample = dataset.pipeline(results)
        sample['data_samples'].set_gt_label(int(results.get('flip', False)))
        return sample

    monkeypatch.setattr(Custom.__getitem__, '__module__', 'mmpretrain.datasets.mine')
    assert all(same_as_stock(Custom(load)))


def relabels(results):
    results['gt_label'] += 10
    return results


@pytest.mark.parametrize('reads', [False, True])
def test_one_pipeline_may_edit_the_dict_in_place_for_another(reads):
    def load(dataset, results):
        prepared = dataset.first(results)
        assert not reads or prepared['img'].shape == (8, 8, 3)
        return dataset.pipeline(results)

    dataset = Custom(load, stock(CROP))
    dataset.first = Compose([stock(INVERT), relabels])
    assert all(same_as_stock(dataset))


def test_a_record_is_left_alone_if_the_first_step_copies_it():
    record = dict(img=noise(8, 8, 3), gt_label=1)
    dataset = Custom(lambda one, _: one.pipeline(record), dict, stock(INVERT))
    list(our_loader(dataset))
    assert record.keys() == {'img', 'gt_label'} and np.array_equal(record['img'], noise(8, 8, 3))


def test_its_data_samples_may_be_anything():
    def load(dataset, results):
        sample = dataset.pipeline(results)
        sample['data_samples'] = [1, 2]
        return sample

    (batch,) = our_loader(Custom(load))
    assert [one.tolist() for one in batch['data_samples']] == [[1] * 6, [2] * 6]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


@pytest.mark.parametrize(
    'wrap', [lambda one: Subset(one, range(6)), Stream], ids=['subset', 'stream']
)
def test_samples_that_pause_do_not_repeat_each_others_draws(wrap):
    dataset = wrap(InMemory([noise(40, 40, 3)] * 6, [bright_crop(cache=False), CROP, PACK]))
    (batch,) = our_loader(dataset, size=6)
    assert len(batch['inputs'].unique(dim=0)) == 6


def test_a_bare_except_does_not_hide_that_a_worker_cannot_run_a_network():
    def load(dataset, results):
        try:
            sample = dataset.pipeline(results)
            return dict(sample, inputs=sample['inputs'] + 0)
        except:  # noqa: E722
            return PackInputs()(dict(img=np.zeros((6, 6, 3), 'u1')))

    steps = stock(bright_crop(cache=False)), stock(CROP)
    (ours,), (alone,) = (our_loader(Custom(load, *steps), workers=n) for n in (1, 0))
    assert ours['inputs'].any() and torch.equal(ours['inputs'], alone['inputs'])


def test_labels_that_are_added_late_follow_their_boxes():
    def labels(results):
        results['gt_bboxes_labels'] = np.array([7, 8])
        return results

    sample = dict(img=noise(20, 20, 3), gt_bboxes=np.float32([[0, 0, 3, 3], [8, 8, 12, 12]]))
    steps = [dict(type='Resize', scale=20), labels, dict(type='CenterCrop', crop_size=8)]
    pack = dict(PACK, algorithm_keys=['gt_bboxes', 'gt_bboxes_labels'])
    (found,) = with_stock(steps, [sample], pack=pack)[0]['data_samples']
    assert found.gt_bboxes_labels.tolist() == [8] and len(found.gt_bboxes) == 1


def test_a_second_load_step_keeps_the_targets(data):
    sample = dict(img_path=str(photo_paths(data, 1)[0]), gt_bboxes=np.float32([[8, 8, 40, 40]]))
    steps, pack = (
        [LOAD, LOAD, dict(type='Resize', scale=20)],
        dict(PACK, algorithm_keys=['gt_bboxes']),
    )
    ours, (theirs,) = with_stock(steps, [sample], pack=pack)
    assert np.allclose(
        ours['data_samples'][0].gt_bboxes, theirs['data_samples'].gt_bboxes, atol=1e-3
    )


class OwnPack(PackInputs):
    pass


@pytest.mark.parametrize('kind, after', [(PackInputs, [lambda sample: sample]), (OwnPack, [])])
def test_a_mask_follows_whatever_ends_the_pipeline(kind, after):
    image = noise(8, 8, 3)
    steps = [dict(type='Rotate', angle=90.0, prob=1.0), kind(algorithm_keys=['gt_seg_map']), *after]
    (batch,) = our_loader(InMemory([dict(img=image, gt_seg_map=image[..., 0])], steps))
    assert np.array_equal(batch['data_samples'][0].gt_seg_map, batch['inputs'][0, 0])


class LabelsByBrightness(PackInputs):
    def transform(self, results):
        return super().transform({**results, 'gt_label': int(results['img'].mean())})


def test_a_tasks_own_handler_gets_the_image():
    handlers = dict(light=dict(type=LabelsByBrightness))
    pack = dict(type='PackMultiTaskInputs', multi_task_fields=['gt_label'], task_handlers=handlers)
    sample = dict(img=noise(8, 8, 3) // 2, gt_label=dict(light=0))
    ours, (theirs,) = with_stock([INVERT], [sample], pack=pack)
    assert ours['data_samples'][0].light.gt_label == theirs['data_samples'].light.gt_label > 128


@pytest.mark.parametrize('key', ['homography_matrix', 'source_shape', 'output_shape'])
def test_a_packed_key_of_the_users_is_not_taken_for_ours(key):
    sample = {'img': noise(8, 8, 3), key: 'own'}
    ours, _ = with_stock([INVERT], [sample], pack=dict(PACK, meta_keys=[key]))
    assert ours['data_samples'][0].get(key) == 'own'


def test_a_step_in_a_container_is_not_printed():
    class Unprintable:
        __call__, __repr__ = staticmethod(copy.copy), None

    loader = our_loader(InMemory([noise(8, 8, 3)], [mmcv.Compose([Unprintable()]), PACK]))
    loader.cache = CacheRoom(1 << 20, 1)
    assert len(list(loader)) == 1 and loader.cache.cache is not None


def rescales(results):
    results['gt_bboxes'] = results['gt_bboxes'] * np.tile(results['scale_factor'], 2)
    return results


def normalises(results):
    results['gt_bboxes'] /= np.tile(results['ori_shape'][::-1], 2)
    return results


def rescales_the_map(results):
    results['gt_seg_map'] = mmcv.imrescale(results['gt_seg_map'], results['scale_factor'][0])
    return results


def boxed(count):
    image, boxes = noise(20, 40, 3), np.float32([[8, 8, 12, 12], [0, 2, 30, 18]])
    sample = dict(img=image, ori_shape=(20, 40), gt_seg_map=image[..., 0])
    return [dict(sample, gt_bboxes=boxes + k) for k in range(count)]


HALVE, PACK_BOXES = dict(type='ResizeEdge', scale=10), dict(PACK, algorithm_keys=['gt_bboxes'])


@pytest.mark.parametrize('pause', [[], [dict(type='RunInPreprocessor', transforms=[copy.copy])]])
@pytest.mark.parametrize('step', [rescales, normalises, rescales_the_map])
def test_a_step_that_makes_up_for_stock_gets_stocks_targets(step, pause):
    keys = ['gt_bboxes', 'gt_seg_map']
    steps = [
        *pause,
        dict(type='RandomFlip', prob=0.5),
        HALVE,
        step,
        dict(PACK, algorithm_keys=keys),
    ]
    loader = our_loader(InMemory(boxed(4), steps), size=2)
    for first, batch in zip((0, 2), loader, strict=True):
        theirs = stock_samples(InMemory(boxed(4), steps), [first, first + 1], batch.key)
        for ours, one in zip(batch['data_samples'], theirs, strict=True):
            assert all(np.allclose(ours.get(key), one['data_samples'].get(key)) for key in keys)
    (warning,) = loader.findings.warnings.first.values()
    assert warning.startswith(f'{step.__name__} moves gt_') and 'as stock does' in warning


def test_such_a_step_stops_a_dataset_that_cannot_be_asked_again():
    class Stream(IterableDataset):
        def __init__(self):
            self.pipeline = Compose([stock(HALVE), rescales, stock(PACK_BOXES)])

        def __iter__(self):
            return map(self.pipeline, boxed(2))

    with pytest.raises(ValueError, match='Remove the step that scales'):
        list(our_loader(Stream(), size=2))


@pytest.mark.parametrize('shift, warnings', [(0, []), (1, ['edits changes gt_bboxes'])])
def test_boxes_follow_for_a_step_that_picks_some_or_works_in_the_images_frame(shift, warnings):
    def edits(results):
        assert results['img_shape' if shift else 'ori_shape']
        results['gt_bboxes'] = results['gt_bboxes'][:1] + shift
        return results

    (batch,) = loader = our_loader(InMemory(boxed(1), [HALVE, edits, PACK_BOXES]))
    assert np.allclose(batch['data_samples'][0].gt_bboxes - shift, [[4, 4, 6, 6]])
    assert list(loader.findings.warnings.first) == warnings


def test_an_edit_of_the_mean_and_std_holds():
    preprocessor = GpuDataPreprocessor(**NORM)
    loader = our_loader(InMemory([noise(8, 8, 3)], [INVERT, PACK]), preprocessor)
    preprocessor(next(iter(loader)))
    preprocessor.mean.fill_(0)
    preprocessor.std = torch.ones(3, 1, 1)
    found = preprocessor(next(iter(loader)))['inputs'][0].permute(1, 2, 0)
    assert np.array_equal(found, 255 - noise(8, 8, 3)[..., ::-1])
