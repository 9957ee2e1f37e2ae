"""How the `cpu` kernels scale with the threads and with the batch."""

from __future__ import annotations

import multiprocessing
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from mmgpuaug.bench.routes import OURS, config_routes
from mmgpuaug.bench.timing import threads
from mmgpuaug.compat.pytorch import sampler_of
from mmgpuaug.engine.inspection import loader_of, quiet_runner
from mmgpuaug.kernels import Execution, select_kernels
from mmgpuaug.kernels.memory import release_host_buffers

from .recipes import recipe

_IMAGES = 320  # in one timing, whatever the size of a batch
Job = Callable[[], float]


def scaling(name: str, flowers: Path, rounds: int) -> dict[str, float]:
    """Ratios: two threads to one, and ten times the batch to the batch.

    ``ceiling`` is what two processes gain on the same work: the hardware's limit, with no GIL.
    """
    route = config_routes(recipe(name, flowers), 'train')[OURS]
    cfg = route.with_options(kernels='cpu', decode='worker', prefetch=False).cfg
    with quiet_runner(cfg) as runner:
        runner.model.cpu()
        small, usual, large = (_kernel_work(runner, size) for size in (32, 64, 320))
    jobs = dict(one=_on(1, usual), two=_on(2, usual), small=_on(1, small), large=_on(1, large))
    times = _medians(jobs, rounds)
    return {
        'threads': times['one'] / times['two'],
        'ceiling': _two_process_gain(_on(1, usual), rounds),
        'time': 10 * times['large'] / times['small'],
        'memory': _peak(large) / _peak(small),
    }


def _kernel_work(runner: Any, size: int) -> Callable[[], None]:
    """Replays the kernels' part of some batches. All sizes repeat the same 32 images."""
    sampler = dict(type='BenchSampler', samples=32, length=_IMAGES)
    loader = loader_of(runner, 'train', num_workers=0, sampler=sampler, batch_size=size)
    sampler_of(loader).set_epoch(1)
    runs, finishes = [], []

    def run(execution: Execution, stages: Any) -> Execution:
        runs.append((execution.images, stages))
        return execution

    def finish(execution: Execution, *args: Any, **kwargs: Any) -> torch.Tensor:
        finishes.append((args, kwargs))
        return torch.empty(size, 3, 1, 1)

    with mock.patch.multiple(Execution, run=run, finish=finish):
        for batch in loader:
            runner.model.data_preprocessor(batch, True)
    assert len(runs) == _IMAGES // size, 'the preprocessor did not run one Execution a batch'

    def replay() -> None:
        for (images, stages), (args, kwargs) in zip(runs, finishes, strict=True):
            kernels = select_kernels('cpu', torch.device('cpu'))
            Execution(kernels, images).run(stages).finish(*args, **kwargs)

    return replay


def _on(count: int, work: Callable[[], None]) -> Job:
    """A job that gives the seconds that ``work`` takes on ``count`` threads."""

    def job() -> float:
        with threads(count):
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

    return job


def _peak(work: Callable[[], None]) -> int:
    release_host_buffers()
    tracemalloc.start()  # the kernels' buffers are NumPy's, which it sees
    _on(1, work)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _medians(jobs: dict[str, Job], rounds: int) -> dict[str, float]:
    times = [{name: job() for name, job in jobs.items()} for _ in range(rounds + 1)][1:]
    return {name: median(one[name] for one in times) for name in jobs}


def _two_process_gain(job: Job, rounds: int) -> float:
    fork = multiprocessing.get_context('fork')
    here, there = fork.Pipe()

    def serve() -> None:
        while there.recv():
            there.send(job())

    def together() -> float:
        here.send(True)
        return (job() + here.recv()) / 2

    child = fork.Process(target=serve, daemon=True)
    child.start()
    times = _medians(dict(alone=job, together=together), rounds)
    here.send(False)
    child.join()
    return 2 * times['alone'] / times['together']
