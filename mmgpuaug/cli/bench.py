"""Time stock against mmgpuaug on a config and its own data: real training, then each stage."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ..bench.cores import limited_cores
from ..bench.report import machine, plot, speed_table, stage_table
from ..bench.routes import config_routes, crop_steps
from ..bench.stages import StagedEpoch
from ..bench.timing import compare
from ..bench.training import speeds, with_model_alone
from .common import config_parser, load_config, positive


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('bench', __doc__)
    parser.add_argument('--phase', choices=('train', 'val', 'test'), default='train')
    parser.add_argument(
        '--batches', type=positive, default=10, help='in each round; two a worker at least'
    )
    parser.add_argument('--rounds', type=positive, default=3)
    parser.add_argument('--cores', type=positive, help='use this many cores, and as many workers')
    parser.add_argument('-o', '--out', type=Path, default=Path('bench.png'), help='the plot')
    args = parser.parse_args(arguments)
    cfg, phase = load_config(args), args.phase
    with limited_cores(args.cores), contextlib.ExitStack() as stack:
        routes = config_routes(cfg, phase, args.cores)
        rates = speeds(with_model_alone(routes), phase, args.batches, args.rounds)
        print(machine(), speed_table(rates, phase), sep='\n\n', flush=True)
        epochs = {
            name: StagedEpoch(stack, one, phase, args.batches) for name, one in routes.items()
        }
        stages = compare(epochs, args.rounds)
    print(f'\n{stage_table(stages)}')
    if any(crop.get('cache', True) for crop in crop_steps(cfg[f'{phase}_dataloader'])):
        print(
            '\nCached crop boxes are used, as from the second epoch. cache=False times the first.'
        )
    title = Path(args.config).stem
    plot({title: rates}, {title: stages}, args.out)
    print(f'\nWrote {args.out}')
