"""What a hook does to a batch, or to a step, ends as it does in stock."""

import copy

import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from mmgpuaug import DeviceTransform, UsageError
from mmgpuaug.guards.batches import part
from mmgpuaug.loader import stage

from ..support import Watch, batch_of, bright_crop, build, hook, noise, plan_for, preprocessor_for
from .test_hooks import as_in_stock, config, steps_of
from .test_runner import INVERT, RESIZE, assert_same_inputs

CROP = dict(type='CenterCrop', crop_size=32)  # its pixels are exactly stock's


@TRANSFORMS.register_module()
class MaskOfIndex(BaseTransform):
    def transform(self, results):
        results['gt_seg_map'] = np.full(results['img'].shape[:2], results['sample_idx'], np.uint8)
        results['gt_seg_map'][:, : results['img'].shape[1] // 2] += 100
        return results


def with_masks(data, tmp_path, steps=(CROP,), **options):
    cfg = config(data, tmp_path, [dict(type='MaskOfIndex'), *steps], samples=(8, 4), **options)
    cfg.train_dataloader.dataset.pipeline[-1] = dict(
        type='PackInputs', algorithm_keys=['gt_seg_map']
    )
    return cfg


def first_batches(cfg):
    return [next(iter(build(cfg, stock_runner=one).train_dataloader)) for one in (False, True)]


def reverse(_, batch):
    batch['inputs'][:] = batch['inputs'].flip(0)
    batch['data_samples'].reverse()


def reverse_copies(_, batch):
    batch['data_samples'] = [copy.deepcopy(one).cpu() for one in batch['data_samples']]
    reverse(_, batch)


def darken(_, batch):
    batch['inputs'] //= 2


def set_a_mask(_, batch):
    batch['data_samples'][2].gt_seg_map = torch.ones(32, 32)


def select_rows(_, batch):
    batch.update(inputs=batch['inputs'][[1, 0]], data_samples=batch['data_samples'][1::-1])


def flip_with_masks(_, batch):
    batch['inputs'] = batch['inputs'].flip(3)
    for sample in batch['data_samples']:
        sample.gt_seg_map = np.flip(sample.gt_seg_map, 1)


def borrow_a_sample(runner, batch):
    batch['data_samples'][0] = next(iter(runner.train_dataloader))['data_samples'][5]


def blank(_, batch):
    batch['inputs'] = torch.zeros(batch['inputs'].shape)


@pytest.mark.parametrize(
    'change, network',
    [
        *((one, False) for one in (reverse, reverse_copies, darken, set_a_mask, select_rows)),
        *((one, False) for one in (flip_with_masks, borrow_a_sample, blank)),
        *((one, True) for one in (reverse, select_rows)),
    ],
)
def test_masks_stay_with_their_samples(data, tmp_path, change, network):
    steps = [bright_crop(cache=False), RESIZE] if network else [CROP]
    cfg, watches = with_masks(data, tmp_path, steps, workers=1), (Watch(), Watch())
    build(cfg, hook(before_train_iter=change), watches[0]).train()
    cfg.train_dataloader.num_workers = 0
    build(cfg, hook(before_train_iter=change), watches[1], stock_runner=True).train()
    assert_same_inputs(*(watch.inputs(True) for watch in watches))
    for a, b in zip(*(watch.samples(True) for watch in watches), strict=True):
        assert a.gt_label.item() == b.gt_label.item()
        assert a.gt_seg_map.tolist() == b.gt_seg_map.tolist()


def test_a_hook_that_drops_a_sample_and_not_its_image_is_refused(data, tmp_path):
    drop = hook(before_train_iter=lambda _, batch: batch['data_samples'].pop())
    with pytest.raises(UsageError, match='8 images and 7 data samples'):
        build(with_masks(data, tmp_path), drop).train()


def test_a_hook_may_give_the_model_several_images_of_each_sample(data, tmp_path):
    def add_mirror_images(_, batch):
        batch['inputs'] = torch.cat([batch['inputs'], batch['inputs'].flip(3)])

    def add_their_features(runner):
        runner.model.neck.register_forward_hook(lambda _, __, out: (sum(out[0].chunk(2)),))

    cfg = config(data, tmp_path, samples=(8, 4))
    as_in_stock(cfg, before_train=add_their_features, before_train_iter=add_mirror_images)


def test_a_reordered_batch_keeps_its_masks_when_preprocessed_again_or_in_parts(data, tmp_path):
    ours, theirs = first_batches(with_masks(data, tmp_path))
    for batch in (ours, theirs):
        batch['inputs'][4:] = batch['inputs'][4:].flip(0)
        batch['data_samples'][4:] = batch['data_samples'][:3:-1]
    for start in (4, 0, 4):
        result = preprocessor_for([], pad_size_divisor=start + 1)(part(ours, start, 8))
        for a, b in zip(result['data_samples'], theirs['data_samples'][start:], strict=True):
            assert a.gt_seg_map.shape == result['inputs'].shape[2:]
            assert a.gt_seg_map[:32, :32].tolist() == b.gt_seg_map.tolist()


def test_cutmix_pastes_the_masks_of_a_reordered_batch(data, tmp_path):
    def paint(_, batch):
        batch['data_samples'].reverse()
        for i, sample in enumerate(batch['data_samples']):
            batch['inputs'][i] = sample.sample_idx

    cfg, watch = with_masks(data, tmp_path), Watch()
    cfg.data_preprocessor = dict(num_classes=5)
    cfg.model.train_cfg = dict(augments=dict(type='CutMix', alpha=50.0))
    build(cfg, hook(before_train_iter=paint), watch).train()
    masks = torch.stack([sample.gt_seg_map for sample in watch.samples(True)]) % 100
    assert any(len(mask.unique()) == 2 for mask in masks)
    assert masks.tolist() == watch.inputs(True)[0][:, 0].tolist()


def swap(_, batch):
    for column in batch['inputs'], batch['data_samples']:
        column[0], column[1] = column[1], column[0]


def use_list_methods(_, batch):
    for key in 'inputs', 'data_samples':
        batch[key].reverse()
        del batch[key][1]
        batch[key] += [batch[key].pop(0)]
        assert len(batch[key]) == 7 and len([0] + batch[key] + batch[key]) == 15


def bind_other_images(_, batch):
    batch['inputs'][0] = batch['inputs'][0] * 0.5
    batch['inputs'][1] = batch['inputs'][1][:, :20]


def stack(_, batch):
    batch['inputs'] = torch.stack(batch['inputs']) + 0 * torch.cat(batch['inputs'])[0]


@pytest.mark.parametrize('change', [swap, use_list_methods, bind_other_images, stack])
def test_pseudo_collates_inputs_are_a_list(data, tmp_path, change):
    cfg = config(data, tmp_path, [CROP], workers=1)
    cfg.train_dataloader.collate_fn = dict(type='pseudo_collate')
    as_in_stock(cfg, before_train_iter=change)


def test_images_of_different_sizes_swap_in_a_list(data, tmp_path):
    cfg = config(data, tmp_path, [dict(type='ResizeEdge', scale=32)])
    del cfg.train_dataloader['collate_fn']
    as_in_stock(cfg, before_train_iter=swap)


@pytest.mark.parametrize(
    'step, name, size',
    [
        (RESIZE, 'scale', (32, -1)),
        (dict(type='ResizeEdge', scale=32), 'scale', -1),
        (dict(type='RandomResizedCrop', scale=32), 'scale', (0, 32)),
        (dict(type='EfficientNetCenterCrop', crop_size=32), 'crop_size', 0),
    ],
)
def test_a_size_that_a_hook_makes_impossible_is_an_error(data, tmp_path, step, name, size):
    change = hook(before_train_epoch=lambda runner: setattr(steps_of(runner)[1], name, size))
    cfg = config(data, tmp_path, [step, RESIZE])
    with pytest.raises(Exception, match=r'resize|division'):
        build(cfg, change, stock_runner=True).train()
    with pytest.raises(UsageError, match='must be positive'):
        build(cfg, change).train()


@TRANSFORMS.register_module()
class InvertOddLabels(DeviceTransform):
    def plan(self, plan, index):
        odd = [int(plan.samples[i].gt_label) % 2 == 1 for i in index]
        plan.table(index[odd], 255 - np.arange(256))


def test_a_users_planner_reads_the_samples(data, tmp_path):
    def invert(_, batch):
        for image, sample in zip(batch['inputs'], batch['data_samples'], strict=True):
            image ^= 255 * (int(sample.gt_label) % 2)

    ours, theirs = Watch(), Watch()
    build(config(data, tmp_path, [CROP, dict(type='InvertOddLabels')]), ours).train()
    cfg = config(data, tmp_path, [CROP])
    build(cfg, hook(before_train_iter=invert), theirs, stock_runner=True).train()
    assert_same_inputs(ours.inputs(True), theirs.inputs(True))


def test_a_users_planner_reads_the_kinds_of_target_and_the_steps_before_it():
    seen = []

    class Reads(DeviceTransform):
        def plan(self, plan, index):
            steps = plan.history and [type(step).__name__ for step in plan.history]
            seen.append((plan.target_keys, steps))

    sample = dict(img=noise(40, 40, 3), gt_seg_map=noise(40, 40))
    plan_for([CROP, Reads(), {**INVERT, 'prob': 0.5}, Reads()], [sample])
    assert seen == [(['gt_seg_map'], ['CenterCrop']), (['gt_seg_map'], None)]


def test_pinning_leaves_a_batch_that_is_staged_or_in_the_ring(data, tmp_path):
    staged = batch_of([noise(8, 8, 3)])['inputs']
    staged.sources = stage(staged.sources, torch.device('cpu'))
    loader = build(config(data, tmp_path, workers=1)).train_dataloader
    loader.ring.slot_bytes = 16 << 20
    in_ring = next(iter(loader)).unmade()['inputs']
    assert in_ring.sources.slot is not None
    for batch in staged, in_ring:
        sources = batch.sources
        assert batch.pin_memory() is batch and batch.sources is sources
