"""Measures real samples of each loader, in a child process."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..lazy.run import NeedsTrainingProcess
from ..loader import Loader, LoaderOptions, PackedBatch
from ..loader.child import Child
from ..loader.fetch import Fetcher
from .fork import WorkerInit, is_in_config
from .sizes import some_indices
from .survey import SAMPLES, Survey, each_that_loads, is_enough, take_survey, trial_sample

_CHILDREN_AT_ONCE = 4
# A library's classes of data sample: those that hold tensors as a dict does, and those of them that
# send theirs as arrays.
SAMPLE_CLASSES: list[type] = []
SENT_AS_ARRAYS: list[type] = []


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested containers and data samples."""
    if isinstance(value, PackedBatch):
        yield value.sources.data
    elif (items := _items(value)) is not None:
        for item in items:
            yield from leaves(item)
    else:
        yield value


def _items(value: Any) -> Iterable[Any] | None:
    """None for what is no container."""
    if issubclass(type(value), (Mapping, *SAMPLE_CLASSES)):
        return value.values()
    return value if isinstance(value, list | tuple) else None


def size_of(value: Any) -> int:
    """Bytes in the tensors and arrays inside ``value``."""
    return sum(x.nbytes for x in leaves(value) if isinstance(x, torch.Tensor | np.ndarray))


def _descriptors(batch: Any) -> int:
    """Each tensor that leaves a worker is a file."""
    if type(batch) in SENT_AS_ARRAYS:
        return 0
    if (items := _items(batch)) is not None:
        return sum(map(_descriptors, items))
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
        """The error in one line."""
        return str(self.error).partition('\n')[0]

    def costs(self, loader: Any) -> dict[str, int]:
        """The attributes of a Demand, for the loader as it is set now."""
        costs = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        if self.survey is not None and self.survey.in_batch:
            costs.update(self.survey.batch_costs(loader, batch_size_of(loader)))
        return costs


@dataclass
class _Probe:
    """It is called in the child, which it first sets up as the loader would a worker."""

    dataset: Any
    collate: Callable
    batch_size: int
    fetcher: Fetcher | None
    worker_init: WorkerInit
    cache_asked_for: bool = False

    def __call__(self) -> Measurement:
        if self.fetcher is not None:
            self.fetcher.start_worker()
        self.worker_init(0)
        try:
            fetcher = self.fetcher
            survey = None if fetcher is None else take_survey(fetcher, self.cache_asked_for)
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
        with fetched as sample:
            one, two = self.collate([sample]), self.collate([sample, sample])
            each = _descriptors(two) - _descriptors(one)
            return size_of(one), _descriptors(one) + each * (self.batch_size - 1)


def _private() -> int:
    return psutil.Process().memory_full_info().uss


def batch_size_of(loader: DataLoader) -> int:
    """The largest, if the batch sampler has one for each dataset, as one of mmdet's does."""
    return int(np.max(getattr(loader.batch_sampler, 'batch_size', None) or loader.batch_size or 1))


def asks_for_cache(options: LoaderOptions) -> bool:
    """Whether the user has given the image cache a size or a folder."""
    return options.cache != 'auto' or options.cache_dir is not None


def measure_all(loaders: Mapping[str, DataLoader]) -> dict[str, Measurement]:
    """Load a few samples of each loader as its workers will. It raises nothing.

    Each has a child process of its own, so a step's lazily opened files, caches, random state and
    CUDA context never reach this one. The children run side by side.
    """
    found, waiting = dict.fromkeys(loaders, Measurement()), iter(loaders)
    while names := list(itertools.islice(waiting, _CHILDREN_AT_ONCE)):
        with contextlib.ExitStack() as stack:
            children = {}
            for name in names:
                with _noting_failure(found, name):
                    if _has_samples_by_index(loaders[name].dataset):
                        children[name] = stack.enter_context(_start_probe(loaders[name]))
            for name, child in children.items():
                with _noting_failure(found, name):
                    found[name] = child.result()
    return found


@contextlib.contextmanager
def _noting_failure(found: dict[str, Measurement], name: str) -> Iterator[None]:
    """The sampler may never draw these samples, or a hook may yet mend what is wrong."""
    try:
        yield
    except Exception as error:
        # Tracebacks would make a cycle with ``found``, which would keep all our callers' locals.
        error.__context__ = None
        found[name] = Measurement(error=error.with_traceback(None))


def _has_samples_by_index(dataset: Any) -> bool:
    has_length = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return has_length and len(dataset) > 0


def _start_probe(loader: DataLoader) -> Child[Measurement]:
    # Room in /dev/shm may be what is lacking.
    init = WorkerInit(loader.worker_init_fn, avoids_shm=True, in_config=is_in_config(loader))
    probe = _Probe(loader.dataset, loader.collate_fn, batch_size_of(loader), None, init)
    if isinstance(loader, Loader):
        loader.prepare()
        probe.fetcher, probe.cache_asked_for = loader.fetcher(), asks_for_cache(loader.options)
    return Child(probe, loader.dataset, loader.multiprocessing_context or torch.multiprocessing)
