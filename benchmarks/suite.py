"""`make bench`: real training by each route, the costs behind it, and each target's figure."""

from __future__ import annotations

import argparse
import contextlib
import operator
import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from mmgpuaug import log
from mmgpuaug.bench.cores import limited_cores
from mmgpuaug.bench.report import machine, plot, speed_table, stage_table
from mmgpuaug.bench.routes import CACHED, ON_DEVICE, OURS, STOCK, config_routes
from mmgpuaug.bench.stages import WORKER, StagedEpoch
from mmgpuaug.bench.stopwatch import Speed
from mmgpuaug.bench.timing import Result, compare
from mmgpuaug.cli.common import positive
from mmgpuaug.errors import UsageError
from mmgpuaug.files import nvcodec
from mmgpuaug.tuning.limits import Limits

from . import cache, plain, remote
from .crops import BOXES_ONLY, DECODING, LATER, Fundus
from .decoder import handing_over
from .guards import guard_share
from .host import BATCH_SIZE, host_work, small_image_steps
from .peers import peer_routes
from .recipes import RECIPES, SELF_SUPERVISED, recipe, views_recipe, write_like_imagenet
from .resume import ITERATION, seconds_to_start
from .scaling import scaling
from .training import training_speeds

SECTIONS = (
    'training', 'host', 'decoder', 'small', 'stages', 'cache', 'remote', 'views', 'plain',
    'scaling', 'crops', 'guards', 'resume',
)  # fmt: skip
_MALLOC_VARIABLES = ('MALLOC_MMAP_THRESHOLD_', 'MALLOC_TRIM_THRESHOLD_')
_SPEED_UPS = {
    'light': {STOCK: 2, 'DALI': 1.4},
    'heavy': {STOCK: 2.5, 'DALI': 1.5, 'torchvision v2': 1.4, 'kornia': 4},
}
_WORKER_CUTS = {OURS: 3.5, ON_DEVICE: 15}
_HOLDS = {'>=': operator.ge, '<=': operator.le}


