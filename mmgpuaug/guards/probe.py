"""Measures real samples, in a worker of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from mmengine.structures import BaseDataElement
from mmpretrain.structures import DataSample
from torch.utils.data import DataLoader

from ..structures import PackedBatch

SAMPLES = 8
_ENOUGH_BYTES = 32 << 20  # large images are slow to load, and a few of them tell as much


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested containers and data samples."""
    if isinstance(value, PackedBatch):
        yield value.data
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
    """The cost of one batch of a dataloader, and the private memory of a worker."""

    batch_bytes: int = 0
    batch_descriptors: int = 1
    worker_bytes: int = 0


@dataclass
class _Probe(torch.utils.data.Dataset):
    dataset: Any
    collate: Callable
    batch_size: int

    def __getitem__(self, _: int) -> Measurement:
        sizes, length = [], len(self.dataset)
        for index in np.random.default_rng(0).choice(length, min(SAMPLES, length), replace=False):
            sample = self.dataset[int(index)]
            one = self._collate([sample])
            sizes.append(size_of(one))
            if sum(sizes) > _ENOUGH_BYTES and len(sizes) > 1:
                break
        each = _descriptors(self._collate([sample, sample])) - _descriptors(one)
        descriptors = _descriptors(one) + each * (self.batch_size - 1)
        del one, sample
        private = psutil.Process().memory_full_info().uss
        return Measurement(int(np.mean(sizes) * self.batch_size), descriptors, private)

    def _collate(self, samples: list) -> Any:
        """As outside a worker, so it takes no shared memory, which may be just what is lacking."""
        with mock.patch.object(torch.utils.data, 'get_worker_info', return_value=None):
            return self.collate(samples)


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
    probe = DataLoader(
        _Probe(loader.dataset, loader.collate_fn, batch_size_of(loader)),
        batch_size=None,
        sampler=[0],
        num_workers=1,
        collate_fn=_same,
        worker_init_fn=worker_init,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # leaves the global one alone
    )
    return list(probe)[0]  # noqa: RUF015 (running to the end stops the worker)
