"""`make bench-zoos`: the CPU time of mmseg's and mmdet's recipes, in the workers and in all."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from mmgpuaug import log
from mmgpuaug.bench.report import machine, stage_table
from mmgpuaug.bench.routes import OURS, STOCK, Route, config_routes
from mmgpuaug.bench.sampling import batches_of
from mmgpuaug.bench.stages import PREPROCESSOR, WORKER
from mmgpuaug.bench.timing import Clock, compare
from mmgpuaug.cli.common import positive
from mmgpuaug.engine.inspection import loader_of, quiet_runner

from .zoo_recipes import write_collages, zoo_recipe

# How many times less than stock's the workers' time is to be.
_WORKER_CUTS = {'ADE20K': 3, 'Mask R-CNN': 5, 'YOLOX': 3, 'RTMDet': 8}
_FILES, _IMAGES = 64, 192


class _WorkerEpoch:
    """An epoch through one real worker, since sending large masks is a part of its work."""

    def __init__(self, stack: contextlib.ExitStack, route: Route) -> None:
        route = route.with_options(prefetch=False)
        runner = stack.enter_context(quiet_runner(route.cfg, route.runner_class))
        size = runner.cfg.train_dataloader.batch_size
        changes = dict(batches_of(size, _IMAGES // size), num_workers=1, persistent_workers=True)
        self.loader = loader_of(runner, 'train', **changes)
        self.preprocessor, others = (
            runner.model.data_preprocessor,
            multiprocessing.active_children(),
        )
        list(self.loader)
        (worker,) = set(multiprocessing.active_children()) - set(others)
        self.worker = psutil.Process(worker.pid)

    def __call__(self, clock: Clock) -> Iterator[None]:
        before = sum(self.worker.cpu_times()[:2])
        with clock.stage(PREPROCESSOR):
            for batch in self.loader:
                self.preprocessor(batch, True)
        clock.seconds[WORKER] = sum(self.worker.cpu_times()[:2]) - before
        clock.images = _IMAGES
        yield


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/')
    parser.add_argument('--rounds', type=positive, default=3)
    args, rows = parser.parse_args(arguments), []
    print(machine(), flush=True)
    for name, bound in _WORKER_CUTS.items():
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            size = (684, 512) if name == 'ADE20K' else (640, 480)
            write_collages(args.data / 'flowers', folder, _FILES, size)
            routes = config_routes(zoo_recipe(name, folder), 'train')
            results = compare(
                {key: _WorkerEpoch(stack, routes[key]) for key in (STOCK, OURS)}, args.rounds
            )
        print(f'\nFrom file to the model, {name}\n{stage_table(results)}', flush=True)
        stock, ours = results[STOCK], results[OURS]
        cut = stock.stages[WORKER] / ours.stages[WORKER]
        verdict = 'met' if cut >= bound else 'MISSED'
        rows.append((name, f'{cut:.2f}', f'>= {bound}', verdict, f'{stock.cpu / ours.cpu:.2f}'))
    print(f'\n{log.table(("stock / ours", "in the workers", "target", "", "in all"), rows)}')


if __name__ == '__main__':
    main()
