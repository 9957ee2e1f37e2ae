"""The worker guard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.utils.data import DataLoader

from .. import log
from ..compat import pytorch
from ..compat.workers import shares_by_descriptor
from ..errors import CudaInWorkerError, UsageError, require_choice, type_name
from ..loader import Loader, key_of, phase_of
from .budget import Demand, fit, room_left
from .caching import report, settle, trim_caches
from .fork import (
    WORKING_CONFIG,
    WorkerInit,
    held_network,
    holds_no_state,
    is_in_config,
    worker_steps,
)
from .limits import Limits
from .probe import Measurement, measure_all
from .sizes import unserialised_bytes

_MANY_RECORD_BYTES = 32 << 20


class WorkerGuard:
    """Fits the dataloaders' workers to the machine before they start.

    Args:
        policy: When they do not fit: ``'clamp'`` them, only ``'warn'``, or raise an ``'error'``.
        num_workers: ``'auto'`` gives every loader as many as fit, whatever it asked for.
    """

    def __init__(self, policy: str = 'clamp', num_workers: str | None = None) -> None:
        require_choice('gpuaug.workers.policy', policy, ('clamp', 'warn', 'error'))
        require_choice('gpuaug.workers.num_workers', num_workers, (None, 'auto'))
        self.policy, self.auto = policy, num_workers == 'auto'

    def guard(
        self, loaders: Mapping[str, DataLoader], limits: Limits, by_iteration: bool = False
    ) -> tuple[list[Demand], list[Demand]]:
        """Check, measure and fit ``loaders``. Returns what each asked for, and what fits."""
        auto = {name: self.auto or hasattr(one, 'auto_workers') for name, one in loaders.items()}
        asked = [
            _demand(name, one, limits.cores if auto[name] else one.num_workers, by_iteration)
            for name, one in loaders.items()
        ]
        with_workers = [demand for demand in asked if demand.workers]
        for demand in with_workers:
            self._report_networks(demand.name, loaders[demand.name], demand.workers)
        measured = self._measure({demand.name: loaders[demand.name] for demand in with_workers})
        settled = settle(loaders, measured, limits)
        for demand in with_workers:
            vars(demand).update(measured[demand.name].costs(loaders[demand.name]))
            self._count_records(demand, loaders[demand.name])
        allowed = fit(asked, limits)
        running = []
        for before, after in zip(asked, allowed, strict=True):
            applies = self.policy == 'clamp' or auto[before.name]
            self._report(loaders[before.name], before, after, applies, auto[before.name])
            running.append(after if applies else replace(before, avoids_shm=after.avoids_shm))
            _report_shm(loaders[before.name], running[-1], limits)
            _configure(loaders[before.name], running[-1])
        trim_caches(settled, room_left(running, limits))
        report(settled)
        return asked, allowed

    def _measure(self, loaders: Mapping[str, DataLoader]) -> dict[str, Measurement]:
        """It raises only for CUDA in a forked worker, which no run with workers would survive."""
        measured = measure_all(loaders)
        for name, measurement in measured.items():
            if isinstance(measurement.error, CudaInWorkerError):
                raise measurement.error
            if measurement.error is not None:
                log.warn(
                    f'{_key(name, loaders[name])}: the worker guard could not measure a batch, so '
                    f'it counts only cores: {measurement.cause}'
                )
        return measured

    def _report(
        self, loader: DataLoader, before: Demand, after: Demand, applies: bool, auto: bool
    ) -> None:
        key = _key(before.name, loader)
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
            clamp = "gpuaug = dict(workers=dict(policy='clamp'))"
            other = clamp if is_in_config(loader) else "num_workers='auto'"
            message = f'{key} does not fit: {found}. Set {", ".join(changes)}, or {other}.'
            if self.policy == 'error':
                raise UsageError(message)
            log.warn(message)

    def _count_records(self, demand: Demand, loader: DataLoader) -> None:
        copied = unserialised_bytes(loader.dataset)
        demand.worker_bytes += copied
        if copied > _MANY_RECORD_BYTES:
            log.warn(
                f'{_key(demand.name, loader)}: each worker will grow by up to {log.amount(copied)},'
                " as it copies the dataset's records. With serialize_data=True they are shared."
            )

    def _report_networks(self, name: str, loader: DataLoader, workers: int) -> None:
        for step in worker_steps(loader):
            network = held_network(step)
            if network is not None:
                size = log.amount(sum(weight.nbytes for weight in network.parameters()))
                mend = (
                    f'This runs one copy, which may:\n{WORKING_CONFIG}'
                    if is_in_config(loader)
                    else 'mmgpuaug.CropBySeg runs one copy of a crop network, which may.'
                )
                message = (
                    f'{type_name(step)} in {_key(name, loader)} holds a network '
                    f'({type(network).__name__}, {size}). Each of {workers} worker(s) would run '
                    f'its own copy, and none can use CUDA. {mend}'
                )
                if self.policy == 'error':
                    raise UsageError(message)
                log.warn(message)


_OPTIONS = {
    'num_workers': 'workers',
    'prefetch_factor': 'prefetch',
    'persistent_workers': 'persistent',
}


def _demand(name: str, loader: DataLoader, workers: int, by_iteration: bool) -> Demand:
    return Demand(
        name,
        workers,
        loader.prefetch_factor or 2,
        loader.persistent_workers,
        stays=by_iteration and phase_of(name) == 'train',
        restartable=holds_no_state(loader.dataset),
        pinned=loader.pin_memory and torch.cuda.is_available(),
        by_name=not shares_by_descriptor(),
    )


def _key(name: str, loader: DataLoader) -> str:
    return key_of(name) if is_in_config(loader) else loader.options.key  # type: ignore[attr-defined]


def _report_shm(loader: DataLoader, demand: Demand, limits: Limits) -> None:
    if demand.avoids_shm and demand.workers:
        log.info(
            f'{_key(demand.name, loader)}: /dev/shm has only {log.amount(limits.shared_memory)} '
            f'free, so its batches ({log.amount(demand.shared_memory())} at a time) go through '
            'other shared memory. That costs no worker.'
        )


def settings_of(loader: DataLoader) -> tuple:
    """What running workers would have to be restarted for."""
    avoids_shm = getattr(loader.worker_init_fn, 'avoids_shm', False)
    return loader.num_workers, loader.prefetch_factor, loader.persistent_workers, avoids_shm


def _configure(loader: DataLoader, demand: Demand) -> None:
    before, running = settings_of(loader), pytorch.kept_workers(loader)
    reseed = loader.persistent_workers and not demand.persistent
    pytorch.reconfigure_loader(
        loader,
        num_workers=demand.workers,
        prefetch_factor=demand.prefetch if demand.workers else None,
        persistent_workers=demand.persistent,
        timeout=loader.timeout if demand.workers else 0,
        worker_init_fn=WorkerInit(
            loader.worker_init_fn, reseed, demand.avoids_shm, is_in_config(loader)
        ),
    )
    # A hook's pass may have started persistent workers, whose state later batches depend on. Ours
    # start again if they hold none, so that they get the image cache.
    if settings_of(loader) == before and not (isinstance(loader, Loader) and demand.restartable):
        pytorch.keep_workers(loader, running)
    if isinstance(loader, Loader):
        loader.ring.slot_bytes, loader.ring.lasting = demand.slot_bytes, demand.keeps_ring
