"""Runners and loaders for commands that look at a config without training it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from .. import compat
from ..errors import UsageError
from ..feed import FeedLoader
from ..feed.reading import ReadOptions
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
        yield cls.from_cfg(cfg)


def phases_of(cfg: Config) -> list[str]:
    return [phase for phase in ('train', 'val', 'test') if cfg.get(f'{phase}_dataloader')]


def loader_of(runner: Any, phase: str, **changes: Any) -> Any:
    """A new dataloader for ``phase``, with the defaults of train.py and then ``changes``."""
    ours = isinstance(runner, GpuAugRunner)
    config = (runner.built_cfg if ours else runner.cfg).get(f'{phase}_dataloader')
    if not config:
        raise UsageError(f'The config has no {phase}_dataloader; it has {phases_of(runner.cfg)}.')
    config = {'collate_fn': dict(type='default_collate'), **config, **changes}
    if ours:
        return runner.build_loader(config, phase)
    compat.drop_idle_worker_options(config)
    return runner.build_dataloader(config, seed=runner.seed)


def whole_batch(loader: Any) -> dict:
    """The first batch of a loader, with all of every image, so that its steps can be replayed."""
    if isinstance(loader, FeedLoader):
        loader.options.read = ReadOptions(windows=False)
    return next(iter(loader))


def in_order(batch_size: int) -> dict[str, Any]:
    """The changes that make a dataloader give each sample once, in order."""
    sampler = dict(type='DefaultSampler', shuffle=False)
    return dict(batch_size=batch_size, sampler=sampler, batch_sampler=None, drop_last=False)
