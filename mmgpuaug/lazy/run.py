"""What the steps of one batch share while they run."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch

from ..files import BadFileError, LoadOptions
from ..files.reader import Reader
from ..kernels import Kernels, select_kernels
from ..plan import Key
from .reading import ReadOptions
from .record import Line, Outcome, Record

# Gives a kernel set for one batch. It is told whether the Plan is deep.
NewKernels = Callable[[bool], Kernels]
host_kernels: NewKernels = partial(select_kernels, 'cpu', torch.device('cpu'))


class DecodeFailed(BaseException):
    """A file whose decoding was put off is bad, so its sample must be fetched again.

    It is no Exception, which the step or dataset that happened to read the pixels might catch.
    """

    def __init__(self, source: Any, error: BadFileError) -> None:
        self.source, self.error = source, error


class NeedsTrainingProcess(BaseException):
    """A worker has met a step that it cannot run, where the sample cannot pause. See above.

    The run remembers it, since a bare ``except`` of a user's would catch even this.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        current_run().needs.append(reason)


@dataclass
class Run:
    """The settings and findings of one batch.

    Attributes:
        seed: That of the sample that is being fetched, if a loader of ours has seeded it.
        row: The place in its batch of the sample whose steps are running.
        lazy: Whether stock's steps run through their adapters.
        defers: Whether a load step puts its decoding off. Whoever sets it catches DecodeFailed.
        hands_back: Whether somebody catches NeedsTrainingProcess.
        resumed: Whether the samples have paused, and go on in the training process.
        hashes: Whether a PackRawInputs may hash its images, which only a box cache needs.
        files: Holds the files that were read ahead for the batch, if a loader has set it.
        new_kernels, training: For the steps that run on the model's device.
        ignore: The value of a segmentation map where there is no image.
        unfollowed: The pipelines whose targets are treated as in stock, since a step of the user's
            moves them. Whoever sets it fetches a sample again if that has added to it.
        run_pipeline: If it is set, the pipelines that a loader has adopted call it.
        watch: If it is set, it is called with each step, the results after it and its place in
            the recipe. A pipeline's own input comes with None for a step.
        record, line: If it is being kept, the record, and the line of the step that is running.
        needs: The reason of each NeedsTrainingProcess so far.
        stand_ins: Weak references to those that were handed out; see ``waiting.make_kept``.
        reads_small_images: Whether somebody has read the stand-in of a small image from memory. The
            batch's other such images will be read too, so they gain nothing by waiting.
        shared: What a step has settled for all the samples of the batch.
        tally: Counts for the log, such as those of the crops that found nothing.
        warnings: For the log of the training process.
    """

    key: Key | None = None
    seed: int | None = None
    row: int = 0
    lazy: bool = True
    defers: bool = False
    hands_back: bool = False
    resumed: bool = False
    hashes: bool = True
    load: LoadOptions = field(default_factory=LoadOptions)
    read: ReadOptions = field(default_factory=ReadOptions)
    files: Reader | None = None
    new_kernels: NewKernels = host_kernels
    training: bool = True
    ignore: int = 255
    unfollowed: set[str] | None = None
    run_pipeline: Callable[[Any, Any], Any] | None = None
    watch: Callable[[Any, Any, tuple], None] | None = None
    record: Record | None = None
    line: Line | None = None
    needs: list[str] = field(default_factory=list)
    stand_ins: list[weakref.ref] = field(default_factory=list)
    reads_small_images: bool = False
    shared: dict[str, Any] = field(default_factory=dict)
    tally: Counter[str] = field(default_factory=Counter)
    warnings: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def active(self) -> Iterator[Run]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def reader(self) -> Reader:
        """What a load step opens its files with."""
        return self.files or Reader(self.read.cache, self.read.use)

    def raise_swallowed(self) -> None:
        if self.needs:
            raise NeedsTrainingProcess(self.needs[0])

    def note(self, outcome: Outcome) -> None:
        if self.line is not None:
            self.line.outcomes[outcome] += 1

    def note_made(self, seconds: float) -> None:
        if self.line is not None and Outcome.RESUMED not in self.line.outcomes:
            self.line.outcomes[Outcome.MADE] += 1
            self.line.seconds += seconds

    def fail(self, source: Any, error: BadFileError) -> NoReturn:
        """The file of ``source`` cannot be decoded."""
        raise DecodeFailed(source, error) if self.defers else error


_current: contextvars.ContextVar[Run | None] = contextvars.ContextVar('run', default=None)


def current_run() -> Run:
    """That of the batch that is being made. Outside of one, a Run with the defaults."""
    return _current.get() or Run()


def active_run() -> Run | None:
    return _current.get()
