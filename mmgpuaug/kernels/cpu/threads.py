"""Spreads per-image work over threads. The libraries that it calls release the GIL."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import cv2
import torch


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool per process: threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix='mmgpuaug-kernels')


@contextlib.contextmanager
def _without_opencvs_threads() -> Iterator[None]:
    """Unless it is told otherwise, as OpenMMLab's configs do, OpenCV has a thread for each core.

    It would have them in every worker, and they spin between calls that are as short as ours.
    """
    before = cv2.getNumThreads()
    cv2.setNumThreads(0)  # with 1 it would join its threads, which a forked worker does not have
    try:
        yield
    finally:
        if before > 1:
            cv2.setNumThreads(before)


@_without_opencvs_threads()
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
