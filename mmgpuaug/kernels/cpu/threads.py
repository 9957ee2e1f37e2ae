"""Spreads per-image work over threads. The libraries that it calls release the GIL."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool per process: threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix='mmgpuaug-kernels')


def for_each(work: Callable[[int], object], items: Sequence[int]) -> None:
    """Call ``work`` on every item, on this thread and ``torch.get_num_threads() - 1`` others."""
    pending = iter(items)  # shared: taking the next item is atomic

    def drain() -> None:
        for item in pending:
            work(item)

    helpers = []
    for _ in range(min(torch.get_num_threads(), len(items)) - 1):
        try:
            helpers.append(_pool(os.getpid()).submit(drain))
        except RuntimeError:  # no memory for another thread's stack; this one does the work
            break
    try:
        drain()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
