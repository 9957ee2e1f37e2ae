"""How the workers fit this machine."""

from __future__ import annotations

from typing import Any

from ... import log
from ...engine.config_tree import loader_defaults
from ...engine.inspection import (
    loader_of,
)
from ...errors import type_name
from ...guards import WorkerGuardHook
from ...guards.budget import peak_shared_memory
from ...guards.decoder import DecoderHook
from ...guards.limits import Limits
from .findings import Findings


def check_workers(runner: Any, phases: list[str], limits: Limits, findings: Findings) -> dict:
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
    DecoderHook().settle(loaders)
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
