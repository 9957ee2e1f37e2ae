"""What a batch from a real worker costs the training process, which must also launch the model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from mmgpuaug.bench.routes import OURS, STOCK, Route, config_routes
from mmgpuaug.bench.sampling import batches_of
from mmgpuaug.bench.stopwatch import Speed
from mmgpuaug.bench.timing import Clock, Epoch, Result, compare, threads
from mmgpuaug.bench.training import speeds
from mmgpuaug.engine.inspection import loader_of, quiet_runner
from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.loader import Batch
from mmgpuaug.tuning.limits import Limits

from . import parts
from .recipes import recipe, set_backbone

BATCH_SIZE = 256
_BATCHES = 2  # in a round


def bytes_to_pin(batch: Batch) -> torch.Tensor | None:
    """The buffer of one of our batches that pinning would copy; None if it needs no copy."""
    sources = batch.unmade()['inputs'].sources
    return sources.data if sources.slot is None else None


def host_work(name: str, flowers: Path, rounds: int, size: int = BATCH_SIZE) -> dict[str, Result]:
    """CPU time by stage, with everything that a GPU would do left out. It uses no GPU."""
    routes = config_routes(recipe(name, flowers), 'train', workers=1)
    ours = routes[OURS].with_options(kernels='triton', decode='worker')
    with _launches_left_out(), contextlib.ExitStack() as stack:
        epochs = {
            key: stack.enter_context(_from_a_worker(route, key == STOCK, size, rounds))
            for key, route in ((STOCK, routes[STOCK]), (OURS, ours))
        }
        return compare(epochs, rounds)


def small_image_steps(flowers: Path, rounds: int) -> dict[str, Speed]:
    """Whole training steps on 8 x 8 arrays, where the cost of each sample is all there is."""
    cfg = recipe('light', flowers, BATCH_SIZE)
    set_backbone(cfg, dict(type=parts.IdleBackbone.__name__), 3)
    cfg.model.head.num_classes = cfg.data_preprocessor.num_classes = 10
    steps = [dict(type='RandomFlip', prob=0.5), dict(type='PackInputs')]
    cfg.train_dataloader.dataset = dict(
        type=parts.SmallArrays.__name__, data_root='unused', split='train', pipeline=steps
    )
    routes = config_routes(cfg, 'train', workers=1)
    with threads(1):  # idle threads spin, and that would count
        return speeds({key: routes[key] for key in (STOCK, OURS)}, 'train', 40, rounds)


@contextlib.contextmanager
def _launches_left_out() -> Iterator[None]:
    """Lets the Triton kernels' host code run on the CPU, up to the launch itself."""
    # Imported before the variable is set, or the kernels would stay interpreted for good.
    from mmgpuaug.kernels import select
    from mmgpuaug.kernels.triton import TritonKernels
    from mmgpuaug.kernels.triton.launch import LaunchQueue

    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET='1'),
        mock.patch.object(select, 'checked_triton', lambda device: TritonKernels),
        mock.patch.object(LaunchQueue, 'issue', lambda queue, launch: None),
    ):
        yield


@contextlib.contextmanager
def _from_a_worker(route: Route, stock: bool, size: int, rounds: int) -> Iterator[Epoch]:
    with quiet_runner(route.cfg, route.runner_class) as runner:
        preprocessor = runner.model.cpu().data_preprocessor
        changes = batches_of(size, _BATCHES * (rounds + 1))
        loader = loader_of(runner, 'train', persistent_workers=False, **changes)
        if not stock:  # as in a run, where it sizes the ring
            WorkerGuardHook().guard({'train': loader}, Limits.read())
        source: Any = iter(loader)
        pinned = torch.empty(0, dtype=torch.uint8)

        def epoch(clock: Clock) -> Iterator[None]:
            for _ in range(_BATCHES):
                with clock.stage('receiving'):
                    batch = next(source)
                pixels = batch['inputs'] if stock else bytes_to_pin(batch)
                if pixels is not None and len(pinned) < pixels.numel():
                    pinned.resize_(pixels.numel()).zero_()  # pinned pages never fault
                with clock.stage('pinning'):
                    if pixels is not None:
                        pinned[: pixels.numel()].copy_(pixels.view(-1))
                if stock:  # on a GPU, its arithmetic on pixels is the card's
                    batch['inputs'] = batch['inputs'][..., :1, :1].clone()
                with clock.stage('preprocessor'):
                    result = preprocessor(batch, True)
                with clock.stage('freeing'):  # or, if the loader holds it, in the next `receiving`
                    del batch, pixels, result
                clock.images += size
                yield

        try:
            yield epoch
        finally:
            source = None  # stops the worker
