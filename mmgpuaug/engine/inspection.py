"""Runners and loaders for commands that look at a config without training it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmengine import Config
from mmengine.runner import Runner

from ..compat import openmmlab, pytorch
from ..errors import UsageError
from ..loader import PHASES, Batch, key_of, phase_of
from . import config_tree
from .runner import GpuAugRunner


@contextlib.contextmanager
def quiet_runner(cfg: Config, cls: type[Runner] = GpuAugRunner, level: str = 'WARNING') -> Iterator:
    """A one-process runner that logs little and leaves no file behind."""
    cfg = config_tree.detached(cfg)
    openmmlab.leave_unformatted(cfg)  # yapf takes seconds, for a log and a dump that nobody reads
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
        runner.message_hub.update_info_dict(dict(epoch=0, iter=0))  # steps and augments read them
        yield runner


def load_checkpoint(runner: Any, filename: str) -> dict:
    """Give the model the weights that a test would score, though no run is started.

    So the hooks that take part in loading are led as far as the test's first batch. ``EMAHook``
    makes its copy of the model before the run, and puts the averaged weights in last.
    """
    hooks = [one for one in runner.hooks if 'after_load_checkpoint' in one.get_triggered_stages()]
    for hook in hooks:
        hook.before_run(runner)
    checkpoint = runner.load_checkpoint(filename)
    for hook in hooks:
        hook.before_test_epoch(runner)
    return checkpoint


def loader_names(cfg: Config, phases: Sequence[str] = PHASES) -> list[str]:
    """The names of the dataloaders of these phases. Mostly those are the phases themselves."""
    names = config_tree.loader_configs(cfg)
    return [name for phase in phases for name in names if phase_of(name) == phase]


def loaders_of_a_run(cfg: Config) -> list[str]:
    """Those of training and validation or, if the config has neither, those of its test."""
    names = loader_names(cfg, ['train', 'val']) or loader_names(cfg)
    if not names:
        raise UsageError('The config has no train_dataloader, val_dataloader or test_dataloader.')
    return names


def distinct_loaders(cfg: Config) -> list[str]:
    """Those of :func:`loader_names`, less a test whose dataset is one of validation's."""
    configs = config_tree.loader_configs(cfg)
    validated = [configs[name]['dataset'] for name in loader_names(cfg, ['val'])]
    tests = [n for n in loader_names(cfg, ['test']) if configs[n]['dataset'] not in validated]
    return [*loader_names(cfg, ['train', 'val']), *tests]


def loader_of(runner: Any, name: str, **changes: Any) -> Any:
    """A new dataloader, with the defaults of train.py and then ``changes``."""
    ours = isinstance(runner, GpuAugRunner)
    config = config_tree.loader_configs(runner.built_cfg if ours else runner.cfg).get(name)
    if not config:
        raise UsageError(f'The config has no {key_of(name)}; it has {loader_names(runner.cfg)}.')
    defaults = {**config_tree.loader_defaults(runner.cfg), 'persistent_workers': False}
    config = {**defaults, **config, **changes}
    if ours:
        return runner.build_loader(config, name)
    pytorch.drop_idle_worker_options(config)
    return runner.build_dataloader(config, seed=runner.seed)


def preprocessed(preprocessor: Any, batch: Any, training: bool) -> list[Any]:
    """What the model gets of a batch. Under test-time augmentation there is one for each view."""
    parts = batch.unmade() if isinstance(batch, Batch) else batch
    samples = parts.get('data_samples') if isinstance(parts, dict) else None
    with torch.no_grad():
        if not (samples and isinstance(samples, Sequence) and isinstance(samples[0], list | tuple)):
            return [preprocessor(batch, training)]
        views = zip(parts['inputs'], samples, strict=True)
        return [preprocessor(dict(inputs=i, data_samples=s), training) for i, s in views]


def trial_size(cfg: Config, name: str, wanted: int) -> int:
    """A batch size for a look at a loader.

    Where a config validates one sample at a time, its model may take no more: mmseg's take only
    images of one size together, and mmdet's trackers one video.
    """
    given = config_tree.loader_configs(cfg).get(name) or {}
    return 1 if phase_of(name) != 'train' and given.get('batch_size', 1) == 1 else wanted


def in_order(batch_size: int) -> dict[str, Any]:
    """The changes that make a dataloader give each sample once, in order."""
    sampler = dict(type='DefaultSampler', shuffle=False)
    return dict(batch_size=batch_size, sampler=sampler, batch_sampler=None, drop_last=False)
