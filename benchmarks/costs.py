"""Costs beside the recipes' own: Python work, scaling, the crop cache and the guards."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import mmcv
import numpy as np
import torch
from mmengine import Config
from mmengine.runner import Runner
from mmpretrain.structures import DataSample

from mmgpuaug.bench.routes import ConfigRoute
from mmgpuaug.bench.timing import Clock, Result, Route, compare, synchronize, threads
from mmgpuaug.demo.networks import DemoUNet
from mmgpuaug.engine import GpuAugRunner
from mmgpuaug.engine.inspection import quiet_runner
from mmgpuaug.kernels import Execution, select_kernels
from mmgpuaug.kernels.memory import release_host_buffers
from mmgpuaug.loading import stage

from .recipes import recipe

CPU = torch.device('cpu')


def _medians(jobs: dict[Any, Callable[[], float]], rounds: int) -> dict[Any, float]:
    times = [{name: job() for name, job in jobs.items()} for _ in range(rounds + 1)][1:]
    return {name: median(one[name] for one in times) for name in jobs}


def _wall(function: Callable, *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    synchronize()
    return 1e3 * (time.perf_counter() - start)


def python_work(stock: ConfigRoute, ours: ConfigRoute) -> dict[str, float]:
    """ms for a batch of 256: stock on 1 x 1 images, and ours on real ones without the kernels."""
    packed = ours.load(np.resize(ours.indices, 256).tolist())
    staged = stage(packed['inputs'], ours.preprocessor.device)  # an upload is no Python work
    tiny = torch.zeros(256, 3, 1, 1, dtype=torch.uint8)

    def job(route: ConfigRoute, inputs: Any) -> Callable[[], float]:
        samples: list[DataSample] = packed['data_samples']
        return lambda: _wall(
            route.preprocessor, dict(inputs=inputs, data_samples=copy.deepcopy(samples)), True
        )

    idle = mock.patch.multiple(Execution, run=lambda self, _: self, finish=lambda *_, **__: tiny)
    with threads(1), idle:
        return _medians({'stock': job(stock, tiny), 'ours': job(ours, staged)}, 60)


def _two_process_gain(job: Callable[[], float]) -> float:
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
    times = _medians(dict(alone=job, together=together), 15)
    here.send(False)
    child.join()
    return 2 * times['alone'] / times['together']


def scaling(ours: ConfigRoute) -> dict[str, float]:
    """Ratios of the `cpu` kernels: two threads to one, and ten times the batch to the batch.

    ``ceiling`` is what two processes gain on the same work: the hardware's limit, with no GIL.
    """
    preprocessor = copy.deepcopy(ours.preprocessor).cpu()
    preprocessor.kernels = 'cpu'

    def kernels(size: int) -> Callable[[], None]:
        """The kernels' part of some batches. All sizes repeat the same 32 images."""
        batch, calls = ours.load(np.resize(ours.indices[0][:32], size).tolist()), []

        def record(self: Any, plan: Any, *arguments: Any) -> None:
            calls.append((plan.stages, self._finish_stage(plan.channels, *arguments)))

        with mock.patch.object(type(preprocessor), '_finish', record):
            for _ in range(640 // size):
                preprocessor(dict(batch, data_samples=copy.deepcopy(batch['data_samples'])), True)

        def run() -> None:
            for stages, finish in calls:
                execution = Execution(select_kernels('cpu', CPU), batch['inputs'].images)
                execution.run(stages).finish(finish, True)

        return run

    def on(count: int, work: Callable) -> Callable[[], float]:
        return lambda: threads(count)(_wall)(work)

    def peak(work: Callable) -> int:
        release_host_buffers()
        tracemalloc.start()  # the kernels' buffers are NumPy's, which it sees
        on(1, work)()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    small, usual, large = kernels(32), kernels(64), kernels(320)
    jobs = dict(one=on(1, usual), two=on(2, usual), small=on(1, small), large=on(1, large))
    times = _medians(jobs, 15)
    return {
        'threads': times['one'] / times['two'],
        'ceiling': _two_process_gain(on(1, usual)),
        'time': 10 * times['large'] / times['small'],
        'memory': peak(large) / peak(small),
    }


def crop_epochs(fundus: Path, flowers: Path, rounds: int) -> dict[str, Result]:
    """An epoch of the fundus photographs: decoded only, and cropped in three ways."""
    cfg, network = recipe('light', flowers, batch_size=4), DemoUNet(width=16).eval()
    # Its weights are random, so its output is replaced by a disc of the real size.
    y, x = torch.meshgrid(torch.arange(512.0), torch.arange(512.0), indexing='ij')
    disc = 1 - ((y - 240) / 50) ** 2 - ((x - 350) / 32) ** 2
    network.register_forward_hook(lambda _, __, logits: logits * 0 + disc.to(logits.device))
    steps = cfg.train_dataloader.dataset.pipeline
    cfg.train_dataloader.dataset = dict(
        type='CustomDataset',
        data_root=str(fundus / 'images'),
        with_label=False,
        pipeline=[steps[0], dict(type='CropBySeg', model=network, std=255), *steps[1:]],
    )
    files = sorted((fundus / 'images').iterdir())

    def decode_only(clock: Clock) -> Iterator[None]:
        for start in range(0, len(files) // 4 * 4, 4):
            with clock.stage('worker'):
                for file in files[start : start + 4]:
                    mmcv.imfrombytes(file.read_bytes())
            clock.images += 4
            yield

    with contextlib.ExitStack() as stack:
        stock, first, cached = (
            ConfigRoute(stack.enter_context(quiet_runner(cfg, cls)), 'train', len(files) // 4)
            for cls in (Runner, GpuAugRunner, GpuAugRunner)
        )
        first.preprocessor.crops[0].cache = False
        routes: dict[str, Route] = {
            'UNet per image, as in a worker': stock,
            'CropBySeg, first epoch': first,
            'CropBySeg, cached': cached,
            'decoding alone (stock)': decode_only,
        }
        return compare(routes, rounds)


def guard_share(cfg: Config) -> tuple[float, float]:
    """Seconds in the guards' hooks, and in the whole of a two-epoch run with validation."""
    cfg = cfg.copy()
    cfg.train_cfg = dict(by_epoch=True, max_epochs=2, val_interval=1)
    spent = [0.0]

    def timed(method: Callable, sign: int = 1) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            spent[0] += sign * (time.perf_counter() - start)
            return result

        return call

    with quiet_runner(cfg, level='ERROR') as runner:
        guards = tuple(type(hook) for hook in runner.options.guards())
        for hook in (hook for hook in runner.hooks if isinstance(hook, guards)):
            for name in hook.get_triggered_stages():
                setattr(hook, name, timed(getattr(hook, name)))
            if hasattr(hook, '_step'):  # the guarded step, less the model's own
                hook._step = timed(hook._step)
                runner.model.val_step = timed(runner.model.val_step, -1)
        total = _wall(runner.train) / 1e3
    return spent[0], total
