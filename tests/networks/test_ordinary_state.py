"""Ordinary transforms that keep state, or that leave odd things in the results."""

import contextlib
import threading

import mmcv
import numpy as np
import pytest
import torch
from mmpretrain.registry import TRANSFORMS

from ..engine.test_labels import TASKS
from ..support import NO_VALIDATION, bright_crop, hook, log_of
from .test_ordinary import (
    HANDED_BACK,
    RESIZE,
    TWO_EPOCHS,
    assert_as_stock,
    assert_same,
    config,
    hosted,
    trained,
)


@TRANSFORMS.register_module()
class ReusesItsBuffer:
    def __init__(self):
        self.out = np.zeros((40, 40, 3), np.uint8)

    def __call__(self, results):
        self.out[:] = mmcv.imresize(results['img'], (40, 40))
        return {**results, 'img': self.out}


@pytest.mark.parametrize('cache', [False, True, 'after a crop'])
def test_it_may_write_every_image_to_one_buffer(data, tmp_path, cache):
    step = dict(type='ReusesItsBuffer')
    steps = [bright_crop(), step] if cache == 'after a crop' else [hosted(step, cache=cache)]
    assert_as_stock(data, tmp_path, [*steps, RESIZE], **TWO_EPOCHS)


@TRANSFORMS.register_module()
class Darken:
    """An int is levels, and a float a factor. It builds its network when it is first called."""

    built = 0

    def __init__(self, by):
        self.by, self.net = by, None

    def __call__(self, results):
        if self.net is None:
            self.net, Darken.built = torch.nn.Linear(1, 1), Darken.built + 1
        with contextlib.suppress(Exception):
            self.net.cuda()
        image = results['img'] * self.by if isinstance(self.by, float) else results['img'].clip(self.by) - self.by  # fmt: skip
        return {**results, 'img': image.astype(np.uint8)}


def test_a_hooks_edit_of_the_trainings_step_leaves_validation_alone(data, tmp_path):
    def edit(runner):
        runner.train_dataloader.dataset.pipeline.transforms[1].by = 60

    steps, built = [dict(type='Darken', by=1), RESIZE], Darken.built
    runner, ours = trained(config(data, tmp_path, steps, workers=1), hook(before_train_epoch=edit))
    assert Darken.built == built + 1 and runner.val_dataloader.cuda_steps()
    theirs = trained(
        config(data, tmp_path, steps), hook(before_train_epoch=edit), stock_runner=True
    )
    assert_same(ours, theirs[1])


@pytest.mark.parametrize('wrap', [hosted, dict])
def test_configs_that_differ_only_in_a_numbers_type_are_two_steps(data, tmp_path, wrap):
    def edit(cfg):
        cfg.val_dataloader.dataset.pipeline[1] = wrap(dict(type='Darken', by=1.0))

    assert_as_stock(data, tmp_path, [wrap(dict(type='Darken', by=1)), RESIZE], edit=edit)


@TRANSFORMS.register_module()
class LeavesScraps:
    def __call__(self, results):
        scraps = dict(
            pred_label=1, pred_score=0.5, num_classes=2, metainfo=0, lock=threading.Lock()
        )
        return {**results, **scraps, 'confidence': torch.ones(1, requires_grad=True) * 2}


@pytest.mark.parametrize('where', ['alone', 'before another', 'in the workers'])
def test_keys_that_stock_would_drop_do_no_harm(data, tmp_path, where):
    scraps, other = dict(type='LeavesScraps'), hosted(dict(type='Darken', by=1))
    steps = {'alone': [hosted(scraps)], 'before another': [hosted(scraps), RESIZE, other], 'in the workers': [scraps, other]}  # fmt: skip
    runner, watch = assert_as_stock(data, tmp_path, [*steps[where], RESIZE])
    if where == 'in the workers':
        assert HANDED_BACK in log_of(runner)
    else:
        assert watch.samples(True)[0].confidence == 2


@TRANSFORMS.register_module()
class MakesTasks:
    def __call__(self, results):
        return {**results, 'gt_label': dict(a=results['gt_label'] % 3, b=results['gt_label'] % 2)}


def test_it_may_make_the_labels_of_several_tasks(data, tmp_path):
    cfg = config(data, tmp_path, [hosted(dict(type='MakesTasks')), RESIZE], **NO_VALIDATION)  # fmt: skip
    cfg.train_dataloader.dataset.pipeline[-1] = dict(type='PackMultiTaskInputs', multi_task_fields=['gt_label'])  # fmt: skip
    cfg.model.head = TASKS
    ours, theirs = (
        trained(cfg, stock_runner=stock)[0].model.state_dict() for stock in (False, True)
    )
    torch.testing.assert_close(ours, theirs)
