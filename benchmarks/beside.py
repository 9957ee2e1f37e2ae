"""`make bench-beside`: this checkout's CPU times beside a release's, in turns, a batch each."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import operator
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from mmgpuaug import log
from mmgpuaug.bench.report import machine
from mmgpuaug.bench.stages import WORKER
from mmgpuaug.cli.common import positive

from . import cases
from .cases import HEAVY, LIGHT, Case

SECTIONS = ('classifiers', 'views', 'host', 'zoos')
_ROOT, _ALL = Path(__file__).resolve().parents[1], 'in all'
_HOLDS = {'>=': operator.ge, '<=': operator.le}
Times = dict[str, float]


@contextlib.contextmanager
def _process_in(checkout: Path) -> Iterator[Connection]:
    here, there = multiprocessing.Pipe()
    command = [sys.executable, cases.__file__, str(there.fileno())]
    options = dict(cwd=checkout, pass_fds=[there.fileno()], stdout=subprocess.DEVNULL)
    with subprocess.Popen(command, **options), here:  # type: ignore[call-overload]
        there.close()
        yield here


class Beside:
    """Each of SECTIONS is a method, which prints its tables and adds its targets."""

    def __init__(self, ours: Connection, theirs: Connection, flowers: Path, rounds: int) -> None:
        self.ours, self.theirs, self.flowers, self.rounds = ours, theirs, flowers, rounds
        self.targets: list[tuple[str, ...]] = []

    def classifiers(self) -> None:
        for name, gain in ((LIGHT, 2), (HEAVY, 2.5)):
            forms: dict[str, str | int] = {
                'stock': 'stock',
                'label step first': 1,
                'label step last': -1,
            }
            more = {key: Case(name, form=form) for key, form in forms.items()}
            t = self._times(f'From file to batch, {name} recipe', Case(name), more)
            extra = t['ours'][WORKER] - t['release'][WORKER]
            self._target(f'{name}, in the workers: ms an image over the release', extra, '<=', 0.15)
            self._target(f'{name}: stock / ours', t['stock'][_ALL] / t['ours'][_ALL], '>=', gain)
            for key in list(forms)[1:]:
                self._target(f'{name}: {key} / ours', t[key][_ALL] / t['ours'][_ALL], '<=', 1.1)

    def views(self) -> None:
        for name in ('SimCLR', 'SwAV'):
            more = dict(stock=Case(name, form='stock'))
            t = self._times(f'From file to views, {name}', Case(name), more)
            cut = t['stock'][WORKER] / t['ours'][WORKER]
            self._target(f'{name}, in the workers: stock / ours', cut, '>=', 8)

    def host(self) -> None:
        for name in (LIGHT, HEAVY):
            t = self._times(f'The training process, {name} recipe', Case(name, 'host'))
            ratio = t['ours'][_ALL] / t['release'][_ALL]
            self._target(f'{name}, in the training process: ours / release', ratio, '<=', 1)
            t = self._times('The same with pipelines=', Case(name, 'host', 'explicit'))
            extra = t['ours'][_ALL] - t['release'][_ALL]
            self._target(f'{name}, with pipelines=: ms an image over the release', extra, '<=', 0.1)

    def zoos(self) -> None:
        from .zoo_recipes import write_collages

        for name in ('ADE20K', 'Mask R-CNN', 'YOLOX', 'RTMDet'):
            with tempfile.TemporaryDirectory() as folder:
                size = (684, 512) if name == 'ADE20K' else (640, 480)
                write_collages(self.flowers, Path(folder), 64, size)
                t = self._times(name, Case(name, 'zoo'), folder=Path(folder), turns=1)
            ratio = t['ours'][WORKER] / t['release'][WORKER]
            self._target(f'{name}, in the workers: ours / release', ratio, '<=', 1)

    def _times(
        self,
        title: str,
        case: Case,
        more: Mapping[str, Case] | None = None,
        folder: Path | None = None,
        turns: int = 2,
    ) -> dict[str, Times]:
        """Median CPU milliseconds an image, after a round that warms up."""
        asked = {'release': (self.theirs, case), 'ours': (self.ours, case)}
        asked.update({key: (self.ours, one) for key, one in (more or {}).items()})
        found: dict[str, list[Times]] = {key: [] for key in asked}
        for _ in range(turns * (self.rounds + 1)):
            for key, (process, one) in asked.items():
                process.send((tuple(one), folder or self.flowers, self.rounds))
                stages = process.recv()
                found[key].append({**stages, _ALL: sum(stages.values())})
        for process in (self.ours, self.theirs):
            process.send(None)
        stages = list(found['ours'][0])
        times = {
            key: {stage: median(run[stage] for run in runs[turns:]) for stage in stages}
            for key, runs in found.items()
        }
        rows = [(key, *(f'{ms:.3f}' for ms in one.values())) for key, one in times.items()]
        print(f'\n{title}\n{log.table(("CPU ms an image", *stages), rows)}', flush=True)
        return times

    def _target(self, name: str, value: float, sign: str, bound: float) -> None:
        verdict = 'met' if _HOLDS[sign](value, bound) else 'MISSED'
        self.targets.append((name, f'{value:.2f}', f'{sign} {bound}', verdict))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/')
    parser.add_argument('revision', help="the release's commit")
    parser.add_argument('--rounds', type=positive, default=10)
    parser.add_argument('--only', nargs='+', choices=SECTIONS, default=SECTIONS[:-1])
    args = parser.parse_args(arguments)
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(['git', 'archive', args.revision], cwd=_ROOT)
        subprocess.run(['tar', '-x', '-C', release], input=archive, check=True)
        with _process_in(_ROOT) as ours, _process_in(Path(release)) as theirs:
            beside = Beside(ours, theirs, args.data.resolve() / 'flowers', args.rounds)
            for section in args.only:
                getattr(beside, section)()
    print(f'\n{log.table(("figure", "measured", "target", ""), beside.targets)}')


if __name__ == '__main__':
    main()
