"""How the workers fit this machine."""

from __future__ import annotations

from typing import Any

from ... import log
from ...engine.config_tree import loader_configs, loader_defaults
from ...engine.inspection import loader_of
from ...errors import type_name
from ...guards import WorkerGuardHook
from ...loader import key_of
from ...tuning.budget import Demand, peak
from ...tuning.decoder import settle_auto
from ...tuning.limits import Limits
from .findings import Findings


def check_workers(runner: Any, names: list[str], limits: Limits, findings: Findings) -> dict:
    """Returns the loaders of these names, as the guard leaves them."""
    configs = loader_configs(runner.cfg)
    default = loader_defaults(runner.cfg).get('persistent_workers', False)
    persistent = {name: configs[name].get('persistent_workers', default) for name in names}
    loaders = {name: loader_of(runner, name, persistent_workers=persistent[name]) for name in names}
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
    print(log.table(('loader', 'asked', 'fit', 'prefetch', 'a batch', 'shared memory'), rows))
    for loader in loaders.values():
        settle_auto(loader)
    choices = [(name, *item) for name, one in loaders.items() for item in one.choices.items()]
    if choices:
        print(f'\n{log.table(("loader", "option", "what it comes to, and why"), choices)}')
    for name, one in loaders.items():
        findings.advice += [
            f'{type_name(step)} in {name} uses CUDA, so it runs in the training process.'
            for step in one.cuda_steps()
        ]
    for demand in (demand for demand in allowed if demand.reasons):
        findings.advice.append(
            f'{key_of(demand.name)} fits with num_workers={demand.workers}, prefetch_factor='
            f'{demand.prefetch}: {"; ".join(demand.reasons)}.'
        )
    memory, shm = peak(asked, Demand.memory), peak(asked, Demand.shm)
    if (guard is None or guard.policy == 'warn') and memory > limits.memory:
        findings.fail(
            f'The workers need {log.amount(memory)} of RAM, where {log.amount(limits.memory)} is '
            "free, and the guard may not cut them. Set gpuaug = dict(workers=dict(policy='clamp'))."
        )
    if guard is None and shm > limits.shared_memory:
        findings.fail(
            f'The batches need {log.amount(shm)} of /dev/shm, where '
            f'{log.amount(limits.shared_memory)} is free. Enlarge it (docker --shm-size), or set '
            'gpuaug = dict(workers=True), whose guard sends them another way.'
        )
    return loaders
