"""``MultiImageMixDataset`` calls its steps itself. Here it calls them through their adapters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from mmdet.datasets import MultiImageMixDataset
from mmengine.registry import DATASETS

from ...errors import type_name
from ...lazy import LazyDict, PausingStep, Run, Walker, current_run, steps_in
from ...lazy.results import guarded, lift, taken_back
from ...lazy.run import NeedsTrainingProcess, active_run
from ...loader.datasets import DATASET_ADOPTERS, StepList, pipelines_of
from ...loader.recipe import own_generators, seeded
from ..mmcv.pipeline import for_any_loader
from .loading import copy_instances_quickly

OWN_SEEDS = 1 << 31  # beyond those of any pipeline that the dataset calls for the sample


class MixSteps(StepList):
    """The dataset's steps, as they were typed. While a batch is made, it yields them as Calls.

    They follow the steps of the dataset inside, in the record and in the positions of their ops.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.pipeline)
        self._inner, self._generators = pipelines_of(dataset.dataset), own_generators(self)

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
        return (Call(walker, position, self.on_cuda) for position in positions)


class Call:
    """Calls one step of a Walker's pipeline, and has that step's ``get_indexes``, if it has one."""

    def __init__(self, walker: Walker, position: int, on_cuda: Sequence[Any]) -> None:
        self._walker, self._position, self._step = walker, position, walker.pipeline[position]
        self._uses_cuda = any(self._step is one for one in on_cuda)
        if hasattr(self._step, 'get_indexes'):
            self.get_indexes = self._step.get_indexes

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


def _adopt(dataset: Any) -> None:
    dataset.pipeline = MixSteps(dataset)


def _wait_for_mixing(results: dict) -> dict:
    """Ends the inner pipeline in the explicit form, so that copying a sample copies no pixels."""
    if type(results) is not LazyDict:
        lift(results, current_run(), carry=False)
        copy_instances_quickly(results)
    return guarded(results)


@DATASETS.register_module()
class DeferringMixDataset(MultiImageMixDataset):
    """``MultiImageMixDataset`` in the explicit form: its pixels wait under any DataLoader."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt(self)
        for inner in pipelines_of(self.dataset):
            if hasattr(inner, 'transforms') and not isinstance(inner, StepList):
                inner.transforms.append(_wait_for_mixing)

    def __getitem__(self, index: int) -> Any:
        if active_run() is not None:
            return super().__getitem__(index)
        with Run().active():
            return for_any_loader(taken_back(super().__getitem__(index)))


DATASET_ADOPTERS.update({MultiImageMixDataset: _adopt, DeferringMixDataset: _adopt})
