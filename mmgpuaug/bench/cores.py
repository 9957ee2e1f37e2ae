"""Limits the cores that a benchmark runs on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator

import psutil

from ..errors import UsageError
from ..tuning.limits import Limits
from .timing import threads


@contextlib.contextmanager
def limited_cores(count: int | None) -> Iterator[None]:
    """Keep this process, and the threads and workers that it starts, on ``count`` cores.

    torch gets as many threads. None changes nothing.
    """
    if count is None:
        yield
        return
    if not hasattr(os, 'sched_setaffinity'):
        raise UsageError('--cores needs CPU affinity, which this system lacks. Leave it out.')
    available = Limits.read().cores
    if not 1 <= count <= available:
        raise UsageError(
            f'--cores {count}: this process can use {available} core(s). Ask for 1 to {available}.'
        )
    before = os.sched_getaffinity(0)
    _set_affinity(sorted(before)[:count])
    try:
        with threads(count):
            yield
    finally:
        _set_affinity(before)


def _set_affinity(cpus: Collection[int]) -> None:
    """Each thread has its own affinity, which the threads and processes that it starts inherit."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(thread.id, cpus)
