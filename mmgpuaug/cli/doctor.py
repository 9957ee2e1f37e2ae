"""Check a config against this machine. Exits non-zero if the run would fail."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import log
from ..compat import pytorch
from ..engine.class_names import ClassNamesHook, is_retriever, names_in
from ..engine.config_tree import loader_defaults
from ..engine.hooks import probe_networks, viewers_of
from ..engine.inspection import (
    distinct_phases,
    loader_of,
    phases_of,
    preprocessed,
    quiet_runner,
    trial_size,
)
from ..engine.scan import left_out, scan, skips_bad_files
from ..errors import UsageError, type_name
from ..files.formats import count_by_ending
from ..guards import WorkerGuardHook, memory_report
from ..guards.budget import peak_shared_memory
from ..guards.forecast import forecast, holdings
from ..guards.limits import Limits
from ..guards.memory import device_of, unwrapped
from ..lazy.record import Outcome, Record, format_rows
from ..loader.parcel import RECORDED_BATCHES
from ..networks import model_crops
from . import plain_message
from .common import config_parser, kernels_line, load_config, positive
from .machine import machine_table

_TRIED = 4  # samples of each phase that go through the model
_NAMED = 8  # classes that are shown


class _Findings:
    def __init__(self) -> None:
        self.failures: list[str] = []
        self.advice: list[str] = []

    @contextlib.contextmanager
    def section(self, title: str) -> Iterator[None]:
        """Whatever goes wrong here would stop the run too."""
        print(f'\n== {title}')
        try:
            yield
        except Exception as error:
            kind = '' if isinstance(error, UsageError) else f'{type(error).__name__}: '
            self.fail(kind + plain_message(error))
            print('failed; see below')

    def fail(self, message: str) -> None:
        if message not in self.failures:
            self.failures.append(message)


def main(arguments: Sequence[str]) -> int:
    parser = config_parser('doctor', __doc__)
    parser.add_argument('--ranks', type=positive, help='processes that will share this machine')
    parser.add_argument('--scan', action='store_true', help='also check every file and label')
    args = parser.parse_args(arguments)
    cfg, findings = load_config(args), _Findings()
    shares = (cfg.get('gpuaug') or {}).get('batch_alloc') or [1]
    limits = Limits.read(ranks=args.ranks or len(shares))
    with findings.section('Machine'):
        print(machine_table(limits))
    with contextlib.ExitStack() as stack:
        runner = None
        with findings.section('Model'):
            runner = stack.enter_context(quiet_runner(cfg))
            print(kernels_line(runner))
        if runner is not None:
            _examine(runner, limits, args.scan, findings)
    print('\n== What to change')
    lines = [f'FAIL: {line}' for line in findings.failures] + [
        f'note: {a}' for a in findings.advice
    ]
    print('\n'.join(lines) or 'Nothing: the run should go through.')
    return int(bool(findings.failures))


def _examine(runner: Any, limits: Limits, scan_files: bool, findings: _Findings) -> None:
    phases = [phase for phase in phases_of(runner.cfg) if phase != 'test'] or ['test']
    scanned = distinct_phases(runner.cfg) if scan_files else []

    @functools.cache  # building a dataset may walk a million files
    def loader(phase: str) -> Any:
        size = trial_size(runner.cfg, phase, _TRIED)
        return loader_of(runner, phase, num_workers=0, batch_size=size, batch_sampler=None)

    loaders: dict[str, Any] = {}
    with findings.section('Workers'):
        loaders = _workers(runner, phases, limits, findings)
        with findings.section('Where each step runs'):
            _steps(runner, loaders, findings)
    with findings.section('A trial of each step'):
        if runner.cfg.get('load_from'):
            runner.load_checkpoint(runner.cfg.load_from)
        steps = [s for phase in phases for s in loader(phase).pausing_steps()] + viewers_of(runner)
        probe_networks(steps, device_of(runner))
        for phase in phases:
            _try_phase(runner, phase, loader(phase), limits, findings)
        steps += [step for one in loaders.values() for step in one.pausing_steps()]
        problems = [crop.problem() for crop in model_crops(steps)]
        found = getattr(unwrapped(runner).data_preprocessor, 'findings', None)
        findings.advice += filter(None, dict.fromkeys([*problems, found and found.mask_problem]))
        print(memory_report(device_of(runner)))
    with findings.section('Classes'):
        _classes(runner, scanned or phases, loader, findings)
    for phase in scanned:
        with findings.section(f'Files and labels of {phase}'):
            _scan(runner, phase, loader(phase), findings)


def _steps(runner: Any, loaders: dict[str, Any], findings: _Findings) -> None:
    """Load some batches, and say what happened to them."""
    preprocessor, rows = unwrapped(runner).data_preprocessor, []
    for phase, loader in loaders.items():
        pytorch.reconfigure_loader(loader, num_workers=min(loader.num_workers, 1))
        with contextlib.closing(loader):
            for _ in range(2):  # the first pass also pays for imports, and fills the caches
                for batch in itertools.islice(loader, RECORDED_BATCHES):
                    preprocessed(preprocessor, batch, phase == 'train')
        rows += loader.rows()
        findings.advice += _losses(loader.findings.record)
        findings.advice += [f'In {phase}, {one}' for one in loader.findings.warnings.first.values()]
    print(format_rows(rows))
    hindrances = dict.fromkeys(loader.options.hindrance for loader in loaders.values())
    findings.advice += [f'No pixels wait for the device, since {why}.' for why in hindrances if why]


def _losses(record: Record) -> Iterator[str]:
    """For each step that has made pixels: the steps that lose by it, its cost, and the mend."""
    waited: dict[str, list[str]] = defaultdict(list)
    for (pipeline, _), line in sorted(record.lines.items()):
        if line.outcome is Outcome.WAITED:
            waited[pipeline].append(line.name)
        elif line.outcome is Outcome.MADE and (names := waited.pop(pipeline, None)):
            yield (
                f'In {pipeline}, {line.name} keeps {", ".join(names)} in the workers: '
                f'{line.advice()}.'
            )


def _classes(runner: Any, phases: list[str], loader: Callable, findings: _Findings) -> None:
    hook, rows = next(hook for hook in runner.hooks if isinstance(hook, ClassNamesHook)), []
    for phase in phases:
        dataset = loader(phase).dataset
        names = names_in(getattr(dataset, 'metainfo', None))
        rows.append(
            (phase, len(names), ', '.join(names[:_NAMED]) + ', ...' * (len(names) > _NAMED))
        )
        if phase == 'train':
            hook.learn(dataset)
        elif problem := hook.problem(runner, phase, dataset):
            findings.fail(f'In {phase}, {problem}')
    print(log.table(('dataset', 'names', 'in the order of their labels'), rows))


def _workers(runner: Any, phases: list[str], limits: Limits, findings: _Findings) -> dict:
    """Returns the loaders, as the guard leaves them."""
    default = loader_defaults(runner.cfg).get('persistent_workers', False)
    persistent = {
        p: runner.cfg[f'{p}_dataloader'].get('persistent_workers', default) for p in phases
    }
    loaders = {p: loader_of(runner, p, persistent_workers=persistent[p]) for p in phases}
    guard = next((hook for hook in runner.hooks if isinstance(hook, WorkerGuardHook)), None)
    by_iteration = 'max_iters' in (runner.cfg.get('train_cfg') or {})
    asked, allowed = (guard or WorkerGuardHook('warn')).guard(loaders, limits, by_iteration)
    rows = [
        (
            a.name,
            a.workers,
            b.workers,
            b.prefetch,
            log.amount(b.cold_bytes or b.batch_bytes),
            log.amount(b.shared_memory()),
        )
        for a, b in zip(asked, allowed, strict=True)
    ]
    print(log.table(('loader', 'asked', 'fit', 'prefetch', 'a batch', '/dev/shm'), rows))
    choices = [(p, *item) for p, one in loaders.items() for item in one.choices.items()]
    if choices:
        print(f'\n{log.table(("loader", "option", "what it comes to, and why"), choices)}')
    for phase, one in loaders.items():
        findings.advice += [
            f'{type_name(step)} in {phase} uses CUDA, so it runs in the training process.'
            for step in one.cuda_steps()
        ]
    for demand in (demand for demand in allowed if demand.reasons):
        findings.advice.append(
            f'{demand.name}_dataloader fits with num_workers={demand.workers}, prefetch_factor='
            f'{demand.prefetch}: {"; ".join(demand.reasons)}.'
        )
    if (guard is None or guard.policy == 'warn') and peak_shared_memory(
        asked
    ) > limits.shared_memory:
        findings.fail(
            f'The workers need {log.amount(peak_shared_memory(asked))} of /dev/shm, and the guard '
            "may not cut them. Enlarge it (docker --shm-size), or use the policy 'clamp'."
        )
    return loaders


def _try_phase(runner: Any, phase: str, loader: Any, limits: Limits, findings: _Findings) -> None:
    batch = next(itertools.islice(loader, 1), None)
    if batch is None:
        raise UsageError(f'{phase}_dataloader gives no batch. Check its dataset and drop_last.')
    model = runner.model.train(phase == 'train')
    if phase == 'train':
        with torch.no_grad():
            data = model.data_preprocessor(batch, True)
            model(**data, mode='loss') if isinstance(data, dict) else model(*data, mode='loss')
        print(f'train: {len(loader.dataset)} samples; a step runs.')
        return
    evaluator = runner.build_evaluator(runner.built_cfg[f'{phase}_evaluator'])
    evaluator.dataset_meta = getattr(loader.dataset, 'metainfo', {})
    with torch.no_grad():
        outputs = getattr(model, f'{phase}_step')(batch)
    evaluator.process(outputs, batch)
    before, total = holdings(evaluator), len(loader.dataset)
    evaluator.process(copy.deepcopy(outputs), batch)
    expected = forecast(evaluator, before, len(outputs), total)
    print(f'{phase}: {total} samples; the evaluator will peak near {log.amount(expected.host)}.')
    problem = expected.problem(limits.memory * limits.ranks, None)
    if problem and expected.host > limits.memory * limits.ranks:
        findings.fail(f'In {phase}, {problem}')
    elif problem:
        findings.advice.append(f'In {phase}, {problem}')


def _scan(runner: Any, phase: str, loader: Any, findings: _Findings) -> None:
    dataset, load = loader.dataset, loader.options.load
    unseen_classes = phase != 'train' and is_retriever(runner)
    preprocessor = unwrapped(runner).data_preprocessor
    one_hot = getattr(preprocessor, 'to_onehot', False)
    indices = one_hot or getattr(preprocessor, 'check_labels', False)
    classes = preprocessor.num_classes if indices and not unseen_classes else None
    if others := count_by_ending(left_out(dataset)):
        findings.advice.append(
            f"In {phase}'s class folders, {others} type='ImageListDataset' reads more endings."
        )
    files, labels = scan(dataset, load, classes, one_hot)
    print(f'{len(files)} unreadable file(s), {len(labels)} sample(s) with a label out of range.')
    if files or labels:
        print(log.table(('sample', 'problem'), files + labels))
    if files and phase == 'train' and skips_bad_files(dataset, load):
        findings.advice.append(f'{len(files)} file(s) of train will be skipped.')
    elif files:
        findings.fail(f'{len(files)} file(s) of {phase} cannot be read. Mend or remove them.')
    if labels:
        problem = f'{len(labels)} sample(s) of {phase} have labels outside 0 to {classes - 1}.'  # type: ignore[operator]
        (findings.fail if one_hot or phase == 'train' else findings.advice.append)(problem)
