"""Measures routes in turns, so that a slow spell of the machine falls on all of them."""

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


Route = Callable[[Clock], None]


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


def compare(routes: Mapping[str, Route], rounds: int) -> dict[str, Result]:
    """Medians over ``rounds``, on one thread, after a round that warms up."""
    runs: dict[str, list[tuple[Clock, float]]] = {name: [] for name in routes}
    gc.collect()
    gc.freeze()  # or a collection of all the imported modules lands on whichever route is running
    with threads(1):
        for _ in range(rounds + 1):
            for name, route in routes.items():
                clock, start = Clock(), time.perf_counter()
                route(clock)
                synchronize()
                runs[name].append((clock, time.perf_counter() - start))
    gc.unfreeze()
    return {name: _summary(measured[1:]) for name, measured in runs.items()}


def _summary(runs: list[tuple[Clock, float]]) -> Result:
    stages = {
        stage: median(1e3 * clock.seconds[stage] / clock.images for clock, _ in runs)
        for stage in runs[0][0].seconds
    }
    return Result(stages, median(1e3 * wall / clock.images for clock, wall in runs))
