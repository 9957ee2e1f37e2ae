"""`make bench-zoos`: the CPU time of mmseg's and mmdet's recipes, in the workers and in all."""

from __future__ import annotations

import argparse
import collections
import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mmgpuaug import log
from mmgpuaug.bench.report import machine, stage_table
from mmgpuaug.bench.routes import OURS, STOCK, Route, config_routes
from mmgpuaug.bench.sampling import batches_of
from mmgpuaug.bench.stages import PREPROCESSOR, WORKER
from mmgpuaug.bench.timing import Clock, Epoch, compare
from mmgpuaug.cli.common import positive
from mmgpuaug.engine.inspection import loader_of, quiet_runner
from mmgpuaug.lazy import peek
from mmgpuaug.loader import Loader

from .zoo_recipes import link_fundus, write_collages, zoo_recipe

_FILES = 32
_HEADER = (
    'stock / ours',
    'CPU time in the workers',
    'in all',
    'wall time, model on the CPU, 2 workers',
    "MB an image that travel: stock's",
    'ours',
)


class _Row(NamedTuple):
    """One recipe on one set of images.

    Attributes:
        size: That of its collages, or None for the fundus photographs.
        target: How many times less than stock's the workers' time is to be.
        images: In an epoch. With these, all rows together take under four minutes.
    """

    recipe: str
    size: tuple[int, int] | None
    target: float | None
    images: int


_ROWS = {
    'ADE20K': _Row('ADE20K', (684, 512), 4, 96),
    'Mask R-CNN': _Row('Mask R-CNN', (640, 480), 6, 96),
    'CopyPaste': _Row('CopyPaste', (640, 480), 3, 16),
    'YOLOX': _Row('YOLOX', (640, 480), 5, 64),
    'RTMDet': _Row('RTMDet', (640, 480), 10, 96),
    'RTMDet, 12 MP': _Row('RTMDet', None, None, 16),
}


def _runner(stack: contextlib.ExitStack, route: Route) -> Any:
    return stack.enter_context(quiet_runner(route.cfg, route.runner_class))


def _loader(runner: Any, images: int, workers: int, most: int) -> Any:
    """For the same ``images`` in each epoch, in batches of at ``most`` so many."""
    size = min(runner.cfg.train_dataloader.batch_size, most)
    changes = dict(batches_of(size, images // size), num_workers=workers, persistent_workers=True)
    return loader_of(runner, 'train', **changes)


class _WorkerEpoch:
    """An epoch through one real worker, since sending large masks is a part of its work.

    The worker does what it would for a model on a GPU, and leaves the plan to the preprocessor.

    Attributes:
        travelled: The bytes of pixels that left the worker for an image, in the last epoch.
    """

    def __init__(self, stack: contextlib.ExitStack, route: Route, images: int = 192) -> None:
        self.runner, self.images, self.travelled = _runner(stack, route), images, 0.0
        self.loader = _loader(self.runner, images, workers=1, most=images)
        others, is_ours = multiprocessing.active_children(), isinstance(self.loader, Loader)
        if is_ours:
            self.loader.options.shares_plans = self.loader.options.prefetch = False
        # An epoch has so few batches that it takes several until each slot has been written once.
        for _ in range(3 if is_ours else 1):
            collections.deque(self.loader, maxlen=0)
        (worker,) = set(multiprocessing.active_children()) - set(others)
        self.worker = psutil.Process(worker.pid)

    def __call__(self, clock: Clock) -> Iterator[None]:
        before, sent = sum(self.worker.cpu_times()[:2]), 0
        with clock.stage(PREPROCESSOR):
            for batch in self.loader:
                sent += _pixel_bytes(peek(batch, 'inputs'))
                self.runner.model.data_preprocessor(batch, True)
        clock.seconds[WORKER] = sum(self.worker.cpu_times()[:2]) - before
        clock.images, self.travelled = self.images, sent / self.images
        yield


def _cpu_epoch(runner: Any, images: int) -> Epoch:
    """An epoch as a model on the CPU gets it from two workers, for the wall clock."""
    loader = _loader(runner, images, workers=2, most=8)

    def epoch(clock: Clock) -> Iterator[None]:
        for batch in loader:
            runner.model.data_preprocessor(batch, True)
        clock.images = images
        yield

    return epoch


def _pixel_bytes(inputs: Any) -> int:
    if isinstance(inputs, list):
        return sum(image.nbytes for image in inputs)
    return int(inputs.sources.starts[-1])


def _measured(name: str, data: Path, rounds: int) -> tuple[str, ...]:
    """Print a row's stages, and return its line of the summary."""
    row = _ROWS[name]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if row.size is None:
            link_fundus(data / 'fundus', folder)
        else:
            write_collages(data / 'flowers', folder, _FILES, row.size)
        routes = config_routes(zoo_recipe(row.recipe, folder), 'train')
        epochs = {key: _WorkerEpoch(stack, routes[key], row.images) for key in (STOCK, OURS)}
        results = compare(epochs, rounds)
        print(f'\nFrom file to the model, {name}\n{stage_table(results)}', flush=True)
        stock, ours, on_cpu = results[STOCK], results[OURS], ''
        if row.target is not None:
            walls = compare(
                {k: _cpu_epoch(e.runner, row.images) for k, e in epochs.items()}, rounds
            )
            on_cpu = _judged(walls[STOCK].wall / walls[OURS].wall, 1)
    in_workers = _judged(stock.stages[WORKER] / ours.stages[WORKER], row.target)
    travelled = (f'{epoch.travelled / 1e6:.2f}' for epoch in epochs.values())
    return name, in_workers, f'{stock.cpu / ours.cpu:.2f}', on_cpu, *travelled


def _judged(ratio: float, target: float | None) -> str:
    if target is None:
        return f'{ratio:.2f}'
    return f'{ratio:.2f} (>= {target}: {"met" if ratio >= target else "MISSED"})'


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/ and fundus/')
    parser.add_argument('--rounds', type=positive, default=2)
    parser.add_argument('--only', nargs='+', choices=_ROWS, default=_ROWS, metavar='ROW')
    args = parser.parse_args(arguments)
    print(machine(), flush=True)
    lines = [_measured(name, args.data, args.rounds) for name in args.only]
    print(f'\n{log.table(_HEADER, lines)}')


if __name__ == '__main__':
    main()
