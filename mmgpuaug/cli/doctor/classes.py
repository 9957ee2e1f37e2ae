"""The class names of each dataset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import log
from ...engine.class_names import ClassNamesHook, names_in
from .findings import Findings

_NAMED = 8  # classes that are shown


def check_classes(runner: Any, phases: list[str], loader: Callable, findings: Findings) -> None:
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
