"""`make bench-zoos`: the CPU time of mmseg's and mmdet's recipes, in the workers and in all."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mmgpuaug import log
from mmgpuaug.bench.report import machine, stage_table
from mmgpuaug.bench.routes import ON_DEVICE, OURS, STOCK, config_routes
from mmgpuaug.bench.stages import WORKER, StagedEpoch
from mmgpuaug.bench.timing import compare
from mmgpuaug.cli.common import positive

from .zoo_recipes import write_collages, zoo_recipe

# How many times less than stock's the workers' time is to be.
_WORKER_CUTS = {'ADE20K': 3, 'Mask R-CNN': 5, 'YOLOX': 3, 'RTMDet': 8}
_IMAGES = 64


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
            write_collages(args.data / 'flowers', folder, _IMAGES, size)
            cfg = zoo_recipe(name, folder)
            routes, batches = (
                config_routes(cfg, 'train'),
                _IMAGES // cfg.train_dataloader.batch_size,
            )
            routes.pop(ON_DEVICE, None)
            epochs = {key: StagedEpoch(stack, one, 'train', batches) for key, one in routes.items()}
            results = compare(dict(epochs), args.rounds)
        print(f'\nFrom file to the model, {name}\n{stage_table(results)}', flush=True)
        stock, ours = results[STOCK], results[OURS]
        cut = stock.stages[WORKER] / ours.stages[WORKER]
        verdict = 'met' if cut >= bound else 'MISSED'
        rows.append((name, f'{cut:.2f}', f'>= {bound}', verdict, f'{stock.cpu / ours.cpu:.2f}'))
    print(f'\n{log.table(("stock / ours", "in the workers", "target", "", "in all"), rows)}')


if __name__ == '__main__':
    main()
