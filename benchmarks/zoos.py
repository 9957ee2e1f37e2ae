"""`make bench-zoos`: the CPU time of mmseg's and mmdet's recipes, in the workers and in all."""

from __future__ import annotations

import argparse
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
from mmgpuaug.bench.timing import Clock, compare
from mmgpuaug.cli.common import positive
from mmgpuaug.engine.inspection import loader_of, quiet_runner
from mmgpuaug.lazy import peek

from .zoo_recipes import link_fundus, write_collages, zoo_recipe

_FILES = 48


class _Row(NamedTuple):
    """One recipe on one set of images.

    Attributes:
        size: That of its collages, or None for the fundus photographs.
        target: How many times less than stock's the workers' time is to be.
        images: In an epoch. With these, all rows together take about three minutes.
    """

    recipe: str
    size: tuple[int, int] | None
    target: float | None
    images: int


_ROWS = {
    'ADE20K': _Row('ADE20K', (684, 512), 4, 96),
    'Mask R-CNN': _Row('Mask R-CNN', (640, 480), 6, 96),
    'CopyPaste': _Row('CopyPaste', (640, 480), 3, 24),
    'YOLOX': _Row('YOLOX', (640, 480), 5, 64),
    'RTMDet': _Row('RTMDet', (640, 480), 10, 96),
    'RTMDet, 12 MP': _Row('RTMDet', None, None, 16),
}


class _WorkerEpoch:
    """An epoch through one real worker, since sending large masks is a part of its work.

    Attributes:
        travelled: The bytes of pixels that left the worker for an image, in the last epoch.
    """

    def __init__(self, stack: contextlib.ExitStack, route: Route, images: int = 192) -> None:
        route = route.with_options(prefetch=False)
        runner = stack.enter_context(quiet_runner(route.cfg, route.runner_class))
        size = min(runner.cfg.train_dataloader.batch_size, images)
        changes = dict(batches_of(size, images // size), num_workers=1, persistent_workers=True)
        self.loader = loader_of(runner, 'train', **changes)
        self.preprocessor = runner.model.data_preprocessor
        self.images, self.travelled = images // size * size, 0.0
        others = multiprocessing.active_children()
        list(self.loader)  # the worker starts, and a step's own cache fills
        (worker,) = set(multiprocessing.active_children()) - set(others)
        self.worker = psutil.Process(worker.pid)

    def __call__(self, clock: Clock) -> Iterator[None]:
        before, sent = sum(self.worker.cpu_times()[:2]), 0
        with clock.stage(PREPROCESSOR):
            for batch in self.loader:
                sent += _pixel_bytes(peek(batch, 'inputs'))
                self.preprocessor(batch, True)
        clock.seconds[WORKER] = sum(self.worker.cpu_times()[:2]) - before
        clock.images, self.travelled = self.images, sent / self.images
        yield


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
    stock, ours = results[STOCK], results[OURS]
    cut = stock.stages[WORKER] / ours.stages[WORKER]
    verdict = f'>= {row.target}, {"met" if cut >= row.target else "MISSED"}' if row.target else ''
    travelled = (f'{epoch.travelled / 1e6:.2f}' for epoch in epochs.values())
    return name, f'{cut:.2f}', verdict, f'{stock.cpu / ours.cpu:.2f}', *travelled


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/ and fundus/')
    parser.add_argument('--rounds', type=positive, default=3)
    parser.add_argument('--only', nargs='+', choices=_ROWS, default=_ROWS, metavar='ROW')
    args = parser.parse_args(arguments)
    print(machine(), flush=True)
    lines = [_measured(name, args.data, args.rounds) for name in args.only]
    header = ('stock / ours', 'in the workers', 'target', 'in all', "MB an image: stock's", 'ours')
    print(f'\n{log.table(header, lines)}')


if __name__ == '__main__':
    main()
