"""Check a config against this machine. Exits non-zero if the run would fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from ...engine.hooks import probe_networks, viewers_of
from ...engine.inspection import (
    distinct_loaders,
    load_checkpoint,
    loader_of,
    loaders_of_a_run,
    quiet_runner,
    trial_size,
)
from ...guards import memory_report
from ...guards.parts import device_of, preprocessor_of
from ...networks import model_crops
from ...tuning.limits import Limits
from ..common import config_parser, kernels_line, load_config, positive
from ..machine import machine_table
from .cache import check_cache
from .classes import check_classes
from .files import scan_files
from .findings import Findings
from .steps import show_steps
from .trial import try_loader
from .workers import check_workers

_TRIED = 4  # samples of each loader that go through the model


def main(arguments: Sequence[str]) -> int:
    parser = config_parser('doctor', __doc__)
    parser.add_argument('--ranks', type=positive, help='processes that will share this machine')
    parser.add_argument('--scan', action='store_true', help='also check every file and label')
    args = parser.parse_args(arguments)
    cfg, findings = load_config(args), Findings()
    shares = (cfg.get('gpuaug') or {}).get('batch_alloc') or [1]
    limits = Limits.read(ranks=args.ranks or len(shares))
    with findings.section('Machine'):
        print(machine_table(limits))
    with contextlib.ExitStack() as stack:
        names: list[str] = []
        with findings.section('Model'):
            runner = stack.enter_context(quiet_runner(cfg))
            print(kernels_line(runner))
            names = loaders_of_a_run(cfg)
        if names:
            _examine(runner, names, limits, args.scan, findings)
    print('\n== What to change')
    lines = [f'FAIL: {line}' for line in findings.failures]
    lines += [f'note: {line}' for line in findings.advice]
    print('\n'.join(lines) or 'Nothing: the run should go through.')
    return int(bool(findings.failures))


def _examine(
    runner: Any, names: list[str], limits: Limits, scans: bool, findings: Findings
) -> None:
    scanned = distinct_loaders(runner.cfg) if scans else []

    @functools.cache  # building a dataset may walk a million files
    def loader(name: str) -> Any:
        size = trial_size(runner.cfg, name, _TRIED)
        return loader_of(runner, name, num_workers=0, batch_size=size, batch_sampler=None)

    loaders: dict[str, Any] = {}
    with findings.section('Workers'):
        loaders = check_workers(runner, names, limits, findings)
        with findings.section('Where each step runs'):
            show_steps(runner, loaders, findings)
    with findings.section('A trial of each step'):
        if runner.cfg.get('load_from'):
            load_checkpoint(runner, runner.cfg.load_from)
        steps = [s for name in names for s in loader(name).pausing_steps()] + viewers_of(runner)
        probe_networks(steps, device_of(runner))
        for name in names:
            try_loader(runner, loader(name), limits, findings)
        steps += [step for one in loaders.values() for step in one.pausing_steps()]
        problems = [crop.problem() for crop in model_crops(steps)]
        found = getattr(preprocessor_of(runner), 'findings', None)
        findings.advice += filter(None, dict.fromkeys([*problems, found and found.mask_problem]))
        print(memory_report(device_of(runner)))
    with findings.section('The image cache'):
        check_cache(loaders, loader, limits, findings)
    with findings.section('Classes'):
        check_classes(runner, scanned or names, loader, findings)
    for name in scanned:
        with findings.section(f'Files and labels of {name}'):
            scan_files(runner, name, loader(name), findings)
