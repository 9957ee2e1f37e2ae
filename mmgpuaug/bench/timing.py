"""Measures routes in turns, a batch each, so that a slow spell of the machine falls on all."""

from __future__ import annotations

import contextlib
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from typing import NamedTuple

import torch


class Clock:
    """Adds up CPU time, over all threads of the process, by stage."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.wall = 0.0
        self.images = 0

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[name] += time.process_time() - start  # type: ignore[assignment]


class Result(NamedTuple):
    """Milliseconds an image: CPU time by stage, and wall time with the device's work finished."""

    stages: dict[str, float]
    wall: float

    @property
    def cpu(self) -> float:
        return sum(self.stages.values())


# Does one epoch of a route, and yields after each batch.
Epoch = Callable[[Clock], Iterator[None]]


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """Keeps a collection of all the imported modules from landing on whichever route is running."""
    already = gc.get_freeze_count()
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        if not already:
            gc.unfreeze()


def compare(routes: Mapping[str, Epoch], rounds: int) -> dict[str, Result]:
    """Medians over ``rounds``, on one thread, after a round that warms up."""
    runs = [{name: Clock() for name in routes} for _ in range(rounds + 1)]
    with frozen_heap(), threads(1):
        for clocks in runs:
            epochs = [_timed(route, clocks[name]) for name, route in routes.items()]
            for _ in zip(*epochs, strict=True):
                pass
    return {name: _summary([clocks[name] for clocks in runs[1:]]) for name in routes}


def _timed(route: Epoch, clock: Clock) -> Iterator[None]:
    start = time.perf_counter()
    for _ in route(clock):
        synchronize()
        clock.wall += time.perf_counter() - start
        yield
        start = time.perf_counter()


def _summary(clocks: list[Clock]) -> Result:
    stages = {
        stage: median(1e3 * clock.seconds[stage] / clock.images for clock in clocks)
        for stage in clocks[0].seconds
    }
    return Result(stages, median(1e3 * clock.wall / clock.images for clock in clocks))
