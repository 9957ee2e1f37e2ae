"""Time stock against mmgpuaug on a config and its own data, from file to normalised batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ..bench.report import machine, plot, stage_table
from ..bench.routes import config_routes
from ..bench.timing import compare
from .common import config_parser, load_config, positive


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('bench', __doc__)
    parser.add_argument('--phase', choices=('train', 'val', 'test'), default='train')
    parser.add_argument('--batches', type=positive, default=5, help='in each round')
    parser.add_argument('--rounds', type=positive, default=3)
    parser.add_argument(
        '--model', action='store_true', help="include the model's step in the images a second"
    )
    parser.add_argument('-o', '--out', type=Path, default=Path('bench.png'), help='the plot')
    args = parser.parse_args(arguments)
    with contextlib.ExitStack() as stack:
        routes = config_routes(stack, load_config(args), args.phase, args.batches)
        results = compare(routes, args.rounds)
        rates = {name: route.throughput(args.rounds, args.model) for name, route in routes.items()}
    print(machine(), stage_table(results, rates), sep='\n\n')
    if any(crop.cache for crop in getattr(routes['mmgpuaug'].preprocessor, 'crops', ())):
        print(
            '\nCached crop boxes are used, as from the second epoch. cache=False times the first.'
        )
    plot({Path(args.config).stem: results}, args.out)
    print(f'\nWrote {args.out}')
