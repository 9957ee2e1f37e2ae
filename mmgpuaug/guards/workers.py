"""The worker guard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop
from torch.utils.data import DataLoader

from .. import log
from ..compat import openmmlab, pytorch
from ..errors import CudaInWorkerError, UsageError, require_choice, type_name
from ..loader import Loader
from .budget import Demand, fit, room_left
from .caching import report, settle, trim_caches
from .fork import WORKING_CONFIG, WorkerInit, held_network, holds_no_state, worker_steps
from .limits import Limits
from .loaders import loaders_of
from .probe import Measurement, measure
from .sizes import unserialised_bytes
from .timing import BeforeFirstBatch

_MANY_RECORD_BYTES = 32 << 20


@HOOKS.register_module()
class WorkerGuardHook(BeforeFirstBatch):
    """Fits the dataloaders' workers to the machine before they start.

    Args:
        policy: When they do not fit: ``'clamp'`` them, only ``'warn'``, or raise an ``'error'``.
        num_workers: ``'auto'`` gives every loader as many as fit, whatever it asked for.

    Example:
        >>> custom_hooks = [dict(type='WorkerGuardHook', policy='error')]
    """

    def __init__(self, policy: str = 'clamp', num_workers: str | None = None) -> None:
        require_choice('gpuaug.workers.policy', policy, ('clamp', 'warn', 'error'))
        require_choice('gpuaug.workers.num_workers', num_workers, (None, 'auto'))
        self.policy, self.auto = policy, num_workers == 'auto'

    def before_first_batch(self, runner: Any) -> None:
        loaders = {
            name: loader
            for name, loader in loaders_of(runner).items()
            if not isinstance(loader.worker_init_fn, WorkerInit)  # done in an earlier run
        }
        loop: Any = openmmlab.built_loop(runner, 'train')
        by_iteration = isinstance(loop, IterBasedTrainLoop) and 'train' in loaders
        self.guard(loaders, Limits.read(), by_iteration)
        if by_iteration:  # that loop made its iterator when it was built
            loop.dataloader_iterator = type(loop.dataloader_iterator)(loaders['train'])

    def guard(
        self, loaders: Mapping[str, DataLoader], limits: Limits, by_iteration: bool = False
    ) -> tuple[list[Demand], list[Demand]]:
        """Check, measure and fit ``loaders``. Returns what each asked for, and what fits."""
        asked, measured, auto = [], {}, {}
        for name, loader in loaders.items():
            auto[name] = self.auto or hasattr(loader, 'auto_workers')
            workers = limits.cores if auto[name] else loader.num_workers
            if workers:
                self._report_networks(name, loader, workers)
                measured[name] = self._measure(name, loader)
            demand = Demand(name, workers, loader.prefetch_factor or 2, loader.persistent_workers)
            demand.stays = by_iteration and name == 'train'
            demand.restartable = holds_no_state(loader.dataset)
            demand.pinned = loader.pin_memory and torch.cuda.is_available()
            asked.append(demand)
        settled = settle(loaders, measured, limits)
        for demand in (demand for demand in asked if demand.workers):
            vars(demand).update(measured[demand.name].costs(loaders[demand.name]))
            self._count_records(demand, loaders[demand.name].dataset)
        allowed = fit(asked, limits)
        running = []
        for before, after in zip(asked, allowed, strict=True):
            applies = self.policy == 'clamp' or auto[before.name]
            self._report(before, after, applies, auto[before.name])
            running.append(after if applies else before)
            _configure(loaders[before.name], running[-1])
        trim_caches(settled, room_left(running, limits))
        report(settled)
        return asked, allowed

    def _measure(self, name: str, loader: DataLoader) -> Measurement:
        """It raises only for CUDA in a forked worker, which no run with workers would survive."""
        measurement = measure(loader)
        if isinstance(measurement.error, CudaInWorkerError):
            raise measurement.error
        if measurement.error is not None:
            log.warn(
                f'{name}_dataloader: the worker guard could not measure a batch, so it counts only '
                f'cores: {measurement.cause}'
            )
        return measurement

    def _report(self, before: Demand, after: Demand, applies: bool, auto: bool) -> None:
        key = f'{before.name}_dataloader'
        changes = [
            f'{option} {getattr(before, name)} -> {getattr(after, name)}'
            for option, name in _OPTIONS.items()
            if getattr(before, name) != getattr(after, name)
        ]
        found = '; '.join(
            [f'a batch is {log.amount(before.cold_bytes or before.batch_bytes)}', *after.reasons]
        )
        if auto:
            log.info(f"{key}: num_workers='auto' is {after.workers} ({found}).")
        elif changes and applies:
            log.warn(
                f'{key}: {", ".join(changes)}, because {found}. To keep your values, set '
                "gpuaug = dict(workers=dict(policy='warn'))."
            )
        elif changes:
            message = (
                f'{key} does not fit: {found}. Set {", ".join(changes)}, or '
                "gpuaug = dict(workers=dict(policy='clamp'))."
            )
            if self.policy == 'error':
                raise UsageError(message)
            log.warn(message)

    def _count_records(self, demand: Demand, dataset: Any) -> None:
        copied = unserialised_bytes(dataset)
        demand.worker_bytes += copied
        if copied > _MANY_RECORD_BYTES:
            log.warn(
                f'{demand.name}_dataloader: each worker will grow by up to {log.amount(copied)}, '
                "as it copies the dataset's records. With serialize_data=True they are shared."
            )

    def _report_networks(self, name: str, loader: DataLoader, workers: int) -> None:
        for step in worker_steps(loader):
            network = held_network(step)
            if network is not None:
                size = log.amount(sum(weight.nbytes for weight in network.parameters()))
                message = (
                    f'{type_name(step)} in {name}_dataloader holds a network '
                    f'({type(network).__name__}, {size}). Each of {workers} worker(s) would run '
                    f'its own copy, and none can use CUDA. This runs one copy, which may:\n'
                    f'{WORKING_CONFIG}'
                )
                if self.policy == 'error':
                    raise UsageError(message)
                log.warn(message)


_OPTIONS = {
    'num_workers': 'workers',
    'prefetch_factor': 'prefetch',
    'persistent_workers': 'persistent',
}


def _configure(loader: DataLoader, demand: Demand) -> None:
    reseed = loader.persistent_workers and not demand.persistent
    pytorch.reconfigure_loader(
        loader,
        num_workers=demand.workers,
        prefetch_factor=demand.prefetch if demand.workers else None,
        persistent_workers=demand.persistent,
        timeout=loader.timeout if demand.workers else 0,
        worker_init_fn=WorkerInit(loader.worker_init_fn, reseed),
    )
    if isinstance(loader, Loader):
        loader.ring.slot_bytes, loader.ring.lasting = demand.slot_bytes, demand.keeps_ring
