"""Measures real samples, in a worker of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from mmengine.structures import BaseDataElement
from mmpretrain.structures import DataSample
from torch.utils.data import DataLoader, IterableDataset

from ..compat import pytorch
from ..lazy.run import NeedsTrainingProcess
from ..loader import Loader, PackedBatch
from ..loader.fetch import Fetcher
from .fork import WorkerInit
from .survey import (
    SAMPLES,
    Survey,
    each_that_loads,
    is_enough,
    some_indices,
    take_survey,
    trial_sample,
)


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
        survey: For a loader of ours. Where pixels wait, the cost depends on how they are read.
        error: If nothing could be measured, why.
    """

    batch_bytes: int = 0
    batch_descriptors: int = 1
    worker_bytes: int = 0
    survey: Survey | None = None
    error: Exception | None = None

    @property
    def cause(self) -> str:
        """The last line of the error, which torch has given its worker's traceback."""
        return str(self.error).replace('\\n', '\n').strip('\'"\n ').rpartition('\n')[2]

    def costs(self, loader: Any) -> dict[str, int]:
        """The attributes of a Demand, for the loader as it is set now."""
        costs = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        if self.survey is not None and self.survey.in_batch:
            costs.update(self.survey.batch_costs(loader, batch_size_of(loader)))
        return costs


@dataclass
class _Probe(torch.utils.data.Dataset):
    dataset: Any
    collate: Callable
    batch_size: int
    fetcher: Fetcher | None

    def __getitem__(self, _: int) -> Measurement:
        try:
            survey = None if self.fetcher is None else take_survey(self.fetcher)
            if survey is not None and survey.in_batch:
                return Measurement(worker_bytes=_private(), survey=survey)
            return replace(self._collated(), survey=survey)
        except NeedsTrainingProcess:  # the workers will hand their batches back
            return Measurement(worker_bytes=_private())

    def _collated(self) -> Measurement:
        sizes, descriptors = list[int](), 0
        for size, own in each_that_loads(self._batch_like, some_indices(self.dataset, SAMPLES)):
            sizes, descriptors = [*sizes, size], max(descriptors, own)
            if is_enough(sizes):
                break
        return Measurement(int(np.mean(sizes) * self.batch_size), descriptors, _private())

    def _batch_like(self, index: int) -> tuple[int, int]:
        """The bytes of a collated sample, and the file descriptors of a batch of such."""
        if self.fetcher is None:
            fetched: Any = contextlib.nullcontext(self.dataset[index])
        else:
            fetched = trial_sample(self.fetcher, index)
        # Collating then takes no shared memory, which may be just what is lacking.
        with fetched as sample, pytorch.as_outside_a_worker():
            one, two = self.collate([sample]), self.collate([sample, sample])
            each = _descriptors(two) - _descriptors(one)
            return size_of(one), _descriptors(one) + each * (self.batch_size - 1)


def _private() -> int:
    return psutil.Process().memory_full_info().uss


def _start(worker_init: Callable[[int], None], worker_id: int) -> None:
    pytorch.show_worker_its_dataset(_started)
    worker_init(worker_id)


def _started(probe: _Probe) -> Any:
    if probe.fetcher is not None:
        probe.fetcher.start_worker()
    return probe.dataset


def _same(value: Any) -> Any:
    return value


def batch_size_of(loader: DataLoader) -> int:
    return int(getattr(loader.batch_sampler, 'batch_size', None) or loader.batch_size or 1)


def measure(loader: DataLoader) -> Measurement:
    """Load a few samples as the loader's workers will. It raises nothing.

    It happens in a child process, so a transform's lazily opened files, random state and CUDA
    context never reach this one.
    """
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and len(dataset)):
        return Measurement()
    try:
        return _measured(loader)
    except Exception as error:
        # The sampler may never draw these samples, or a hook may yet mend what is wrong.
        return Measurement(error=error)


def _measured(loader: DataLoader) -> Measurement:
    if isinstance(loader, Loader):
        loader.prepare()
    fetcher = loader.fetcher() if isinstance(loader, Loader) else None
    probe = _Probe(loader.dataset, loader.collate_fn, batch_size_of(loader), fetcher)
    once = DataLoader(
        probe,
        batch_size=None,
        sampler=[0],
        num_workers=1,
        collate_fn=_same,
        worker_init_fn=partial(_start, WorkerInit(loader.worker_init_fn)),
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # leaves the global one alone
    )
    child = iter(once)
    try:
        return next(child)
    finally:
        pytorch.stop_workers(child)
