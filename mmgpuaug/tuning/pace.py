"""How long a training step takes, how much of that it waits for data, and what would change it."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..loader import Loader
from ..loader.parcel import Effort
from .ranks import Gather, together

WAITS = 0.1  # training waits if it does so for this share of its time
WORTH_IT = 1.15  # a change must make it this many times as quick
_WINDOWS = 8
_WINDOW_STEPS, _WINDOW_SECONDS = 20, 1.0  # at least


class Pace(NamedTuple):
    """The seconds of a mean training step.

    Attributes:
        waited: The part of it in which the model has no batch.
        cpu: The CPU time of the training process, on all its threads.
        decoding: The time of the device's decoder, which works beside the model.
    """

    step: float
    waited: float
    cpu: float
    decoding: float


class Meter:
    """Measures the training loop. Its generators are to be advanced after each step.

    Every rank that ``gather`` asks must run them, and all get the pace of the rank that waits most.
    The others spend that time waiting for it, inside their steps.

    Attributes:
        ahead: After this many steps, all batches that were on order have been used.
        steps: A window has a multiple of this many.
    """

    def __init__(self, loader: Loader, gather: Gather = together) -> None:
        self._loader, self._gather = loader, gather
        self._last: np.ndarray | None = None
        own = loader.num_workers, loader.num_workers * (loader.prefetch_factor or 0) + 2
        workers, self.ahead = np.max(gather(own), axis=0).tolist()
        # Starved workers deliver all at once, so a window holds whole rounds of them.
        self.steps = -(-_WINDOW_STEPS // (workers or 1)) * (workers or 1)

    def interrupt(self) -> None:
        """Leave out the next step, before which workers start, or validation runs."""
        self._last = None

    def while_waiting(self) -> Generator[None, None, Pace | None]:
        """The pace once training has waited in two windows in a row. None if it has not, early on.

        While the model starts, the workers get ahead. If they are only a little too slow, it takes
        several windows to use that up, and the first that waits does so only in part.
        """
        yield from [None] * self.ahead
        waited_before = False
        for _ in range(_WINDOWS):
            pace = yield from self._window()
            waits = pace.waited >= WAITS * pace.step
            if waits and waited_before:
                return pace
            waited_before = waits
        return None

    def _window(self) -> Generator[None, None, Pace]:
        total, steps = np.zeros(len(Pace._fields)), 0
        self._last = self._read()
        while True:
            yield
            before: np.ndarray | None = self._last
            self._last = self._read()
            if before is None:
                continue
            total, steps = total + self._last - before, steps + 1
            if steps % self.steps == 0:
                paces = [Pace(*one) for one in self._gather((total / steps).tolist())]
                pace = max(paces, key=lambda one: one.waited)
                if pace.step * steps >= _WINDOW_SECONDS:
                    return pace

    def _read(self) -> np.ndarray:
        loader = self._loader
        if loader.options.device.type == 'cuda':
            # A host that runs ahead of its card waits for batches while the card is still busy.
            torch.cuda.current_stream(loader.options.device).synchronize()
        decoding = loader.routing.decoder.seconds
        return np.array([time.monotonic(), loader.waited, time.process_time(), decoding])


def mean_effort(efforts: Sequence[Effort]) -> Effort:
    return Effort(*np.mean(efforts, axis=0).tolist()) if efforts else Effort()


class Feed(NamedTuple):
    """A way to feed the model.

    Attributes:
        effort: That of a worker, for one batch.
        decoder: That of the device's decoder, for one batch, if it is not in the pace already.
    """

    workers: int
    effort: Effort
    decoder: Effort = Effort()


@dataclass(frozen=True)
class Outlook:
    """Works out the time of a step with another feed, from what was measured with this one."""

    pace: Pace
    feed: Feed
    cores: int

    @property
    def step(self) -> float:
        """The time of a step, less any wait that the feed does not account for."""
        return min(self.pace.step, self.step_with(self.feed))

    def step_with(self, feed: Feed) -> float:
        """The slowest of the training process, the workers, and the cores that they share.

        A new decoder shares the card with the model, so none of its time is taken to overlap.
        """
        pace, effort = self.pace, feed.effort
        training = pace.step - pace.waited + feed.decoder.seconds
        own_cpu = pace.cpu if self.feed.workers else pace.cpu - self.feed.effort.cpu
        cpu = (own_cpu + effort.cpu + feed.decoder.cpu) / self.cores
        loading = effort.seconds / feed.workers if feed.workers else effort.seconds + training
        return max(training, loading, cpu, pace.decoding)

    def gain(self, feed: Feed) -> float:
        """How many times as quick training would be."""
        return self.step / self.step_with(feed)
