"""Finds out which files a batch's samples will load, so that distant ones can be read together.

That is known only where nothing but the libraries' code comes between an index and its load step.
A user's code might choose another file, or write this one, and must not run twice.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ..compat import pytorch
from ..files.backends import Address
from ..files.reader import Reader
from ..lazy import Adapter, Run, adapter_for, steps_in
from .datasets import is_trusted, leaf_datasets
from .parcel import Ticket


class LoadsFiles(Adapter):
    """For the adapter of a step that reads files through :meth:`Run.reader`."""

    def files_of(self, info: dict) -> list[Address]:
        """Those that it will read for the sample of which the dataset has this record."""
        raise NotImplementedError


class ReadAhead:
    """Reads ahead for one dataset."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @contextlib.contextmanager
    def batch(self, ticket: Ticket, run: Run) -> Iterator[None]:
        """Give the run a reader that holds the files of the ticket's samples, for the block."""
        # However small the set is, the first batches of each pass read some known file again.
        check = dict(check_within=len(ticket.indices)) if ticket.recorded else {}
        run.files = Reader(run.read.cache, run.read.use, run.load.reads_in_flight, **check)
        with contextlib.closing(run.files):
            self.read(ticket.indices, run)
            yield

    def read(self, indices: Sequence[Any], run: Run) -> None:
        """Add the files of these samples to those that the run's reader holds."""
        if run.files and run.lazy and run.load.reads_in_flight > 1 and self._is_worthwhile:
            run.files.read_ahead(self._files_of(indices))

    @cached_property
    def _leaves(self) -> list[Any]:
        return [one for one in leaf_datasets(self._dataset) if not pytorch.wrapped_datasets(one)]

    @cached_property
    def _is_worthwhile(self) -> bool:
        """Whether the files can be known, and the first sample of some dataset has distant ones."""
        if not is_trusted(self._dataset):
            return False
        firsts = (_by_pipeline(leaf, 0, [_load_steps(leaf)])[0] for leaf in self._leaves)
        return any(address.is_distant for first in firsts for address in first)

    def _files_of(self, indices: Sequence[Any]) -> Iterator[Address]:
        """A wrapper does not say which dataset has an index, so all their steps must agree."""
        pipelines = list(map(_load_steps, self._leaves))
        for index in indices:
            first, *others = _by_pipeline(self._dataset, index, pipelines)
            yield from (one for one in first if all(one in other for other in others))


def _load_steps(leaf: Any) -> list[LoadsFiles]:
    """Those that come before any step that we do not know."""
    steps = steps_in(getattr(leaf.pipeline, 'transforms', ()))
    known = itertools.takewhile(lambda adapter: adapter is not None, map(adapter_for, steps))
    return [adapter for adapter in known if isinstance(adapter, LoadsFiles)]


def _by_pipeline(
    dataset: Any, index: Any, pipelines: list[list[LoadsFiles]]
) -> list[list[Address]]:
    """The files that each list of steps would read for one sample."""
    try:
        info = dataset.get_data_info(index)
        return [[one for step in steps for one in step.files_of(info)] for steps in pipelines]
    except Exception:  # if the sample meets it too, that is the place to raise it
        return [[]]
