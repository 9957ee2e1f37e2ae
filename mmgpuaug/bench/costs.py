"""Costs beside the recipes' own: Python work, scaling, the crop cache and the guards."""

from __future__ import annotations

import contextlib
import copy
import time
import tracemalloc
from collections.abc import Callable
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

from ..demo.networks import DemoUNet
from ..engine import GpuAugRunner
from ..engine.inspection import quiet_runner
from ..kernels import Execution
from ..kernels.memory import release_host_buffers
from .recipes import recipe
from .routes import ConfigRoute
from .timing import Clock, Result, Route, compare, synchronize, threads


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
    tiny = torch.zeros(256, 3, 1, 1, dtype=torch.uint8)

    def job(route: ConfigRoute, inputs: Any) -> Callable[[], float]:
        samples: list[DataSample] = packed['data_samples']
        return lambda: _wall(
            route.preprocessor, dict(inputs=inputs, data_samples=copy.deepcopy(samples)), True
        )

    idle = mock.patch.multiple(Execution, run=lambda self, _: self, finish=lambda *_, **__: tiny)
    with threads(1), idle:
        return _medians({'stock': job(stock, tiny), 'ours': job(ours, packed['inputs'])}, 60)


def scaling(ours: ConfigRoute) -> dict[str, float]:
    """Ratios of the `cpu` kernels: two threads to one, and ten times the batch to the batch."""
    preprocessor = copy.deepcopy(ours.preprocessor).cpu()
    preprocessor.kernels = 'cpu'
    # The large batch is the small one ten times, so both have the same source pixels an image.
    small = ours.indices[0][:32]
    batches = {n: ours.load(np.resize(small, n).tolist()) for n in (32, 64, 320)}

    def job(size: int, count: int, repeats: int) -> Callable[[], float]:
        def timed() -> float:
            copies = [copy.deepcopy(batches[size]['data_samples']) for _ in range(repeats)]
            data = [dict(batches[size], data_samples=samples) for samples in copies]
            with threads(count):
                return sum(_wall(preprocessor, one, True) for one in data) / repeats

        return timed

    def peak(size: int) -> int:
        release_host_buffers()
        data = dict(batches[size], data_samples=copy.deepcopy(batches[size]['data_samples']))
        tracemalloc.start()  # the kernels' buffers are NumPy's, which it sees
        with threads(1):
            preprocessor(data, True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    by_threads = _medians({1: job(64, 1, 5), 2: job(64, 2, 5)}, 9)
    by_size = _medians({32: job(32, 1, 10), 320: job(320, 1, 1)}, 9)
    return {
        'threads': by_threads[1] / by_threads[2],
        'time': by_size[320] / by_size[32],
        'memory': peak(320) / peak(32),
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

    def decode_only(clock: Clock) -> None:
        with clock.stage('worker'):
            for file in files:
                mmcv.imfrombytes(file.read_bytes())
        clock.images += len(files)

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
