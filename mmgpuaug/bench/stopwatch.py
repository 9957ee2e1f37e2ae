"""Times a stretch of a Runner's own loop."""

from __future__ import annotations

import contextlib
import time
from typing import Any, NamedTuple

import psutil

from ..compat import openmmlab, pytorch
from ..tuning.probe import batch_size_of
from .timing import synchronize


class Speed(NamedTuple):
    """Images a second, and CPU milliseconds a batch over all threads."""

    rate: float
    process_cpu: float
    workers_cpu: float
    workers: int


class TimeIsUp(Exception):
    """Ends the loop, and carries the Speed."""


def stretch(batches: int, workers: int, prefetch_factor: int | None) -> tuple[int, int]:
    """How many batches of an epoch to let pass, and how many to time after them.

    Workers deliver in waves of a batch each, so the timed batches are two or more whole waves.
    """
    wave = max(workers, 1)
    return max(workers * (prefetch_factor or 2), 4), wave * max(-(-batches // wave), 2)


class Stopwatch(openmmlab.AfterEachIter):
    """Times at least ``batches`` batches of a BenchSampler's second epoch, then raises TimeIsUp.

    The first epoch is the warm-up. Batches pile up during its slow first steps, and its end drains
    them. The second outlasts the timing, so the workers are as busy at the end as at the start.
    """

    priority = 'LOWEST'

    def __init__(self, batches: int) -> None:
        self.batches, self.steps = batches, 0

    def after_any_iter(self, runner: Any, batch_idx: int, outputs: Any, mode: str) -> None:
        loader = getattr(runner, f'{mode}_dataloader')
        self.steps += pytorch.sampler_of(loader).epoch > 0
        skipped, timed = stretch(self.batches, loader.num_workers, loader.prefetch_factor)
        if self.steps == skipped:
            synchronize()
            self.workers_start = children_cpu()
            self.process_start, self.start = time.process_time(), time.perf_counter()
        elif self.steps == skipped + timed:
            synchronize()
            wall = time.perf_counter() - self.start
            process = time.process_time() - self.process_start
            workers = children_cpu() - self.workers_start
            rate = timed * batch_size_of(loader) / wall
            raise TimeIsUp(
                Speed(rate, 1e3 * process / timed, 1e3 * workers / timed, loader.num_workers)
            )


def children_cpu() -> float:
    """CPU seconds of all this process's descendants, running or ended."""
    process = psutil.Process()
    own = process.cpu_times()
    total = own.children_user + own.children_system
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
