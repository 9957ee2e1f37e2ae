"""Workarounds for faults in the stock stack, each with its cause."""

from __future__ import annotations

import copy
import importlib.util
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import mmpretrain
import numpy as np
import torch
from mmengine.dist import init_dist
from mmengine.logging import HistoryBuffer
from mmpretrain.evaluation.metrics import retrieval
from torch.utils.data import DataLoader

from .errors import UsageError


def _history_statistic(owner: Any, name: str) -> Any:
    """Stands in for ``getattr`` in a checkpoint, where the real one would let it run any code."""
    if owner is HistoryBuffer and name in ('min', 'max', 'mean', 'current'):
        return getattr(HistoryBuffer, name)
    raise UsageError(f'The checkpoint asks for attribute {name!r} of {owner!r}, which is not safe.')


def allow_mmengine_checkpoints() -> None:
    """Let torch's safe loader read mmengine's checkpoints.

    torch loads weights only, and mmengine also stores its log history: HistoryBuffers with NumPy
    arrays and references to their own methods. The entries are added for good, and only where
    missing, because leaving ``safe_globals()`` would also remove entries that the user made.
    onedl-mmengine's loader does just that to ours, so call this again before each load.
    """
    reconstruct, scalar = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    wanted: list[Any] = [HistoryBuffer, (_history_statistic, 'builtins.getattr')]
    wanted += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdU'}]
    for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):  # NumPy 1 and 2
        wanted += [(reconstruct, f'{module}._reconstruct'), (scalar, f'{module}.scalar')]

    def name(entry: Any) -> str:
        return entry[1] if isinstance(entry, tuple) else f'{entry.__module__}.{entry.__qualname__}'

    present = {name(entry) for entry in torch.serialization.get_safe_globals()}
    torch.serialization.add_safe_globals([entry for entry in wanted if name(entry) not in present])


def init_dist_on_cpu(launcher: str, dist_cfg: dict) -> None:
    """Start a gloo group. Each of mmengine's launchers calls ``torch.cuda.set_device``."""
    with (
        mock.patch.object(torch.cuda, 'set_device'),
        mock.patch.object(torch.cuda, 'device_count', return_value=1),
    ):
        init_dist(launcher, **{**dist_cfg, 'backend': 'gloo'})


def cpu_wrapper_cfg(wrapper: dict | None, find_unused_parameters: bool) -> dict:
    """DDP settings for the CPU, where the ``device_ids`` that mmengine passes are an error."""
    default = dict(broadcast_buffers=False, find_unused_parameters=find_unused_parameters)
    return {**(default if wrapper is None else wrapper), 'device_ids': None}


def settle_worker_options(loader: dict) -> None:
    """Drop the options that need workers: train.py adds ``persistent_workers`` regardless."""
    if not loader.get('num_workers'):
        for key in ('persistent_workers', 'prefetch_factor', 'multiprocessing_context', 'timeout'):
            loader.pop(key, None)


def reseed_loader(loader: DataLoader, seed: int) -> None:
    """With ``seed=None`` the loader is built with a fresh seed before the old one is resumed."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, 'sampler', None)):
        if sampler is not None and hasattr(sampler, 'seed'):
            sampler.seed = seed
    init = getattr(loader.worker_init_fn, 'original', loader.worker_init_fn)
    if 'seed' in getattr(init, 'keywords', ()):
        init.keywords['seed'] = seed  # type: ignore[union-attr]


def unshared_batch_augments(batch_augments: dict | None) -> dict | None:
    """RandomBatchAugment appends to its ``probs``, so one config cannot be built twice."""
    return copy.deepcopy(batch_augments)


def mend_retrieval_metrics() -> None:
    """They call ``np.in1d``, which NumPy 2.4 has removed. Only their own view of NumPy changes."""
    if not hasattr(retrieval.np, 'in1d'):
        retrieval.np = SimpleNamespace(**vars(np), in1d=lambda a, b: np.isin(a, b).ravel())


def stock_folder(name: str) -> Path:
    """mmpretrain's ``configs`` or ``tools``, which ship outside its import path."""
    package = Path(mmpretrain.__file__).parent
    for folder in (package / '.mim' / name, package.parent / name):
        if folder.is_dir():
            return folder
    raise UsageError(f'{package} came without its {name}. Install mmpretrain from its wheel.')


def stock_tool(name: str) -> ModuleType:
    """One of mmpretrain's scripts, as a module."""
    path = stock_folder('tools') / f'{name}.py'
    spec = importlib.util.spec_from_file_location(f'mmpretrain_{path.stem}', path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
