"""Runners and loaders for commands that look at a config without training it."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from ..compat import pytorch
from ..errors import UsageError
from ..lazy import ReadOptions
from ..loader import Loader
from . import config_tree
from .runner import GpuAugRunner


@contextlib.contextmanager
def quiet_runner(cfg: Config, cls: type[Runner] = GpuAugRunner, level: str = 'WARNING') -> Iterator:
    """A one-process runner that logs little and leaves no file behind."""
    cfg = config_tree.detached(cfg)
    with tempfile.TemporaryDirectory(prefix='mmgpuaug-') as folder:
        cfg.work_dir, cfg.log_level, cfg.launcher, cfg.resume = folder, level, 'none', False
        cfg.experiment_name = folder.rpartition('-')[2]  # loggers and hubs are global, by name
        if cfg.get('visualizer'):
            cfg.visualizer['vis_backends'] = []
        if (cfg.get('gpuaug') or {}).get('batch_alloc'):
            shares = cfg.gpuaug.pop('batch_alloc')
            if cfg.get('train_dataloader'):
                cfg.train_dataloader['batch_size'] = max(shares)
        runner = cls.from_cfg(cfg)
        runner.message_hub.update_info('iter', 0)  # mmdet's batch augments read it
        yield runner


def phases_of(cfg: Config) -> list[str]:
    return [phase for phase in ('train', 'val', 'test') if cfg.get(f'{phase}_dataloader')]


def loader_of(runner: Any, phase: str, **changes: Any) -> Any:
    """A new dataloader for ``phase``, with the defaults of train.py and then ``changes``."""
    ours = isinstance(runner, GpuAugRunner)
    config = (runner.built_cfg if ours else runner.cfg).get(f'{phase}_dataloader')
    if not config:
        raise UsageError(f'The config has no {phase}_dataloader; it has {phases_of(runner.cfg)}.')
    defaults = {**config_tree.loader_defaults(runner.cfg), 'persistent_workers': False}
    config = {**defaults, **config, **changes}
    if ours:
        return runner.build_loader(config, phase)
    pytorch.drop_idle_worker_options(config)
    return runner.build_dataloader(config, seed=runner.seed)


def whole_batches(loader: Any, count: int) -> list[dict]:
    """A loader's first batches, with all of every image, so that their steps can be replayed."""
    if isinstance(loader, Loader):
        loader.options.read = ReadOptions(windows=False)
    return list(itertools.islice(loader, count))


def trial_size(cfg: Config, phase: str, wanted: int) -> int:
    """A batch size for a look at a phase. mmseg validates only images of one size together."""
    return 1 if phase != 'train' and config_tree.library_of(cfg) == 'mmseg' else wanted


def in_order(batch_size: int) -> dict[str, Any]:
    """The changes that make a dataloader give each sample once, in order."""
    sampler = dict(type='DefaultSampler', shuffle=False)
    return dict(batch_size=batch_size, sampler=sampler, batch_sampler=None, drop_last=False)
