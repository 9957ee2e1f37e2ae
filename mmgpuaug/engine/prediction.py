"""Runs a trained model on files, by the config's test pipeline."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from mmengine.dataset import BaseDataset
from mmpretrain.datasets import PackInputs

from ..errors import UsageError, type_name
from ..guards import WorkerGuardHook
from ..guards.parts import preprocessor_networks
from ..tuning.limits import Limits
from . import config_tree
from .inspection import in_order, loader_names, loader_of
from .network_digests import NetworkDigestHook


class _Files(BaseDataset):
    def __init__(self, paths: Sequence[str], pipeline: list) -> None:
        self.paths = paths
        super().__init__(pipeline=pipeline, test_mode=True)
        del self.paths

    def load_data_list(self) -> list[dict]:
        return [dict(img_path=path) for path in self.paths]

    def prepare_data(self, idx: int) -> Any:
        sample = super().prepare_data(idx)
        if sample is None:
            raise UsageError('A step of the pipeline has dropped this file.')
        sample['row'] = idx
        return sample


def predictions(runner: Any, paths: Sequence[str], batch_size: int | None) -> Iterator[Any]:
    """For each file in turn, the model's data sample, or the error that the file led to."""
    name = next(iter(loader_names(runner.cfg, ['test', 'val'])), 'test')
    config = config_tree.loader_configs(runner.built_cfg).get(name, {})
    dataset = dict(type=_Files, paths=paths, pipeline=_steps(config))
    size = batch_size or config.get('batch_size', 1)
    loader = loader_of(runner, name, dataset=dataset, persistent_workers=False, **in_order(size))
    loader.options.cache = 0  # each file is read once, and none is to stay in a cache_dir
    for hook in runner.hooks:
        if isinstance(hook, NetworkDigestHook):
            hook.check([*preprocessor_networks(runner), *loader.pausing_steps()])
    with contextlib.suppress(UsageError):  # its sample of the files may meet a bad one
        WorkerGuardHook().guard({name: loader}, Limits.read())
    changes = {**in_order(1), 'sampler': [0], 'num_workers': 0}
    singly = loader_of(runner, name, dataset=dataset, **changes)
    model, batches = runner.model.eval(), iter(loader)
    try:
        for start in range(0, len(paths), size):
            found = _step(model, batches, start)
            if not isinstance(found, Exception):
                yield from found
                continue
            for row in range(start, min(start + size, len(paths))):
                singly.sampler[0] = row
                found = _step(model, iter(singly), row)
                yield found if isinstance(found, Exception) else found[0]
    finally:
        loader.close()


def _steps(loader: Mapping) -> list:
    site = next(config_tree.sites(loader.get('dataset'), ''), None)
    if site is None:
        raise UsageError('The config has no test_dataloader or val_dataloader with a pipeline.')
    steps = [step for step in site.steps if type_name(step) != 'LoadAnnotations']
    if steps and isinstance(steps[-1], Mapping) and type_name(steps[-1]) == 'PackInputs':
        keys = steps[-1].get('meta_keys', PackInputs.DEFAULT_META_KEYS)
        steps[-1] = {**steps[-1], 'meta_keys': (*keys, 'source_crop')}
    loads = any('load' in type_name(step).lower() for step in steps)  # CIFAR's holds arrays
    return steps if loads else [dict(type='LoadImageFromFile'), *steps]


def _step(model: Any, batches: Iterator, start: int) -> Any:
    """The results of the next batch, or its error. A loader goes on after one that has failed."""
    try:
        batch = next(batches)
        if batch.pop('row')[0] != start:
            raise RuntimeError('The loader has lost its place.')
        with torch.no_grad():
            return model.test_step(batch)
    except Exception as error:
        return error.with_traceback(None)
