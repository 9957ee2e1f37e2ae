"""Uploads, and decodes, batch n + 1 while batch n trains."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from mmengine.hooks import Hook
from torch.utils.data import DataLoader

from .. import log
from ..kernels.memory import is_out_of_memory
from ..loading import stage
from ..structures import PackedBatch


class SideStream:
    """Every use of CUDA's streams and events, so that a test can record them."""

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


def _map_inputs(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The batch with ``change`` applied to its packed inputs, or to each test-time view of them."""
    if not isinstance(batch, Mapping):
        return batch
    inputs = batch.get('inputs')
    if isinstance(inputs, PackedBatch):
        return {**batch, 'inputs': change(inputs)}
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], PackedBatch):
        return {**batch, 'inputs': [change(view) for view in inputs]}
    return batch


def _packed(batch: Any) -> list[PackedBatch]:
    found: list[PackedBatch] = []
    _map_inputs(batch, found.append)
    return found


class PrefetchLoader(DataLoader):
    """A DataLoader that stays one batch ahead on the device. It draws no random number.

    Attributes:
        skip: How many batches the consumer is about to throw away; they are not staged.
        ahead: If False, nothing is staged, and all that is left is the late start of the workers.
    """

    device: torch.device
    skip: int
    ahead: bool

    @classmethod
    def of(cls, loader: DataLoader, device: torch.device, ahead: bool = True) -> PrefetchLoader:
        """Take ``loader`` over. Hooks that reach into a DataLoader still find one."""
        self = cls.__new__(cls)
        vars(self).update(vars(loader), device=device, skip=0, ahead=ahead)
        return self

    def __iter__(self) -> Iterator:  # type: ignore[override]
        # A generator, so no worker starts before the first batch is wanted. By then the guards
        # have set the workers, and a resume has set the sampler's seed.
        source = super().__iter__()
        try:
            for batch in source:
                if self.skip:
                    self.skip -= 1
                elif self.ahead and self._gains(batch):
                    pending = [batch]
                    del batch
                    yield from self._ahead(pending, source)
                    return
                yield batch
        finally:
            if not self.persistent_workers and hasattr(source, '_shutdown_workers'):
                source._shutdown_workers()

    def _gains(self, batch: Any) -> bool:
        if side_stream(self.device) is None:
            return any(any(packed.jpegs) for packed in _packed(batch))
        if _packed(batch) and not self.pin_memory:
            log.warn_once(
                "a dataloader's memory is not pinned, so its uploads cannot overlap the training. "
                'Set pin_memory=True on it.'
            )
        return bool(_packed(batch))

    def _ahead(self, first: list, source: Iterator) -> Iterator:
        """The loader is read on this thread. Another stages, since decoding blocks its caller."""
        with ThreadPoolExecutor(1, thread_name_prefix='mmgpuaug-prefetch') as thread:
            queue: list[Future] = [thread.submit(self._stage, first.pop())]
            failure = None
            while queue:
                try:
                    queue.append(thread.submit(self._stage, next(source)))
                except StopIteration:
                    pass
                except Exception as error:  # it belongs after the batch that is already here
                    failure = error
                yield self._collect(queue.pop(0))
            if failure is not None:
                raise failure

    def _stage(self, batch: Any) -> tuple[Any, Any]:
        def work() -> Any:
            return _map_inputs(batch, lambda packed: stage(packed, self.device))

        stream = side_stream(self.device)
        try:
            return (work(), None) if stream is None else stream.run(work)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        log.warn_once(
            'there was no memory to prepare a batch ahead, so it waits for its own step, which is '
            'slower. Lower batch_size or, if memory is reserved, raise gpuaug.reserve.headroom.'
        )
        return batch, None  # the preprocessor stages it later, in parts if it must

    def _collect(self, future: Future) -> Any:
        batch, event = future.result()
        stream = side_stream(self.device)
        if stream is not None and event is not None:
            stream.hand_over(event, [packed.data for packed in _packed(batch)])
        return batch


class EndOfSkipHook(Hook):
    """Ends a loader's ``skip`` once training runs: some loops skip in the sampler instead."""

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        runner.train_dataloader.skip = 0