class Suite:
    """Each of SECTIONS is a method, which prints its tables and adds its targets."""

    def __init__(self, data: Path, rounds: int, scratch: Path) -> None:
        self.flowers, self.fundus, self.rounds = data / 'flowers', data / 'fundus', rounds
        self._scratch = scratch
        self.targets: list[tuple[str, str, str, str]] = []
        self.rates: dict[str, dict[str, Speed]] = {}
        self.stage_times: dict[str, dict[str, Result]] = {}

    @cached_property
    def photographs(self) -> Path:
        """Files like ImageNet's."""
        write_like_imagenet(self.flowers, self._scratch)
        return self._scratch

    def target(self, name: str, value: float, sign: str, bound: float) -> None:
        verdict = 'met' if _HOLDS[sign](value, bound) else 'MISSED'
        self.targets.append((name, f'{value:.2f}', f'{sign} {bound}', verdict))

    def training(self) -> None:
        for title, speeds in training_speeds(self.photographs, self.rounds):
            self.rates[title] = speeds
            _show(title, speed_table(speeds))
            self.target(f'{title}: ours / stock', speeds[OURS].rate / speeds[STOCK].rate, '>=', 1)

    def host(self) -> None:
        if not find_spec('triton'):
            print('\nThe host section is left out: it needs Triton, though no GPU.')
            return
        for name in RECIPES:
            results = host_work(name, self.flowers, self.rounds)
            rows = [
                (route, *(f'{BATCH_SIZE * ms:.2f}' for ms in (*one.stages.values(), one.cpu)))
                for route, one in results.items()
            ]
            header = (f'CPU ms a batch of {BATCH_SIZE}', *results[STOCK].stages, 'total')
            title = f'The training process without kernels and upload, {name} recipe'
            _show(title, log.table(header, rows))
            ratio = results[OURS].cpu / results[STOCK].cpu
            self.target(f'{name}, in the training process: ours / stock', ratio, '<=', 0.25)

    def decoder(self) -> None:
        if nvcodec.library() is None:
            print(f'\nThe decoder section is left out: {nvcodec.INSTALL}')
            return
        for name, ms in handing_over(self.photographs, self.rounds).items():
            self.target(f'CPU ms to hand {BATCH_SIZE} JPEGs {name}', ms, '<=', 3)

    def small(self) -> None:
        speeds = small_image_steps(self.flowers, self.rounds)
        _show(f'Images of 8 x 8 and an idle backbone, batch {BATCH_SIZE}', speed_table(speeds))
        ratio = speeds[OURS].process_cpu / speeds[STOCK].process_cpu
        self.target('8 x 8, a step in the training process: ours / stock', ratio, '<=', 0.7)

    def stages(self) -> None:
        for name, bounds in _SPEED_UPS.items():
            title = f'From file to normalised batch, {name} recipe'
            results = self.stage_times[title] = self._stage_times(name, self.flowers)
            _show(title, stage_table(results))
            for other, bound in bounds.items():
                if other in results:
                    ratio = results[other].cpu / results[OURS].cpu
                    self.target(f'{name}: {other} / ours', ratio, '>=', bound)
                else:
                    print(f'{other} is not installed: pip install -r requirements/peers.txt')
            for route, bound in _WORKER_CUTS.items():
                if name == 'heavy' and route in results:
                    ratio = results[STOCK].stages[WORKER] / results[route].stages[WORKER]
                    self.target(f'heavy, in the workers: stock / {route}', ratio, '>=', bound)
        results = self._stage_times('light', self.photographs)
        _show("The light recipe on 4:2:0 photographs of ImageNet's size", stage_table(results))

    def cache(self) -> None:
        for phase, bound in (('train', 5), ('val', 10)):
            results = cache.cache_epochs(self.flowers, self._scratch, phase, self.rounds)
            _show(f'The image cache, light recipe, {phase}', stage_table(results))
            cpu = {route: result.cpu for route, result in results.items()}
            self.target(
                f'{phase}, a later epoch: stock / ours', cpu[STOCK] / cpu[CACHED], '>=', bound
            )
            ratio = cpu[cache.FROM_FOLDER] / cpu[CACHED]
            self.target(f'{phase}: from cache_dir / from memory', ratio, '<=', 1.3)
            ratio = max(cpu[part] for part in cache.PARTS) / cpu[OURS]
            self.target(f'{phase}: the slowest size of cache / none', ratio, '<=', 1.05)
        seconds, growth = cache.many_entries(self._scratch)
        self.target(f'seconds to open {cache.ENTRIES:,} entries', seconds, '<=', 2)
        self.target('MiB that a worker gains by reading them', growth / 2**20, '<=', 1)

    def _stage_times(self, name: str, folder: Path) -> dict[str, Result]:
        with contextlib.ExitStack() as stack:
            routes = config_routes(recipe(name, folder), 'train')
            epochs = {key: StagedEpoch(stack, one, 'train', 2) for key, one in routes.items()}
            loader, device = epochs[STOCK].loader, epochs[STOCK].preprocessor.device
            info = loader.dataset.get_data_info
            paths = [[info(i)['img_path'] for i in batch] for batch in loader.batch_sampler]
            return compare({**epochs, **peer_routes(paths, name == 'heavy', device)}, self.rounds)

    def remote(self) -> None:
        rates = remote.remote_rates(self.flowers, self._scratch, self.rounds)
        rows = [(route, f'{rate:.0f}') for route, rate in rates.items()]
        _show('Files over HTTP, 20 ms each, with 2 workers', log.table(('', 'images/s'), rows))
        ratio = rates[remote.FIRST] / rates[remote.STOCK]
        self.target('over HTTP, the first epoch: ours / stock', ratio, '>=', 4)
        ratio = rates[remote.LATER] / rates[remote.LOCAL]
        self.target('a later epoch: over HTTP / from local files', ratio, '>=', 0.95)

    def views(self) -> None:
        for name in SELF_SUPERVISED:
            routes = config_routes(views_recipe(name, self.flowers), 'train')
            routes.pop(ON_DEVICE, None)
            with contextlib.ExitStack() as stack:
                epochs = {key: StagedEpoch(stack, one, 'train', 2) for key, one in routes.items()}
                results = compare(dict(epochs), self.rounds)
            _show(f'From file to normalised views, {name}', stage_table(results))
            stock, ours = results[STOCK], results[OURS]
            self.target(f'{name}: stock / ours', stock.cpu / ours.cpu, '>=', 2.5)
            ratio = stock.stages[WORKER] / ours.stages[WORKER]
            self.target(f'{name}, in the workers: stock / ours', ratio, '>=', 8)

    def plain(self) -> None:
        speeds = plain.loader_speeds(self.flowers / 'train', 2, self.rounds)
        for title, routes in speeds.items():
            _show(f'Plain PyTorch with 2 workers, {title}', plain.table(routes))
        for name, ratio, least in plain.targets(speeds):
            self.target(name, ratio, '>=', least)

    def scaling(self) -> None:
        for name in RECIPES:
            ratios = scaling(name, self.flowers, 2 * self.rounds + 1)
            if Limits.read().cores > 1:
                title = f'{name}: two threads / one (two processes: {ratios["ceiling"]:.2f})'
                self.target(title, ratios['threads'], '>=', 1.6)
            for what in ('time', 'memory'):
                self.target(f'{name}: {what} at 10 times the batch', ratios[what], '<=', 10)

    def crops(self) -> None:
        fundus = Fundus(self.fundus, self.flowers, min(self.rounds, 2))
        _show('The fundus job, with a small classifier', speed_table(fundus.training()))
        epochs = fundus.crop_epochs()
        _show('Fundus photographs, from file to normalised batch', stage_table(epochs))
        for route, bound in ((LATER, 20), (BOXES_ONLY, 3)):
            ratio = epochs[DECODING].cpu / epochs[route].cpu
            self.target(f'decoding and one resize / {route}', ratio, '>=', bound)
        epochs = fundus.padding()
        _show('Fundus photographs, padded to a square and resized', stage_table(epochs))
        self.target('padding: stock / ours', epochs[STOCK].cpu / epochs[OURS].cpu, '>=', 1)

    def guards(self) -> None:
        spent, total = guard_share(recipe('light', self.flowers))
        self.target(f'guards, % of a {total:.0f} s epoch', 100 * spent / total, '<=', 2)

    def resume(self) -> None:
        for sampler in ('InfiniteSampler', 'DefaultSampler'):
            fresh, resumed = seconds_to_start(recipe('light', self.flowers), sampler)
            name = f'{sampler}: seconds more to resume at iteration {ITERATION} than to start'
            self.target(name, resumed - fresh, '<=', 5)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/ and fundus/')
    parser.add_argument('--rounds', type=positive, default=3)
    parser.add_argument('--cores', type=positive, help='use this many cores, and as many workers')
    parser.add_argument(
        '--only', type=_sections, default=SECTIONS, help=f'some of {",".join(SECTIONS)}'
    )
    parser.add_argument('--out', type=Path, default=Path('work_dirs/bench.png'))
    args = parser.parse_args(arguments)
    if not (args.data / 'flowers/train').is_dir():
        parser.error(f'{args.data} has no flowers/train. docs/development.md describes the data.')
    try:
        with limited_cores(args.cores), tempfile.TemporaryDirectory() as scratch:
            suite = Suite(args.data, args.rounds, Path(scratch))
            print(machine(), _malloc_settings(), sep='\n', flush=True)
            for section in args.only:
                getattr(suite, section)()
    except UsageError as error:
        parser.error(str(error))
    if suite.targets:
        _show('Targets', log.table(('ratio', 'measured', 'target', ''), suite.targets))
    if suite.rates or suite.stage_times:
        plot(suite.rates, suite.stage_times, args.out)
        print(f'\nWrote {args.out}')


def _sections(text: str) -> list[str]:
    names = text.split(',')
    if not set(names) <= set(SECTIONS):
        raise argparse.ArgumentTypeError(f'{text!r} must list some of {",".join(SECTIONS)}')
    return names


def _malloc_settings() -> str:
    found = ', '.join(f'{name}={os.environ.get(name, "(not set)")}' for name in _MALLOC_VARIABLES)
    if all(name in os.environ for name in _MALLOC_VARIABLES):
        return found
    return f"{found}. Page faults may double some of stock's times; `make bench` sets both."


def _show(title: str, table: str) -> None:
    print(f'\n{title}\n{table}', flush=True)
