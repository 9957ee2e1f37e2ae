"""A list of steps that a dataset goes through itself, with no Compose of the libraries'.

Its own code may stand between any two of them, so each is run by itself. Nothing is taken for
granted about what comes next: no sample pauses, and targets are treated as in stock.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ..lazy import ADAPTERS, LazyDict, Walker
from ..lazy.adapters import instance_of
from ..lazy.left import leave_in, taken_up
from ..lazy.results import guarded
from ..lazy.run import active_run
from .pipeline import Fetching


class OwnSteps(list):
    """While our loader fetches a sample, a loop over it gets steps whose pixels wait."""

    def __iter__(self) -> Iterator[Any]:
        run, steps = active_run(), self[:]
        if run is None:
            return iter(steps)
        if Walker.of(run, steps).follows:
            run.warnings.add(
                'its dataset calls the steps itself, so masks, boxes and keypoints are treated as '
                'in stock, where most steps leave them behind. In a Compose they would follow.'
            )
        return map(_waiting, steps, range(len(steps)))


def _waiting(step: Any, position: int) -> Any:
    """It is of the step's class and has the step's own attributes, since the loop may use both."""
    kind: type = type(step)
    if kind not in ADAPTERS:
        return step
    ours = instance_of(_waiting_class(kind), step.__dict__)
    ours.place_in_list = position
    return ours


@functools.cache
def _waiting_class(kind: type) -> type:
    def call(self: Any, results: Any) -> Any:
        return _run(instance_of(kind, self.__dict__), self.place_in_list, results)

    return type(kind.__name__, (kind,), {'__slots__': ('place_in_list',), '__call__': call})


def _run(step: Any, position: int, given: Any) -> Any:
    run = active_run()
    fetching = run and run.run_pipeline
    if not (run and isinstance(fetching, Fetching) and type(given) in (dict, LazyDict)):
        return step(given)
    own, line = taken_up(given), run.line
    # Only the last place of this pipeline is walked.
    walker = Walker(run, False, [step] * (position + 1), (run.key and run.key.loader) or 'train')
    fetching.returned = False
    try:
        results = walker.at_once(walker.walk_from(position, own))
    finally:
        run.line = line
    leave_in(given, own)
    fetching.returned = True
    return given if results is own and type(given) is LazyDict else guarded(results)
