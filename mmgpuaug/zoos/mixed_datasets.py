"""A ``MultiImageMixDataset`` calls its steps itself. Here it calls them through their adapters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..errors import type_name
from ..lazy import PausingStep, Walker, steps_in
from ..lazy.results import guarded, taken_back
from ..lazy.run import NeedsTrainingProcess, active_run
from ..loader.ahead import ReadAhead
from ..loader.datasets import StepList, pipelines_of
from ..loader.recipe import own_generators, seeded

OWN_SEEDS = 1 << 31  # beyond those of any pipeline that the dataset calls for the sample


class MixSteps(StepList):
    """The dataset's steps, as they were typed. While a batch is made, it yields them as Calls.

    They follow the steps of the dataset inside, in the record and in the positions of their ops.
    """

    def follow(self, inner: Any) -> None:
        """Note the dataset inside, and the steps' own generators, as they are now."""
        self._inner, self._generators = pipelines_of(inner), own_generators(self.transforms)
        self._ahead = ReadAhead(inner)

    def __iter__(self) -> Iterator[Any]:
        run = active_run()
        if run is None:
            return super().__iter__()
        if self._generators and run.seed is not None:
            seeded(self._generators, run.seed + OWN_SEEDS)()  # type: ignore[misc]
        earlier = max((getattr(one, 'transforms', []) for one in self._inner), key=len, default=[])
        recipe = getattr(self._inner[0], 'recipe', None) if self._inner else None
        walker = Walker(
            run, False, [*earlier, *self.transforms], recipe.name if recipe else 'train'
        )
        positions = range(len(earlier), len(walker.pipeline))
        return (Call(walker, position, self.on_cuda, self._ahead) for position in positions)


class Call:
    """Calls one step of a Walker's pipeline, and has any method by which it picks samples."""

    def __init__(
        self, walker: Walker, position: int, on_cuda: Sequence[Any], ahead: ReadAhead
    ) -> None:
        self._ahead = ahead
        self._walker, self._position, self._step = walker, position, walker.pipeline[position]
        self._uses_cuda = any(self._step is one for one in on_cuda)
        for name in ('get_indexes', 'get_indices'):  # mmdet's name for it, and mmseg's
            if hasattr(self._step, name):
                setattr(self, name, partial(self._picked, getattr(self._step, name)))

    def _picked(self, pick: Callable[[Any], Any], dataset: Any) -> Any:
        """The indices that the step draws. Their files are read together, if they are far away."""
        indices = pick(dataset)
        self._ahead.read(indices if isinstance(indices, list) else [indices], self._walker.run)
        return indices

    def __call__(self, results: Any) -> Any:
        walker, position = self._walker, self._position
        run, line = walker.run, walker.run.line
        networks = (isinstance(s, PausingStep) and s.is_network for s in steps_in([self._step]))
        if run.hands_back and (self._uses_cuda or any(networks)):
            raise NeedsTrainingProcess(
                f'a sample of a MultiImageMixDataset cannot pause for {type_name(self._step)}'
            )
        try:
            walk = walker.walk_from(position, taken_back(results), position + 1)
            return guarded(walker.at_once(walk))
        finally:
            run.line = line


def adopt(dataset: Any) -> None:
    """It is called whenever workers start. The list stays, since a hook may hold it to edit it."""
    if type(dataset.pipeline) is not MixSteps:
        dataset.pipeline = MixSteps(dataset.pipeline)
    dataset.pipeline.follow(dataset.dataset)
