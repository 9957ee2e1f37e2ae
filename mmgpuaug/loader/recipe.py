"""A pipeline as its workers started with it, which the training process needs for paused samples.

Networks and functions never travel with a batch. A paused sample carries the recipe's token.
"""

from __future__ import annotations

import copy
import functools
import random
import uuid
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..lazy import ADAPTERS, PausingStep, Run, Walker, adapter_for, steps_in
from ..lazy.adapters import Table
from ..lazy.pausing import OrdinarySteps
from ..plan.randomness import library_seeds

_kept: weakref.WeakValueDictionary[str, Recipe] = weakref.WeakValueDictionary()


class Recipe:
    """Made in the training process, each time that workers start.

    Args:
        name: What the log calls the pipeline.
        on_cuda: The user's steps that use CUDA.
        kind: The class that walks its steps.

    Attributes:
        steps: With copies of those after the first pause. Workers see no later edit of a step, and
            nor should the samples that they have paused. Networks and users' steps are not copied.
    """

    def __init__(
        self,
        name: str,
        steps: Sequence[Any],
        on_cuda: Collection[Any] = (),
        kind: type[Walker] = Walker,
    ) -> None:
        self.name, self.token, self.kind = name, uuid.uuid4().hex, kind
        self._on_cuda = {id(step): OrdinarySteps([step]) for step in on_cuda}
        self.watch(steps)
        first = min(self._layout.pauses, default=len(steps))
        later = self._layout.steps[first:]
        shared = {id(step): step for step in steps_in(later) if type(step) not in kind.adapters}
        self.steps = [*steps[:first], *copy.deepcopy(later, shared)]
        _kept[self.token] = self

    def walker(self, run: Run, steps: Sequence[Any]) -> Walker:
        return self.kind.of(run, steps, self.name)

    def watch(self, steps: Sequence[Any]) -> None:
        """Note the steps as they are, so that :meth:`still_is` can tell of an edit."""
        self._layout = Layout(steps, self._on_cuda, self.kind.adapters)
        self._watched = list(steps), _settings(self._layout)

    def layout(self, steps: Sequence[Any]) -> Layout:
        """That of the pipeline as it is now."""
        if steps != self._layout.given:
            self._layout = Layout(steps, self._on_cuda, self.kind.adapters)
        return self._layout

    def still_is(self, steps: Sequence[Any]) -> bool:
        """Whether ``steps`` are those that it was made of, with the same settings after a pause."""
        try:
            return (list(steps), _settings(self.layout(steps))) == self._watched
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return False

    def for_a_worker(self, steps: Sequence[Any]) -> list[Any]:
        """The steps for a spawned worker. One that pauses may hold what cannot be pickled."""
        away = [one for one in steps_in(self.layout(steps).steps) if isinstance(one, PausingStep)]
        memo = {
            id(step): step
            for step in steps_in(steps)
            if not _is_container(step, self.kind.adapters)
        }
        memo.update({id(step): step.for_a_worker() for step in away})
        memo.update({key: step.for_a_worker() for key, step in self._on_cuda.items()})
        return copy.deepcopy(list(steps), memo)

    def __deepcopy__(self, memo: dict) -> Recipe:
        return self

    def __reduce__(self) -> tuple:
        return _find, (self.name, self.token, self.kind)

    def require_steps(self) -> list[Any]:
        if not self.steps:
            raise UsageError(
                f'A sample has paused in the pipeline {self.name!r}, which has changed since its '
                'workers started. Restart them after a change, or set num_workers=0.'
            )
        return self.steps


def _find(name: str, token: str, kind: type[Walker]) -> Recipe:
    """In another process than its own, a recipe has no steps."""
    recipe = _kept.get(token)
    if recipe is None:
        recipe = Recipe(name, [], kind=kind)
        recipe.token = token
    return recipe


class Layout:
    """What is worked out once for a list of steps.

    Attributes:
        steps: Those ``given``, with any that uses CUDA wrapped so that samples pause for it.
        pauses: The positions of the steps that are pausing steps, or hold one.
        packs: Whether the last step is known to return a packed sample.
    """

    def __init__(
        self, given: Sequence[Any], on_cuda: dict[int, OrdinarySteps], adapters: Table = ADAPTERS
    ) -> None:
        self.adapters = adapters
        self.given, self.steps = list(given), [on_cuda.get(id(step), step) for step in given]
        self.pauses = [
            position
            for position, step in enumerate(self.steps)
            if any(isinstance(one, PausingStep) for one in steps_in([step]))
        ]
        last = adapter_for(self.steps[-1], adapters) if self.steps else None
        self.packs = last is not None and last.packs
        self.generators = own_generators(self.steps)


def _is_container(step: Any, adapters: Table) -> bool:
    return type(step) in adapters and adapters[type(step)][0].holds_steps


def _settings(layout: Layout) -> list:
    """The attributes of the steps after the first pause. An ordinary one's are free to change."""
    later = steps_in(layout.steps[layout.pauses[0] :] if layout.pauses else ())
    watched = (
        step
        for step in later
        if (type(step) in layout.adapters and not layout.adapters[type(step)][0].keeps_state)
        or (isinstance(step, PausingStep) and not step.keeps_state)
    )
    return [
        {key: value.copy() if type(value) in (list, dict) else value for key, value in one.items()}
        for one in map(vars, watched)
    ]


def own_generators(steps: Sequence[Any]) -> list[Any]:
    """The objects of albumentations 2 that steps hold. They do not use the global generators."""
    held = (value for step in steps_in(steps) for value in getattr(step, '__dict__', {}).values())
    return [
        value
        for value in held
        if hasattr(type(value), 'set_random_state')
        and any(cls.__module__.startswith('albumentations.') for cls in type(value).__mro__)
    ]


def seeded(holders: Sequence[Any], seed: int) -> Callable[[], None] | None:
    """A function that gives each of :func:`own_generators` its generators for one sample.

    Their ``set_random_seed`` would give every transform inside the same draws.
    """
    seeds = (library_seeds(seed + number)[3:] for number in range(len(holders)))
    pairs = [(np.random.default_rng(first), random.Random(second)) for first, second in seeds]
    return functools.partial(_attach, holders, pairs) if holders else None


def _attach(holders: Sequence[Any], pairs: Sequence[tuple]) -> None:
    for holder, pair in zip(holders, pairs, strict=True):
        holder.set_random_state(*pair)
