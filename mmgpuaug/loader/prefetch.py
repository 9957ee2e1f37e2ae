"""Uploads, and decodes, batch n + 1 while batch n trains."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from .. import log
from ..files import BadFileError
from ..kernels.memory import is_out_of_memory
from ..plan import Sources
from . import upload
from .batch import Batch, PackedBatch

_MOST_ON_DEVICE = 4  # of the batches that were handed on, and that somebody still holds


class SideStream:
    """The stream that uploads run on."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def run(self, work: Callable[[], Any]) -> tuple[Any, Any]:
        """Queue ``work`` on the side stream. Returns its result, and an event that follows it."""
        torch.cuda.set_device(self.device)  # for good: going back would open a context on GPU 0
        with torch.cuda.stream(self.stream):
            return work(), self.stream.record_event()

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        """Make the current stream wait for ``event``; the host does not.

        The tensors belong to the side stream's pool. Recording their use keeps a later upload from
        being given their memory while the current stream still reads it.
        """
        current = torch.cuda.current_stream(self.device)
        current.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(current)


@functools.cache
def side_stream(device: torch.device) -> SideStream | None:
    """One for the whole run: every stream has a memory pool of its own."""
    return SideStream(device) if device.type == 'cuda' else None


def _packed(batch: Any) -> list[PackedBatch]:
    """A batch's inputs that go to the device: none, one, or one for each test-time view."""
    return batch.to_upload() if isinstance(batch, Batch) else []


class Prefetcher:
    """Stages the batches of any iterator. It draws no random number.

    The iterator is read on the caller's thread. Another stages, since decoding blocks its caller.

    Attributes:
        ahead: Whether to take the next batch before handing one on.
    """

    def __init__(self, source: Iterator, device: torch.device, pinned: bool = True) -> None:
        self.ahead = True
        self._source, self._device, self._pinned = source, device, pinned
        self._queue: collections.deque[Future] = collections.deque()
        # By a batch's id, its views and their sources on the host, until its step has run.
        self._on_host: dict[int, list[tuple[weakref.ref[PackedBatch], Sources]]] = {}
        self._handed = 0
        self._on_device: collections.deque[list[weakref.ref[PackedBatch]]] = collections.deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix='mmgpuaug-prefetch')

    def next(self, stage: bool = True) -> Any:
        """The next batch. An error of the iterator comes in its turn."""
        self._on_host.pop(self._handed, None)
        self._handed = 0  # a later batch may get its id
        if not self._queue:
            batch = next(self._source)
            if not (stage and self._gains(batch)):
                return batch
            self._queue.append(self._thread.submit(self._stage, batch))
            del batch
        if stage and self.ahead and not (self._queue[0].done() and self._queue[0].exception()):
            self._take_ahead()
        batch, event = self._queue.popleft().result()
        if isinstance(event, BadFileError):  # on this thread, since a dataset draws
            return batch.fetch_again()
        self._handed, stream = id(batch), side_stream(self._device)
        if stream is not None and event is not None:
            stream.hand_over(event, [packed.sources.data for packed in _packed(batch)])
            self._bound_device_memory(batch)
        return batch

    def unstage(self) -> None:
        """Give the last batch, and the one that waits, their sources on the host back."""
        for position, waiting in enumerate(list(self._queue)):
            if not (waiting.exception() or isinstance(waiting.result()[1], BadFileError)):
                self._queue[position] = Future()
                self._queue[position].set_result((waiting.result()[0], None))
        while self._on_host:
            for reference, sources in self._on_host.popitem()[1]:
                if (view := reference()) is not None:
                    view.sources = sources

    def close(self) -> None:
        self._thread.shutdown()
        self._queue.clear()
        self._on_host.clear()
        self._source = iter(())

    def _bound_device_memory(self, handed: Any) -> None:
        """``list(loader)`` and ``itertools.cycle`` keep every batch, in stock on the host."""
        self._on_device.append(list(map(weakref.ref, _packed(handed))))
        if len(self._on_device) <= _MOST_ON_DEVICE:
            return
        for reference in self._on_device.popleft():
            if (view := reference()) is not None and view.sources.staged:
                view.sources = view.sources.with_data(view.sources.data.cpu())

    def _take_ahead(self) -> None:
        try:
            self._queue.append(self._thread.submit(self._stage, next(self._source)))
        except StopIteration:
            pass
        except Exception as error:
            self._queue.append(Future())
            self._queue[-1].set_exception(error)

    def _gains(self, batch: Any) -> bool:
        views = _packed(batch)
        if side_stream(self._device) is None:
            return self.ahead and any(any(packed.sources.jpegs) for packed in views)
        if views and not self._pinned:
            log.warn_once(
                "a dataloader's memory is not pinned, so its uploads cannot overlap the training. "
                'Set pin_memory=True on it.'
            )
        return bool(views)

    def _stage(self, batch: Any) -> tuple[Any, Any]:
        views = _packed(batch)
        distinct = {id(view.sources): view.sources for view in views}  # views share their sources

        def work() -> dict:
            return {key: upload.stage(sources, self._device) for key, sources in distinct.items()}

        stream = side_stream(self._device)
        try:
            staged, event = (work(), None) if stream is None else stream.run(work)
        except Exception as error:
            if isinstance(error, BadFileError) and batch.fetch_again is not None:
                return batch, error
            if not is_out_of_memory(error):
                raise
            log.warn_once(
                'there was no memory to prepare a batch ahead, so it waits for its own step, which '
                'is slower. Lower batch_size or, if memory is reserved, raise '
                'gpuaug.reserve.headroom.'
            )
            return batch, None  # the preprocessor stages it later, in parts if it must
        self._on_host[id(batch)] = [(weakref.ref(view), view.sources) for view in views]
        for view in views:
            view.sources = staged[id(view.sources)]
        return batch, event
