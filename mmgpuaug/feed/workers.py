"""The worker processes of one loader, run by a DataLoader of torch's."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
from torch.utils.data import DataLoader, IterableDataset

from .. import compat, log
from ..structures import Key
from .fetch import Fetcher, Ticket
from .ring import Ring

_SHARED_OPTIONS = (
    'num_workers', 'pin_memory', 'timeout', 'multiprocessing_context', 'generator', 'in_order',
    'prefetch_factor', 'persistent_workers',
)  # fmt: skip
SPARE_SLOTS = 2  # beside those in the queues: the batch that is being uploaded, and the one in use


def worker_options(loader: DataLoader) -> dict[str, Any]:
    """The arguments that say how ``loader`` runs its workers."""
    options = {name: getattr(loader, name) for name in _SHARED_OPTIONS}
    compat.drop_idle_worker_options(options)
    return options


def sampling_options(loader: DataLoader) -> dict[str, Any]:
    """The arguments that say which samples ``loader`` puts in a batch, and how."""
    options: dict[str, Any] = dict(dataset=loader.dataset, collate_fn=loader.collate_fn)
    if isinstance(loader.dataset, IterableDataset):
        return {**options, 'batch_size': loader.batch_size, 'drop_last': loader.drop_last}
    if loader.batch_sampler is None:
        return {**options, 'batch_size': None, 'sampler': loader.sampler}
    return {**options, 'batch_sampler': loader.batch_sampler}


class StockWorkers(compat.KeptWorkers):
    """Workers that make ``loader``'s batches just as stock's would.

    Attributes:
        busy: Whether a pass is reading from them.
        dismissed: Whether a hook has shut them down.
    """

    busy = dismissed = False
    _batches: Any = None

    def __init__(self, loader: DataLoader) -> None:
        options = {**sampling_options(loader), **worker_options(loader)}
        self._loader = DataLoader(**options, worker_init_fn=loader.worker_init_fn)

    def start(self, first: Key) -> Iterator:
        """The batches of a new pass, of which the first has this key."""
        self._batches = iter(self._loader)
        return self._batches

    def stop(self) -> bool:
        """End the processes. Returns whether all have gone."""
        return compat.stop_workers(self._batches)

    def dismiss(self) -> None:
        self.dismissed = True
        self.stop()


class FeedWorkers(StockWorkers):
    """Workers that plan the batches of a FeedLoader, and decode them into its ring.

    Args:
        keep: Whatever must live as long as their batches may arrive.
        before_fetch: If given, it is called before each batch is ordered.
    """

    def __init__(
        self, loader: Any, fetcher: Fetcher, keep: Any, before_fetch: Callable[[], Any] | None
    ) -> None:
        self._ring, self._obstacles, self._room = loader.ring, loader.obstacles, loader.cache
        self._keep, self._name = keep, fetcher.name
        self._tickets = _Tickets(loader.batch_sampler, loader.ring, before_fetch)
        self._loader = DataLoader(
            fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            worker_init_fn=_WorkerStart(loader.worker_init_fn, os.getpid()),
            **worker_options(loader),
        )
        if loader.num_workers:
            queued = self._loader.num_workers * (self._loader.prefetch_factor or 0)
            self._tickets.slots = queued + SPARE_SLOTS

    def start(self, first: Key) -> Iterator:
        self._tickets.first = first
        return map(self._open, super().start(first))

    def stop(self) -> bool:
        gone = super().stop()
        if gone:
            self._ring.reclaim(self._tickets)
        return gone

    def __del__(self) -> None:
        """A hook restarts persistent workers by dropping them."""
        if self._batches is not None:
            self.stop()

    def _open(self, message: Any) -> Any:
        parcel, rest = message
        batch = parcel.open(self._ring if self._tickets.slots else None, self._room)
        self._room.use.update(parcel.cache_use)
        for note in sorted(parcel.notes):
            log.warn_once(f'{self._name}_dataloader: {note}')
        if not parcel.obstacle:
            return {**batch, **rest}
        if _kind(parcel.obstacle) not in map(_kind, self._obstacles):
            log.warn(f'{self._name}_dataloader stays stock, and is slower: {parcel.obstacle}.')
            self._obstacles.add(parcel.obstacle)
        return rest


def _kind(obstacle: str) -> str:
    """A reason without its details, which may differ for every sample."""
    return re.split('[:(]', obstacle)[0]


class _Tickets:
    """Adds a key and a slot to each batch of indices. It is read in the training process."""

    def __init__(
        self, batches: Iterable, ring: Ring, before_fetch: Callable[[], Any] | None
    ) -> None:
        self.batches, self.ring, self.before_fetch = batches, ring, before_fetch
        self.first, self.slots = Key(), 0

    def __iter__(self) -> Iterator[Ticket]:
        # torch asks for a pass's first ticket only when the workers are done with the last pass.
        self.ring.reclaim(self)
        for number, indices in enumerate(self.batches, self.first.batch):
            if self.before_fetch is not None:
                self.before_fetch()
            place = self.ring.lend(self, self.slots) if self.slots else None
            yield Ticket(indices, self.first._replace(batch=number), place)


def _unchanged(value: Any) -> Any:
    return value


@dataclass
class _WorkerStart:
    """Runs in each new worker, before the loader's own ``worker_init_fn``."""

    original: Callable[[int], None] | None
    trainer: int

    def __call__(self, worker_id: int) -> None:
        compat.show_worker_its_dataset(lambda fetcher: fetcher.dataset)
        threading.Thread(target=_end_with, args=(self.trainer,), daemon=True).start()
        if self.original is not None:
            self.original(worker_id)


def _end_with(pid: int) -> None:
    """An orphaned worker of torch's can wait for ever to send a batch, and would hold the ring."""
    try:
        trainer = psutil.Process(pid)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    except psutil.NoSuchProcess:
        pass
    os._exit(1)
