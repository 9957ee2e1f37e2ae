"""The worker processes of one loader, run by a DataLoader of torch's."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..compat import pytorch
from ..plan import Key
from .fetch import Fetcher
from .parcel import RECORDED_BATCHES, Ticket
from .receiving import Receiver
from .ring import Ring
from .routing import Routing

_SHARED_OPTIONS = (
    'num_workers', 'pin_memory', 'timeout', 'multiprocessing_context', 'generator', 'in_order',
    'prefetch_factor', 'persistent_workers',
)  # fmt: skip
SPARE_SLOTS = 2  # beside those in the queues: the batch that is being uploaded, and the one in use


def worker_options(loader: DataLoader) -> dict[str, Any]:
    """The arguments that say how ``loader`` runs its workers."""
    options = {name: getattr(loader, name) for name in _SHARED_OPTIONS}
    pytorch.drop_idle_worker_options(options)
    return options


def sampling_options(loader: DataLoader) -> dict[str, Any]:
    """The arguments that say which samples ``loader`` puts in a batch, and how."""
    options: dict[str, Any] = dict(dataset=loader.dataset, collate_fn=loader.collate_fn)
    if isinstance(loader.dataset, IterableDataset):
        return {**options, 'batch_size': loader.batch_size, 'drop_last': loader.drop_last}
    if loader.batch_sampler is None:
        return {**options, 'batch_size': None, 'sampler': loader.sampler}
    return {**options, 'batch_sampler': loader.batch_sampler}


class StockWorkers(pytorch.KeptWorkers):
    """Workers that make ``loader``'s batches just as stock's would, where it has no batch size.

    Attributes:
        busy: Whether a pass is reading from them.
        dismissed: Whether a hook has shut them down.
    """

    busy = dismissed = False
    _batches: Any = None

    def __init__(self, loader: DataLoader) -> None:
        options = {**sampling_options(loader), **worker_options(loader)}
        self._loader = DataLoader(**options, worker_init_fn=loader.worker_init_fn)

    def start(self, first: Key, begun: Iterator | None = None) -> Iterator:
        """The batches of a new pass, of which the first has this key. See ``Loader.begun``."""
        self._batches = iter(self._loader)
        return self._batches

    def stop(self) -> bool:
        """End the processes. Returns whether all have gone."""
        return pytorch.stop_workers(self._batches)

    def dismiss(self) -> None:
        self.dismissed = True
        self.stop()


class LazyWorkers(StockWorkers):
    """Workers whose pixels wait. They decode into the loader's ring.

    Args:
        fetcher: That of the workers. ``receiver`` has the training process's own.
        before_fetch: If given, it is called before each batch is ordered.
    """

    def __init__(
        self, loader: Any, fetcher: Fetcher, receiver: Receiver, before_fetch: Callable | None
    ) -> None:
        self._ring, self._receiver = loader.ring, receiver
        self._tickets = _Tickets(loader.batch_sampler, loader.ring, loader.routing, before_fetch)
        source: dict[str, Any] = dict(dataset=fetcher, sampler=self._tickets)
        if isinstance(loader.dataset, IterableDataset):
            source = dict(dataset=_Stream(fetcher, loader.batch_size, loader.drop_last))
        elif loader.num_workers:
            queued = loader.num_workers * (loader.prefetch_factor or 2)
            self._tickets.slots, receiver.ring = queued + SPARE_SLOTS, loader.ring
        self._loader = DataLoader(
            **source,
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=WorkerStart(loader.worker_init_fn, os.getpid()),
            **worker_options(loader),
        )

    def start(self, first: Key, begun: Iterator | None = None) -> Iterator:
        self._tickets.first, self._tickets.begun = first, begun
        return map(self._receiver, _noting_waits(super().start(first), self._tickets.routing))

    def stop(self) -> bool:
        gone = super().stop()
        if gone:
            self._ring.reclaim(self._tickets)
        return gone

    def __del__(self) -> None:
        """A hook restarts persistent workers by dropping them."""
        if self._batches is not None:
            self.stop()


def _noting_waits(messages: Iterator, routing: Routing) -> Iterator:
    """It is no generator, since a pass may go on after an error."""

    def receive() -> Any:
        wanted_at, message = time.monotonic(), next(messages)
        routing.workers_are_ahead = message[0].made_at <= wanted_at
        return message

    return iter(receive, None)


@dataclass
class _Tickets:
    """Adds a key and a slot to each batch of indices. It is read in the training process."""

    batches: Iterable
    ring: Ring
    routing: Routing
    before_fetch: Callable | None
    first: Key = field(default_factory=Key)
    begun: Iterator | None = None
    slots: int = 0

    def __iter__(self) -> Iterator[Ticket]:
        # torch asks for a pass's first ticket only when the workers are done with the last pass.
        self.ring.reclaim(self)
        for number, indices in enumerate(self.begun or self.batches):
            if self.before_fetch is not None:
                self.before_fetch()
            place = self.ring.lend(self, self.slots) if self.slots else None
            key = self.first._replace(batch=self.first.batch + number)
            # A dataset may index with an array, and a list of tensors would travel as a file each.
            order = indices if isinstance(indices, torch.Tensor | np.ndarray) else list(indices)
            yield self.routing.on(Ticket(order, key, place, number < RECORDED_BATCHES))


@dataclass
class _Stream(IterableDataset):
    fetcher: Fetcher
    size: int
    drop_last: bool

    def __iter__(self) -> Iterator:
        return self.fetcher.stream(self.size, self.drop_last)


def _unchanged(value: Any) -> Any:
    return value


@dataclass
class WorkerStart:
    """Runs in each new worker, before the loader's own ``worker_init_fn``."""

    original: Callable[[int], None] | None
    trainer: int

    def __call__(self, worker_id: int) -> None:
        pytorch.show_worker_its_dataset(_started)
        threading.Thread(target=_end_with, args=(self.trainer,), daemon=True).start()
        if self.original is not None:
            self.original(worker_id)


def _started(source: Any) -> Any:
    """Start the worker's fetcher, which is ``source`` or in it, and return the user's dataset."""
    fetcher = getattr(source, 'fetcher', source)
    fetcher.start_worker()
    return fetcher.dataset


def _end_with(pid: int) -> None:
    """An orphaned worker of torch's can wait for ever to send a batch, and would hold the ring."""
    try:
        trainer = psutil.Process(pid)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    except psutil.NoSuchProcess:
        pass
    os._exit(1)
