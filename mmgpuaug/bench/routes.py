"""A config's way from file to normalised batch, by the stock Runner or by ours."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.runner import Runner

from ..engine import GpuAugRunner, config_tree
from ..engine.inspection import loader_of, quiet_runner
from ..guards.limits import Limits
from ..guards.memory import device_of, unwrapped
from ..guards.probe import batch_size_of
from ..guards.workers import WorkerGuardHook
from ..loading import leaf_datasets, stage
from ..loading.staging import device_decoder
from ..structures import PackedBatch
from ..transforms.pipeline import model_crops
from .timing import Clock, synchronize

WORKER, UPLOAD, PREPROCESSOR = 'worker', 'upload and decode', 'preprocessor'


class ConfigRoute:
    """Does a worker's part and then the preprocessor's, in this process, on the same samples."""

    def __init__(self, runner: Runner, phase: str, batches: int) -> None:
        self.runner, self.phase = runner, phase
        self.loader = loader_of(runner, phase, num_workers=0)
        self.preprocessor = unwrapped(runner).data_preprocessor
        order = np.random.default_rng(0).permutation(len(self.loader.dataset))
        self.indices = np.resize(order, (batches, batch_size_of(self.loader))).tolist()
        pipelines = [dataset.pipeline for dataset in leaf_datasets(self.loader.dataset)]
        self.worker_crops = model_crops(pipelines)
        for crop in self.worker_crops if type(runner) is Runner else ():
            crop.cache = False  # without the package, the network runs on every image

    def load(self, indices: list[int]) -> Any:
        return self.loader.collate_fn([self.loader.dataset[i] for i in indices])

    def __call__(self, clock: Clock) -> Iterator[None]:
        for indices in self.indices:
            with clock.stage(WORKER):
                batch = self.load(indices)
            if isinstance(batch['inputs'], PackedBatch):
                with clock.stage(UPLOAD):
                    batch['inputs'] = stage(batch['inputs'], self.preprocessor.device)
            with clock.stage(PREPROCESSOR):
                self.preprocessor(batch, self.phase == 'train')
                del batch
            clock.images += len(indices)
            yield

    def throughput(self, rounds: int, with_model: bool = False) -> float:
        """Images a second through real workers, as many as the config asks for and fit."""
        batches = self.indices * (rounds + 1)
        changes = dict(batch_sampler=batches, batch_size=1, drop_last=False)
        changes['pin_memory'] = device_of(self.runner).type == 'cuda'
        asked = self.runner.cfg[f'{self.phase}_dataloader'].get('num_workers', 0)
        cores = Limits.read().cores
        changes['num_workers'] = (
            0 if self.worker_crops else cores if asked == 'auto' else min(asked, cores)
        )
        loader = loader_of(self.runner, self.phase, **changes)
        WorkerGuardHook().guard({self.phase: loader}, Limits.read())
        for crop in model_crops([dataset.pipeline for dataset in leaf_datasets(loader.dataset)]):
            crop.cache = self.worker_crops[0].cache
        step, source = self._step(with_model), iter(loader)
        for batch in itertools.islice(source, len(self.indices)):
            step(batch)
        synchronize()
        start = time.perf_counter()
        for batch in source:
            step(batch)
        synchronize()
        return rounds * np.size(self.indices) / (time.perf_counter() - start)

    def _step(self, with_model: bool) -> Any:
        training, model = self.phase == 'train', self.runner.model
        if not with_model:
            return lambda batch: self.preprocessor(batch, training)
        if not training:
            return torch.no_grad()(model.eval().test_step)
        optimizer = self.runner.build_optim_wrapper(self.runner.cfg.optim_wrapper)
        return lambda batch: model.train_step(batch, optimizer)


def config_routes(
    stack: contextlib.ExitStack, cfg: Config, phase: str, batches: int
) -> dict[str, ConfigRoute]:
    """Stock, ours, and ours with device decoding if torchcodec is there."""
    routes = {}
    ways = [('stock', Runner, None), ('mmgpuaug', GpuAugRunner, 'worker')]
    if device_decoder() is not None:
        ways.append(("mmgpuaug, decode='device'", GpuAugRunner, 'device'))
    for name, cls, decode in ways:
        own = config_tree.detached(cfg)
        own.merge_from_dict({'gpuaug.decode': decode} if decode else {})
        routes[name] = ConfigRoute(stack.enter_context(quiet_runner(own, cls)), phase, batches)
    return routes
