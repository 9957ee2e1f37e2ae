"""Datasets, steps and hooks that do more than a config can say, against the stock Runner."""

import contextlib
import copy

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform, RandomFlip
from mmengine import Config
from mmengine.dataset import Compose, default_collate
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, TRANSFORMS
from mmpretrain.datasets import CustomDataset, PackInputs, PackMultiTaskInputs
from mmpretrain.registry import TRANSFORMS as STOCK_TRANSFORMS
from mmpretrain.structures import DataSample
from torch.utils.data import DataLoader

from mmgpuaug import DeviceTransform, GpuDataPreprocessor, offload

from ..support import (
    LOAD,
    NO_VALIDATION,
    Watch,
    bright_crop,
    build,
    flower_config,
    noise,
    our_loader,
    photo_paths,
    stock,
    stock_samples,
)
from .support import Images, loader_of

RESIZE, INVERT = dict(type='Resize', scale=(32, 32)), dict(type='Invert', prob=1.0)


class Custom(torch.utils.data.Dataset):
    """`load(dataset, results)` stands for a user's `__getitem__`."""

    side = 8

    def __init__(self, load, *steps, pack=None):
        self.load = load
        steps = steps or [RandomFlip(prob=1.0), stock(INVERT)]
        self.pipeline = Compose([*steps, pack or PackInputs()])
        self.steps = list(self.pipeline.transforms)

    def __len__(self):
        return 6

    def __getitem__(self, i):
        results = dict(img=noise(8, 8, 3, seed=i), img_shape=(8, 8), sample_idx=i, gt_label=i)
        return self.load(self, results)


def plain(dataset, results):
    return dataset.pipeline(results)


def same_as_stock(dataset, **options):
    """Returns whether the ops of each batch have waited for the preprocessor."""
    theirs, planned = copy.deepcopy(dataset), []
    for number, batch in enumerate(our_loader(dataset, size=2, **options)):
        expected = default_collate(stock_samples(theirs, (2 * number, 2 * number + 1), batch.key))
        planned.append(bool(batch.to_upload()))
        result = GpuDataPreprocessor()(batch, True)
        assert torch.equal(result['inputs'], expected['inputs'].float())
        for ours, sample in zip(result['data_samples'], expected['data_samples'], strict=True):
            assert type(ours) is type(sample)
            for key in {'gt_label', 'gt_seg_map'}.intersection(sample.keys()):
                assert np.array_equal(ours.get(key), sample.get(key))
    return planned


def sets_an_attribute(dataset, results):
    dataset.steps[1].prob = float(results['gt_label'] % 2)
    return dataset.pipeline(results)


def sets_and_restores(dataset, results):
    dataset.steps[1].prob = 0.0
    sample = dataset.pipeline(results)
    dataset.steps[1].prob = 1.0
    return sample


def replaces_the_list(dataset, results):
    dataset.pipeline.transforms = dataset.steps[results['gt_label'] % 2 :]
    return dataset.pipeline(results)


def edits_a_copy(dataset, results):
    pipeline = copy.deepcopy(dataset.pipeline)
    pipeline.transforms[1].prob = float(results['gt_label'] % 2)
    return pipeline(results)


@pytest.mark.parametrize(
    'load', [sets_an_attribute, sets_and_restores, replaces_the_list, edits_a_copy]
)
def test_each_sample_gets_the_pipeline_that_its_dataset_set_for_it(load):
    assert all(same_as_stock(Custom(load)))


def test_an_edit_inside_a_container_holds_for_its_sample():
    def load(dataset, results):
        dataset.steps[0].transforms.transforms[0].prob = float(results['gt_label'] % 2)
        return dataset.pipeline(results)

    container = stock(dict(type='RandomApply', transforms=[INVERT], prob=1.0))
    assert all(same_as_stock(Custom(load, container)))


@STOCK_TRANSFORMS.register_module()
class Negative(DeviceTransform):
    def __init__(self):
        self.on = True

    def plan(self, plan, index):
        levels = np.arange(256)[:: -1 if self.on else 1]
        plan.table(index, np.tile(levels, (len(index), 1, 1)))


def test_a_workers_edit_of_a_step_that_the_training_process_plans_holds():
    def load(dataset, results):
        dataset.steps[0].on = results['gt_label'] < 2
        return dataset.pipeline(results)

    assert all(same_as_stock(Custom(load, Negative()), workers=1))


class ReusesBuffers(BaseTransform):
    def __init__(self):
        self.image, self.mask = np.zeros((8, 8, 3), 'u1'), np.zeros((8, 8), 'u1')

    def transform(self, results):
        cv2.resize(results['img'], (8, 8), dst=self.image)
        self.mask[:] = self.image[..., 0] % 5
        return dict(results, img=self.image, gt_seg_map=self.mask)


