"""The guards measure after the hooks have run, in a child, and never fail a run by it."""

import multiprocessing
import os
import re
import time

import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.logging import MessageHub
from mmengine.registry import FUNCTIONS, TRANSFORMS

from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.loader import child

from ..support import build, flower_config, hook, log_of
from .test_workers import RESIZE, ROOMY, guarded


@TRANSFORMS.register_module()
class NeedsHooks:
    def __call__(self, results):
        assert MessageHub.get_current_instance().get_info('epoch') <= self.epoch
        return results


def tell_the_epoch(runner, mode='train'):
    getattr(runner, f'{mode}_dataloader').dataset.pipeline.transforms[1].epoch = runner.epoch


@pytest.mark.parametrize('workers, stock_runner', [(0, False), (1, False), (1, True)])
def test_a_step_may_need_what_a_hook_sets(data, tmp_path, workers, stock_runner):
    cfg = flower_config(data, tmp_path, [dict(type='NeedsHooks'), RESIZE], workers=workers)
    cfg.custom_hooks = [dict(type='WorkerGuardHook')] * stock_runner
    runner = guarded(cfg, ROOMY, hook(before_train_epoch=tell_the_epoch), stock_runner=stock_runner)
    assert runner.iter == 3 and 'could not measure' not in log_of(runner)
    assert stock_runner or runner.train_dataloader.cache.size > 0


@TRANSFORMS.register_module()
class DiesUnlessTold:
    epoch = None

    def __call__(self, results):
        if self.epoch is None:
            os._exit(1)
        return results


@TRANSFORMS.register_module()
class HangsUnlessTold(DiesUnlessTold):
    def __call__(self, results):
        if self.epoch is None:
            time.sleep(1000)
        return results


@pytest.mark.parametrize(
    'step, workers, cause',
    [
        ('NeedsHooks', 1, "AttributeError: 'NeedsHooks' object has no attribute 'epoch'"),
        ('DiesUnlessTold', 0, 'died, with code 1'),
        ('DiesUnlessTold', 1, 'died, with code 1'),
        ('HangsUnlessTold', 1, 'did not end in 0.5 s'),
    ],
)
def test_a_measurement_that_fails_fails_no_run(data, tmp_path, monkeypatch, step, workers, cause):
    """Validation is measured when training starts, before its own hooks."""
    monkeypatch.setattr(child, 'PATIENCE', 0.5 if 'Hangs' in step else child.PATIENCE)
    cfg = flower_config(data, tmp_path, test=[dict(type=step), RESIZE], samples=(8, 8))
    cfg.val_dataloader.num_workers, others = workers, set(multiprocessing.active_children())
    runner = guarded(cfg, ROOMY, hook(before_val_epoch=lambda one: tell_the_epoch(one, 'val')))
    assert 'accuracy/top1' in log_of(runner) and runner.val_dataloader.num_workers == workers
    warning = 'val_dataloader: the worker guard could not measure a batch'
    assert len(re.findall(f'{warning}.*{cause}', log_of(runner))) == workers
    said = log_of(runner)
    if 'Hangs' in step:  # on a slow machine, training's samples miss so short a deadline too
        said = re.sub('.*train_dataloader.*', '', said)
    assert said.count(cause) == 1 and cause in runner.val_dataloader.choices['cache']
    assert set(multiprocessing.active_children()) <= others


@TRANSFORMS.register_module()
class UsesCudaInAChild:
    """It stands for a step that uses CUDA, which would work in the training process."""

    def __call__(self, results):
        if torch.utils.data.get_worker_info() is not None:
            torch.zeros(1).cuda()
        return results


def test_a_loader_with_no_workers_may_use_cuda(data, tmp_path):
    cfg = flower_config(data, tmp_path, [dict(type='UsesCudaInAChild'), RESIZE])
    assert guarded(cfg, ROOMY).iter == 3


@FUNCTIONS.register_module()
def collate_as_floats(samples):
    return default_collate([{**one, 'inputs': one['inputs'].float()} for one in samples])


def test_a_batch_of_a_users_collate_fn_is_measured_as_it_leaves_that(data, tmp_path):
    cfg = flower_config(data, tmp_path, workers=1)
    cfg.train_dataloader.collate_fn = dict(type='collate_as_floats')
    (asked,), _ = WorkerGuardHook().guard(dict(train=build(cfg).train_dataloader), ROOMY)
    assert asked.batch_bytes == pytest.approx(8 * 3 * 32 * 32 * 4, rel=0.01)
    assert not asked.slot_bytes
