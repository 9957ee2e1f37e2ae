"""Finds code of the user's that labels or scores pass through, and which may renumber them.

What such code does cannot be seen from outside: a metric may pick some of the scores, and a step
may look a label up in a table. So it is only found, and named.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mmengine.evaluator import Evaluator
from torch.utils.data import DataLoader

from ..compat import pytorch
from ..errors import type_name
from ..guards.parts import held_by_loop, model_of
from ..loader.datasets import datasets_in, is_library, steps_of


def in_loader(loader: DataLoader) -> str:
    """The name of the first dataset, step or collate function that is the user's, if any is."""
    collate = getattr(loader.collate_fn, 'func', loader.collate_fn)  # mmengine makes it a partial
    steps = filter(callable, steps_of(loader.dataset))  # Albumentations keeps its own as configs
    return _first([*datasets_in(loader.dataset), *steps, collate])


def after_loader(runner: Any, phase: str) -> str:
    """The same for the model, the phase's loop and its metrics, and the hooks."""
    loop = getattr(runner, f'{phase}_loop')
    evaluators = held_by_loop(runner, phase, Evaluator)
    metrics = [metric for evaluator in evaluators for metric in evaluator.metrics]
    return _first([*_scoring_parts(model_of(runner)), loop, *evaluators, *metrics, *runner.hooks])


def _scoring_parts(model: Any) -> list[Any]:
    """A head with weights makes the scores itself, from features that know no class numbers."""
    head = getattr(model, 'head', None)
    if head is None or next(head.parameters(), None) is None:
        return list(model.modules())
    parts = [model, *head.modules()]
    hooks = [hook for part in parts for hook in pytorch.forward_hooks(part)]
    return [*parts, *hooks, model.data_preprocessor]


def _first(parts: Iterable[Any]) -> str:
    return next((type_name(part) for part in parts if not is_library(part)), '')
