"""The worker guard, as a hook."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop
from mmengine.structures import BaseDataElement
from mmpretrain.structures import DataSample

from ..compat import openmmlab
from ..loader import Loader
from ..tuning import probe
from ..tuning.fork import WorkerInit
from ..tuning.limits import Limits
from ..tuning.workers import WorkerGuard, settings_of
from .parts import loaders_of
from .timing import BeforeFirstBatch

probe.SAMPLE_CLASSES.append(BaseDataElement)
probe.SENT_AS_ARRAYS.append(DataSample)


@HOOKS.register_module()
class WorkerGuardHook(WorkerGuard, BeforeFirstBatch):
    """Fits a run's dataloaders to the machine. It takes the arguments of ``WorkerGuard``.

    Example:
        >>> custom_hooks = [dict(type='WorkerGuardHook', policy='error')]
    """

    def before_first_batch(self, runner: Any) -> None:
        loaders = {
            name: loader
            for name, loader in loaders_of(runner).items()
            if not isinstance(loader.worker_init_fn, WorkerInit)  # done in an earlier run
        }
        loop: Any = openmmlab.built_loop(runner, 'train')
        by_iteration = isinstance(loop, IterBasedTrainLoop)
        # That loop makes its iterator when it is built. A DataLoader of torch's has started its
        # workers by then, while one of ours waits until a batch is wanted.
        own: Any = openmmlab.iterated_loader(loop)
        started = own in loaders.values() and not isinstance(own, Loader)
        before = settings_of(own) if started else None
        self.guard(loaders, Limits.read(), by_iteration)
        if started and settings_of(own) != before:
            _start_again(loop, own)


def _start_again(loop: Any, loader: Any) -> None:
    """Give an iteration-based loop new workers, which begin at the batch that the old ones did."""
    kind = type(loop.dataloader_iterator)
    loop.dataloader_iterator = None
    openmmlab.rewind_samplers(loader)
    with torch.random.fork_rng(devices=[]):  # an iterator draws a seed for its workers
        loop.dataloader_iterator = kind(loader)