@pytest.mark.parametrize('owner', ['step', 'dataset'])
def test_a_reused_buffer_leaves_earlier_samples_alone(owner):
    reuse, pack = ReusesBuffers(), PackInputs(algorithm_keys=['gt_seg_map'])
    steps = [stock(dict(type='Resize', scale=(8, 8))), stock(INVERT)]
    if owner == 'step':
        dataset = Custom(plain, reuse, *steps, pack=pack)
    else:
        dataset = Custom(lambda one, results: one.pipeline(reuse(results)), *steps, pack=pack)
    assert all(same_as_stock(dataset))


def swallowing(sample):
    with contextlib.suppress(Exception):
        return sample.flip


@pytest.mark.parametrize(
    'read',
    [
        lambda sample: sample.get('flip'),
        lambda sample: 'flip' in sample,
        lambda sample: hasattr(sample, 'flip_direction'),
        lambda sample: sample.img_shape == (4, 4),
        lambda sample: sample.metainfo.get('flip'),
        lambda sample: sample.pop('flip', None),
        lambda sample: sample.clone().get('flip'),
        lambda sample: copy.copy(sample).get('flip'),
        swallowing,
    ],
)
def test_a_dataset_reads_the_metainfo_that_stock_would_give_it(read):
    def load(dataset, results):
        sample = dataset.pipeline(results)
        sample['data_samples'].set_gt_label(int(bool(read(sample['data_samples']))))
        return sample

    steps = RandomFlip(prob=1.0), stock(dict(type='CenterCrop', crop_size=4))
    assert all(same_as_stock(Custom(load, *steps)))


def test_a_dataset_reads_a_tasks_metainfo_as_in_stock():
    def load(dataset, results):
        sample = dataset.pipeline(dict(results, gt_label=dict(task=1)))
        assert sample['data_samples'].task.get('flip')
        return sample

    pack = PackMultiTaskInputs(['gt_label'])
    assert all(same_as_stock(Custom(load, pack=pack)))


def test_a_dataset_may_use_the_keys_of_its_data_sample():
    def load(dataset, results):
        sample = dataset.pipeline(results)
        fields = sample['data_samples']
        assert isinstance(fields, DataSample) and 'gt_label' in fields
        fields.set_gt_label(fields.get('sample_idx') + 1)
        return sample

    assert all(same_as_stock(Custom(load)))


def paints_one(dataset, results):
    index, sample = results['sample_idx'], dataset.pipeline(results)
    if index == 0:
        sample['inputs'][:] = 0
    return sample


@pytest.mark.parametrize('workers', [0, 2])
def test_a_sample_that_is_read_costs_its_own_batch_only(workers):
    assert same_as_stock(Custom(paints_one), workers=workers) == [False, True, True]


def test_a_dataset_may_rebuild_the_sample_that_its_pipeline_gives():
    def load(dataset, results):
        sample = dataset.pipeline(results)
        return {k: v.flip(-1) if torch.is_tensor(v) else v for k, v in sample.items()}

    assert not any(same_as_stock(Custom(load)))


@pytest.mark.parametrize('copied', [copy.deepcopy, copy.copy, lambda sample: sample])
@pytest.mark.parametrize('source', ['array', 'file'])
def test_a_dataset_may_keep_its_finished_samples(data, source, copied):
    paths = photo_paths(data, 3)

    def load(dataset, results):
        kept, index = vars(dataset).setdefault('kept', {}), results['sample_idx'] % 3
        if index not in kept:
            kept[index] = dataset.pipeline(dict(results, img_path=str(paths[index])))
        return copied(kept[index])

    steps = [LOAD] * (source == 'file') + [dict(type='RandomResizedCrop', scale=6)]
    assert len(same_as_stock(Custom(load, *map(stock, steps)))) == 3


def walks_on(dataset, results):
    dataset.cursor = vars(dataset).get('cursor', 0) + 1
    image = noise(8, 8, dataset.channels, seed=dataset.cursor).astype(dataset.dtype)
    sample = dataset.pipeline(dict(results, img=image, gt_label=dataset.cursor))
    if dataset.touches:
        sample['inputs'] = sample['inputs'] // 2
    return sample


@pytest.mark.parametrize(
    'channels, dtype, touches',
    [(25, 'u1', False), (3, 'i2', False), (3, 'f8', False), (3, 'u1', True)],
)
def test_each_sample_is_fetched_once(channels, dtype, touches):
    dataset = Custom(walks_on, RandomFlip(prob=0.5))
    dataset.channels, dataset.dtype, dataset.touches = channels, dtype, touches
    same_as_stock(dataset)
    assert dataset.cursor == len(dataset)


def test_a_dataset_may_read_the_dict_that_it_gave_its_pipeline():
    def load(dataset, results):
        sample = dataset.pipeline(results)
        sample['data_samples'].set_gt_label(int(results['img'].sum()))
        return sample

    assert len(same_as_stock(Custom(load))) == 3


