"""`make bench`: both recipes against stock and the peers, then each target beside its figure."""

from __future__ import annotations

import argparse
import contextlib
import operator
from collections.abc import Sequence
from pathlib import Path

from mmgpuaug import log
from mmgpuaug.bench.report import machine, plot, stage_table
from mmgpuaug.bench.routes import WORKER, config_routes
from mmgpuaug.bench.timing import Result, compare

from . import costs
from .peers import peer_routes
from .recipes import RECIPES, recipe

_SPEED_UPS = {
    'light': {'stock': 2, 'DALI': 1.3},
    'heavy': {'stock': 2.5, 'DALI': 1.5, 'torchvision v2': 1.4, 'kornia': 4},
}
_WORKER_CUTS = {'mmgpuaug': 3.5, "mmgpuaug, decode='device'": 15}
Target = tuple[str, float, str, float]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/ and fundus/')
    parser.add_argument('--rounds', type=int, default=7)
    parser.add_argument('--out', type=Path, default=Path('work_dirs/bench.png'))
    args = parser.parse_args(arguments)
    flowers = args.data / 'flowers'
    if not (flowers / 'train').is_dir():
        parser.error(f'{flowers}/train is no folder. docs/development.md describes the data.')
    print(machine())
    targets: list[Target] = []
    results = {name: _recipe(name, flowers, args.rounds, targets) for name in RECIPES}
    plot(results, args.out)

    epochs = costs.crop_epochs(args.data / 'fundus', flowers, min(args.rounds, 3))
    print(f'\nFundus photographs\n{stage_table(epochs, {})}')
    cached = epochs['CropBySeg, cached'].cpu / epochs['decoding alone (stock)'].cpu
    targets.append(('cached CropBySeg epoch / decoding alone', cached, '<=', 1.2))
    spent, total = costs.guard_share(recipe('light', flowers))
    targets.append((f'guards, % of a {total:.0f} s run', 100 * spent / total, '<=', 2))

    holds = {'>=': operator.ge, '<=': operator.le}
    rows = [
        (name, f'{value:.2f}', f'{sign} {bound}', 'met' if holds[sign](value, bound) else 'MISSED')
        for name, value, sign, bound in targets
    ]
    print(f'\n{log.table(("ratio", "measured", "target", ""), rows)}\n\nWrote {args.out}')


def _recipe(name: str, flowers: Path, rounds: int, targets: list[Target]) -> dict[str, Result]:
    with contextlib.ExitStack() as stack:
        routes = config_routes(stack, recipe(name, flowers), 'train', batches=6)
        ours = routes['mmgpuaug']
        info = ours.loader.dataset.get_data_info
        paths = [[info(i)['img_path'] for i in batch] for batch in ours.indices]
        peers = peer_routes(paths, name == 'heavy', ours.preprocessor.device)
        results = compare({**routes, **peers}, rounds)
        rates = {key: route.throughput(rounds) for key, route in routes.items()}
        print(f'\n{name.capitalize()} recipe\n{stage_table(results, rates)}')

        for other, bound in _SPEED_UPS[name].items():
            if other in results:
                ratio = results[other].cpu / results['mmgpuaug'].cpu
                targets.append((f'{name}: {other} / ours', ratio, '>=', bound))
            else:
                print(f'{other} is not installed: pip install -r requirements/peers.txt')
        work = costs.python_work(routes['stock'], ours)
        title = f'{name}: Python work, {work["ours"]:.2f} ms / stock {work["stock"]:.2f} ms'
        targets.append((title, work['ours'] / work['stock'], '<=', 2))
        if name == 'heavy':
            for route in (route for route in _WORKER_CUTS if route in results):
                ratio = results['stock'].stages[WORKER] / results[route].stages[WORKER]
                targets.append(
                    (f'heavy, in the workers: stock / {route}', ratio, '>=', _WORKER_CUTS[route])
                )
        ratios = costs.scaling(ours)
        title = f'{name}: two threads / one (two processes: {ratios["ceiling"]:.2f})'
        targets.append((title, ratios['threads'], '>=', 1.6))
        for what in ('time', 'memory'):
            targets.append((f'{name}: {what} at 10 times the batch', ratios[what], '<=', 10))
    return results
