"""Run the tests, `verify` and the benchmark on this machine's GPU, and write one page."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .page import PLOT, page
from .processes import GRACE, ROOT, Outcome, Part, Verdict, run_together

# Each stage's share of the time, in the order in which they run. What one leaves goes to the rest.
_SETUP, _VERIFY, _BENCHMARK, _DRAWING, _TESTS = 40, 90, 75, 20, 120
_RECIPES = ('light', 'heavy')
_VERIFIED = {
    **{name: f'{name} recipe' for name in (*_RECIPES, 'fundus', 'mmdet')},
    'decoder': "light recipe, decode='device'",
}
_ONE_THREAD = dict(OMP_NUM_THREADS='1')  # for processes that run beside each other
_ZOOS_PYTHON = ROOT / '.venv-zoos/bin/python'
_MOST_TEST_PROCESSES = 4
# Folders of the tests' data that are not generated, and a word in the name of the test of each.
_REAL_FILES = dict(fundus='fundus', formats='every_format')


class Report:
    """Runs the stages, and writes the page anew after each, so that an interruption loses little.

    Attributes:
        scratch: Where the jobs leave their images, and their results as JSON.
    """

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.outcomes: list[Outcome] = []
        self._deadline = time.monotonic() + args.seconds
        self._shares = _SETUP + _VERIFY + (2 * len(_RECIPES) + 1) * _BENCHMARK + _DRAWING + _TESTS

    def run(self) -> None:
        given = ['--data', str(self.args.data)] if self.args.data else []
        images = self._job('Images', 'images', *given)
        self.stage(_SETUP, self._job('Versions', 'versions'), images)
        self.stage(_VERIFY, *map(self._verify, _VERIFIED))
        for cores in (None, self.args.few_cores):
            for recipe in _RECIPES:
                self._benchmark(recipe, cores)
        title = f'The plain PyTorch example, at most {self.args.few_cores} cores'
        arguments = '--title', title, '--cores', str(self.args.few_cores)
        self.stage(_BENCHMARK, self._job(title, 'example', *arguments))
        self.stage(_DRAWING, self._job('Plot', 'plot', '--out', str(self.args.out / PLOT)))
        self.stage(_TESTS, self._tests())

    def stage(self, share: int, *parts: Part) -> None:
        left = self._deadline - time.monotonic()
        limit, self._shares = left * share / self._shares - GRACE, self._shares - share
        print(f'Running {"; ".join(part.title for part in parts)}', flush=True)
        self._add(run_together(parts, limit))

    def _add(self, outcomes: Sequence[Outcome]) -> None:
        for one in outcomes:
            print(f'  {one.title}: {one.verdict.value} ({one.seconds:.0f} s)', flush=True)
        self.outcomes += outcomes
        has_plot = (self.args.out / PLOT).exists()
        text = page(self._lead(), self.outcomes, self._stored('speeds'), has_plot)
        (self.args.out / 'report.md').write_text(text, encoding='utf-8')

    def _stored(self, name: str) -> dict:
        """What a job has stored; nothing if it failed before that."""
        path = self.scratch / f'{name}.json'
        return json.loads(path.read_text()) if path.exists() else {}

    def _lead(self) -> str:
        machine = self._stored('machine')
        if not machine:
            return '**It is not known whether this machine has a GPU:** see "Versions".'
        if machine['cuda']:
            return 'This ran on a GPU, which "Versions" names.'
        return (
            '**torch finds no GPU here, so every part ran on the CPU**, with a tiny model and '
            'small batches. Nothing on this page says how a GPU behaves.'
        )

    def _job(self, title: str, *arguments: str, python: str = sys.executable) -> Part:
        return Part(title, [python, '-m', f'{__package__}.jobs', str(self.scratch), *arguments])

    def _verify(self, recipe: str) -> Part:
        elsewhere = recipe == 'mmdet' and not find_spec('mmdet') and _ZOOS_PYTHON.exists()
        python = str(_ZOOS_PYTHON) if elsewhere else sys.executable
        picture = self.args.out / f'verify-{recipe}.png'
        arguments = 'verify', '--recipe', recipe, '--out', str(picture)
        part = self._job(f'verify, {_VERIFIED[recipe]}', *arguments, python=python)
        return Part(part.title, part.command, _ONE_THREAD)

    def _benchmark(self, recipe: str, cores: int | None) -> None:
        title = f'Training, {recipe} recipe, {cores or "all"} cores'
        available = self._stored('machine').get('cores')
        if cores and available and available <= cores:
            self._shares -= _BENCHMARK
            reason = f'This machine has {available} core(s), so see the table for all cores.'
            self._add([Outcome(title, Verdict.MISSING, reason)])
            return
        arguments = ['train', '--recipe', recipe, '--title', title]
        self.stage(_BENCHMARK, self._job(title, *arguments, *['--cores', str(cores)] * bool(cores)))

    def _tests(self) -> Part:
        machine, data = self._stored('machine'), self.scratch / 'data'
        command = [sys.executable, '-m', 'pytest', '-q', '--tb=short', '-rfE', '-p', 'no:warnings']
        variables = dict(_ONE_THREAD, MMGPUAUG_DATA=str(data), CI='')
        if not machine.get('cuda'):  # every GPU test would be skipped, and so pass
            chosen = ['tests/kernels/test_primitives.py', '-m', 'not gpu', '-k', 'not interpreter']
            return Part("The kernels' tests, on the CPU", [*command, *chosen], variables)
        processes = min(machine['cores'], _MOST_TEST_PROCESSES)
        lacking = [w for folder, w in _REAL_FILES.items() if not (data / folder).is_dir()]
        chosen = ['-m', 'gpu', '-k', ' and '.join(f'not {word}' for word in lacking)]
        return Part('The GPU tests', [*command, *chosen, '-n', str(processes)], variables)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser('python -m benchmarks.gpu_report', description=__doc__)
    parser.add_argument('--data', type=Path, help='holds flowers/ and fundus/; else it makes some')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/gpu-report'), help='a folder')
    parser.add_argument('--seconds', type=float, default=580, help='the limit for all the parts')
    parser.add_argument('--few-cores', type=int, default=4, help="the second benchmark's cores")
    args = parser.parse_args(arguments)
    if args.data and not (args.data / 'flowers/train').is_dir():
        parser.error(f'{args.data} has no flowers/train. Without --data, images are generated.')
    if args.seconds <= 0 or args.few_cores < 1:
        parser.error('--seconds and --few-cores must be positive.')
    args.data, args.out = args.data and args.data.resolve(), args.out.resolve()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for name in (PLOT, *(f'verify-{recipe}.png' for recipe in _VERIFIED)):
            (args.out / name).unlink(missing_ok=True)  # an earlier run's would pass for this one's
    except OSError as error:
        parser.error(f'Cannot write to {args.out}: {error.strerror}.')
    with tempfile.TemporaryDirectory(prefix='gpu-report-') as scratch:
        report = Report(args, Path(scratch))
        report.run()
    faults = sum(one.is_fault for one in report.outcomes)
    print(f'Wrote {args.out / "report.md"}. {faults or "No"} part(s) failed or ran out of time.')
    return int(bool(faults))


if __name__ == '__main__':
    sys.exit(main())
