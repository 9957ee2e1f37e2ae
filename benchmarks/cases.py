"""Times cases for ``beside.py``, a batch whenever it asks.

It runs in the checkout that is the working folder, so it uses only what every release has.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

LIGHT, HEAVY = 'light', 'heavy'


class Case(NamedTuple):
    """A recipe, and what is timed of it.

    Attributes:
        where: ``'here'``: all in one process. ``'host'``: the training process without kernels.
            ``'zoo'``: a real worker, on the collages in the folder.
        form: ``'stock'``, ``'typed'``, ``'explicit'``, or the place of a step that edits the label.
    """

    recipe: str
    where: str = 'here'
    form: str | int = 'typed'


class EditsTheLabel:
    def __call__(self, results: dict) -> dict:
        results['gt_label'] = 4 - results['gt_label']
        return results


def _epoch(stack: contextlib.ExitStack, case: Case, folder: Path, rounds: int) -> Any:
    from mmengine.registry import TRANSFORMS

    import mmgpuaug
    from benchmarks import host, recipes
    from mmgpuaug.bench.routes import OURS, STOCK, config_routes
    from mmgpuaug.bench.stages import StagedEpoch

    key = STOCK if case.form == 'stock' else OURS
    if case.where == 'zoo':
        from benchmarks import zoo_recipes, zoos

        cfg = zoo_recipes.zoo_recipe(case.recipe, folder)
        return zoos._WorkerEpoch(stack, config_routes(cfg, 'train')[key])
    make = recipes.recipe if case.recipe in recipes.RECIPES else recipes.views_recipe
    cfg = make(case.recipe, folder)
    cfg.randomness = dict(seed=0)  # so that a turn has the same files in every case
    if isinstance(case.form, int):
        TRANSFORMS.register_module(module=EditsTheLabel, force=True)
        step = dict(type=EditsTheLabel.__name__)
        cfg.train_dataloader.dataset.pipeline.insert(case.form, step)
    cfg = mmgpuaug.offload(cfg) if case.form == 'explicit' else cfg
    route = config_routes(cfg, 'train', workers=1)[key]
    if case.where == 'here':
        return StagedEpoch(stack, route, 'train', 2 * (rounds + 1))  # one pass, as in an epoch
    stack.enter_context(host._launches_left_out())
    route = route.with_options(kernels='triton', decode='worker')
    return stack.enter_context(host._from_a_worker(route, False, host.BATCH_SIZE, rounds))


def serve(connection: Connection) -> None:
    """For each case that is sent, run a batch and send its times. None ends the open cases."""
    from mmgpuaug.bench.timing import Clock, threads

    epochs: dict[tuple, Any] = {}
    running: dict[tuple, tuple[Any, Iterator]] = {}
    with contextlib.ExitStack() as stack, threads(1), contextlib.suppress(EOFError):
        while True:
            order = connection.recv()
            if order is None:
                epochs, running = {}, {}
                stack.close()
                continue
            case = order[0]
            if case not in epochs:
                epochs[case] = _epoch(stack, Case(*case), *order[1:])
                gc.collect()
                gc.freeze()
            if case not in running or next(running[case][1], False) is False:
                clock = Clock()
                running[case] = clock, epochs[case](clock)
                next(running[case][1])
            clock = running[case][0]
            connection.send({k: 1e3 * one / clock.images for k, one in clock.seconds.items()})
            clock.seconds.clear()
            clock.images = 0


if __name__ == '__main__':
    sys.path[0] = str(Path.cwd())
    serve(Connection(int(sys.argv[1])))