def test_a_pixel_step_after_the_pack_step_is_named():
    def blur(results):
        return dict(results, img=cv2.blur(results['img'], (3, 3)))

    for step, name in [(blur, 'blur'), (RandomFlip(prob=1.0), 'RandomFlip')]:
        dataset = Custom(plain)
        dataset.pipeline.transforms.append(step)
        with pytest.raises(KeyError, match=f'{name} needs the image.*before the pack step'):
            list(our_loader(dataset))


def test_a_wrapper_may_hold_the_pipeline_of_a_dataset_that_has_none():
    dataset = Custom(lambda one, results: one.pipeline(one.dataset.pipeline(results)))
    dataset.dataset = Images()
    dataset.dataset.pipeline = Compose([])
    assert all(same_as_stock(dataset))


def test_a_dataset_may_have_no_list_under_datasets():
    dataset = Custom(plain)
    dataset.datasets = None
    assert all(same_as_stock(dataset))


@pytest.mark.parametrize('cleared', [True, False])
def test_a_hook_may_shut_persistent_workers_down(cleared):
    loader = loader_of(Images(4), num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 2
    processes = loader._iterator._batches._workers
    loader._iterator._shutdown_workers()
    assert not any(process.is_alive() for process in processes)
    if cleared:
        loader._iterator = None
    assert len(list(loader)) == 2
    loader.close()


def config(data, folder, steps, **options):
    return flower_config(data, folder, steps, samples=(8, 4), **NO_VALIDATION, **options)


def inputs_of(cfg, *hooks, **options):
    watch = Watch()
    build(cfg, *hooks, watch, **options).train()
    return torch.cat(watch.inputs(True))


@DATASETS.register_module()
class InvertsOddSamples(CustomDataset):
    def get_data_info(self, idx):
        self.pipeline.transforms[2].prob = float(idx % 2)
        return super().get_data_info(idx)


def test_a_subclass_inside_a_stock_wrapper_may_edit_its_pipeline(data, tmp_path):
    cfg = config(data, tmp_path, [dict(type='CenterCrop', crop_size=32), INVERT])
    inner = dict(cfg.train_dataloader.dataset, type='InvertsOddSamples')
    cfg.train_dataloader.dataset = dict(type='RepeatDataset', dataset=inner, times=1)
    assert torch.allclose(inputs_of(cfg), inputs_of(cfg, stock_runner=True), atol=1e-5)


def test_a_hooks_pass_after_the_epoch_does_not_take_the_loops_keys(data, tmp_path):
    class Again(Hook):
        def after_train_epoch(self, runner):
            keys.extend(batch.key for batch in runner.train_dataloader)

    keys = []
    inputs_of(config(data, tmp_path, [RESIZE]), Again())
    assert keys and all(key.sweep for key in keys)


@TRANSFORMS.register_module()
class InTurn(DeviceTransform):
    def __init__(self, transforms=(), policies=()):
        self.steps = Compose([*transforms, *policies]).transforms

    def plan(self, plan, index):
        plan.apply(self.steps, index)


NEVER = dict(type='RandAugment', policies='timm_increasing', num_policies=1, magnitude_level=1)


@pytest.mark.parametrize(
    'step',
    [
        dict(type='InTurn', transforms=[INVERT]),
        dict(type='InTurn', policies=[dict(type='InTurn', transforms=[INVERT])]),
        dict(
            type='InTurn', transforms=[INVERT, dict(type='RandomApply', transforms=[NEVER], prob=0)]
        ),
        dict(type='Negative'),
    ],
    ids=['holds steps', 'holds its like', 'holds named policies', "in mmpretrain's registry"],
)
def test_a_users_device_transform_is_built_from_its_config(data, tmp_path, step):
    crop = dict(type='CenterCrop', crop_size=32)
    theirs = inputs_of(config(data, tmp_path, [crop, INVERT]), stock_runner=True)
    cfg = config(data, tmp_path, [crop, step])
    assert torch.allclose(inputs_of(cfg), theirs, atol=1e-5)
    offload(cfg).dump(tmp_path / 'explicit.py')
    assert Config.fromfile(tmp_path / 'explicit.py').data_preprocessor.pipelines.train


@pytest.mark.processes
def test_a_users_own_spawned_loader_finds_the_crop_network(data, tmp_path):
    runner = build(config(data, tmp_path, [bright_crop(), RESIZE]))
    dataset, preprocessor = runner.train_dataloader.dataset, runner.model.data_preprocessor
    runner.train_dataloader.prepare()
    options = dict(batch_size=4, sampler=range(4), collate_fn=default_collate)
    (theirs,) = DataLoader(dataset, **options)
    (ours,) = DataLoader(dataset, num_workers=1, multiprocessing_context='spawn', **options)
    assert torch.allclose(preprocessor(ours)['inputs'], preprocessor(theirs)['inputs'], atol=0.04)
