"""Measures real samples, in a worker of their own."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from mmengine.structures import BaseDataElement
from mmpretrain.structures import DataSample
from torch.utils.data import DataLoader

from .. import compat
from ..feed import FeedLoader, PackedBatch
from ..feed.fetch import Fetcher
from ..feed.split import StaysStockError

SAMPLES = 8
_ENOUGH_BYTES = 32 << 20  # large images are slow to load, and a few of them tell as much
# Headers are quick to read, and a slot's size depends on how much the images vary.
_MOST_HEADERS, _HEADER_SECONDS = 256, 0.25
_DEVIATIONS = 3  # by which a slot exceeds the mean batch


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested containers and data samples."""
    if isinstance(value, PackedBatch):
        yield value.sources.data
    elif isinstance(value, Mapping | BaseDataElement | list | tuple):
        items = value if isinstance(value, list | tuple) else value.values()
        for item in items:
            yield from leaves(item)
    else:
        yield value


def size_of(value: Any) -> int:
    """Bytes in the tensors and arrays inside ``value``."""
    return sum(x.nbytes for x in leaves(value) if isinstance(x, torch.Tensor | np.ndarray))


def _descriptors(batch: Any) -> int:
    """Each tensor that leaves a worker is a file, but a DataSample sends its own as arrays."""
    if type(batch) is DataSample:
        return 0
    if isinstance(batch, Mapping | BaseDataElement | list | tuple):
        return sum(map(_descriptors, batch if isinstance(batch, list | tuple) else batch.values()))
    return isinstance(batch, torch.Tensor | PackedBatch)


@dataclass(frozen=True)
class Measurement:
    """The cost of one batch of a dataloader, and the private memory of a worker.

    Attributes:
        slot_bytes: If the batches go through a ring, the room that nearly all of them fit in.
    """

    batch_bytes: int = 0
    batch_descriptors: int = 1
    worker_bytes: int = 0
    slot_bytes: int = 0


@dataclass
class _Probe(torch.utils.data.Dataset):
    dataset: Any
    collate: Callable
    batch_size: int
    fetcher: Fetcher | None

    def __getitem__(self, _: int) -> Measurement:
        length = len(self.dataset)
        indices = np.random.default_rng(0).choice(length, min(_MOST_HEADERS, length), replace=False)
        if self.fetcher is not None:
            try:
                return self._in_ring(self.fetcher, indices.tolist())
            except StaysStockError as reason:
                self.fetcher.obstacle = str(reason)
        return self._collated(indices[:SAMPLES].tolist())

    def _in_ring(self, fetcher: Fetcher, indices: list[int]) -> Measurement:
        sizes, deadline = [], time.monotonic() + _HEADER_SECONDS
        for index in indices:
            inputs = fetcher.deferred([index])[0]['inputs']
            sizes.append((inputs[0] if isinstance(inputs, list) else inputs).loaded.nbytes)
            if _is_enough(sizes) and time.monotonic() > deadline:
                break
        n, mean = self.batch_size, float(np.mean(sizes))
        # A batch's sum varies, and so does the estimate of its mean unless every sample was seen.
        unseen = 1 - len(sizes) / len(self.dataset)
        spread = float(np.std(sizes)) * (n + unseen * n * n / len(sizes)) ** 0.5
        return Measurement(int(mean * n), 1, _private(), int(mean * n + _DEVIATIONS * spread))

    def _collated(self, indices: list[int]) -> Measurement:
        sizes = []
        for index in indices:
            sample = self.fetcher.whole([index])[0] if self.fetcher else self.dataset[index]
            one = self._collate([sample])
            sizes.append(size_of(one))
            if _is_enough(sizes):
                break
        each = _descriptors(self._collate([sample, sample])) - _descriptors(one)
        descriptors = _descriptors(one) + each * (self.batch_size - 1)
        del one, sample
        return Measurement(int(np.mean(sizes) * self.batch_size), descriptors, _private())

    def _collate(self, samples: list) -> Any:
        """It takes no shared memory, which may be just what is lacking."""
        with compat.as_outside_a_worker():
            return self.collate(samples)


def _is_enough(sizes: list[int]) -> bool:
    return len(sizes) >= SAMPLES or (len(sizes) > 1 and sum(sizes) > _ENOUGH_BYTES)


def _private() -> int:
    return psutil.Process().memory_full_info().uss


def _start(worker_init: Callable[[int], None], worker_id: int) -> None:
    compat.show_worker_its_dataset(lambda probe: probe.dataset)
    worker_init(worker_id)


def _same(value: Any) -> Any:
    return value


def batch_size_of(loader: DataLoader) -> int:
    return int(getattr(loader.batch_sampler, 'batch_size', None) or loader.batch_size or 1)


def measure(loader: DataLoader, worker_init: Callable[[int], None]) -> Measurement:
    """Load a few samples as the loader's workers will.

    It happens in a child process, so a transform's lazily opened files, random state and CUDA
    context never reach this one, and a fault that only workers meet shows before training.
    """
    if isinstance(loader.dataset, torch.utils.data.IterableDataset) or not len(loader.dataset):  # type: ignore[arg-type]
        return Measurement()
    fetcher = loader.fetcher() if isinstance(loader, FeedLoader) else None
    probe = DataLoader(
        _Probe(loader.dataset, loader.collate_fn, batch_size_of(loader), fetcher),
        batch_size=None,
        sampler=[0],
        num_workers=1,
        collate_fn=_same,
        worker_init_fn=partial(_start, worker_init),
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # leaves the global one alone
    )
    return list(probe)[0]  # noqa: RUF015 (running to the end stops the worker)
