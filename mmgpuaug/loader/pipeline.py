"""A dataset's pipeline under our loader: it runs its steps lazily, and lets a sample pause."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..compat import pytorch
from ..errors import UsageError, describe, type_name
from ..lazy import Lazy, LazyDict, LazyImage, PausingStep, Run, Walker, adapter_for, steps_in
from ..lazy.left import leave_in, taken_up
from ..lazy.record import Outcome
from ..lazy.results import guarded, put_down, taken_back
from ..lazy.run import NeedsTrainingProcess, active_run
from ..lazy.together import Task, run_together, saved_state
from ..plan.randomness import RandomState
from . import sending
from .recipe import Layout, Recipe, own_generators, seeded

SAMPLE_KEYS = ('inputs', 'data_samples')
CALL_STRIDE = 1 << 16  # between the seeds of a sample's calls of a pipeline


def in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


class Pipeline:
    """Comes before a library's Compose among the bases. Its steps stay as they were typed.

    While our loader fetches a batch, they run through their adapters. For any other caller they run
    at once, as in stock.

    Attributes:
        outside: How its networks run for such a caller.
    """

    transforms: list
    recipe: Recipe | None = None
    outside: Run | None = None

    def __call__(self, results: Any) -> Any:
        run, recipe = active_run(), self.recipe
        if recipe is None or type(results) not in (dict, LazyDict):
            return super().__call__(results)  # type: ignore[misc]
        if run is not None and run.run_pipeline is not None:
            return run.run_pipeline(self, results)
        layout = recipe.layout(self.transforms)
        if not layout.pauses:
            return super().__call__(results)  # type: ignore[misc]
        with replace(self.outside or Run(), lazy=False).active() as run:
            return _for_another_caller(recipe, layout, taken_back(results), run)

    def __getstate__(self) -> dict:
        state = {key: value for key, value in vars(self).items() if key != 'outside'}
        if self.recipe is not None and pytorch.is_pickling_for_a_worker():
            state['transforms'] = self.recipe.for_a_worker(self.transforms)
        return state


def _for_another_caller(recipe: Recipe, layout: Layout, results: dict, run: Run) -> Any:
    """A worker of the user's own DataLoader can run no network either, and leaves the rest."""
    walker, pack = Walker.of(run, layout.steps), adapter_for(layout.steps[-1])
    networks = [n for n in layout.pauses if _is_network(layout.steps[n])]
    if not (networks and in_worker() and hasattr(pack, 'unfinished')):
        sample = guarded(walker.at_once(walker.walk_from(0, results)))
        return dict(sample) if type(sample) is LazyDict else sample
    results = walker.at_once(walker.walk_from(0, results, networks[0]))
    return results and pack.unfinished(results, layout.steps[-1], recipe, networks[0])  # type: ignore[union-attr]


def _is_network(step: Any) -> bool:
    return any(isinstance(one, PausingStep) and one.is_network for one in steps_in([step]))


@dataclass
class Fetching:
    """Runs the pipelines that a dataset calls for one sample.

    Attributes:
        pausing: Whether the sample may pause. If not, all its steps run at once.
        trusted: Whether the dataset is known to do nothing with the dict that it gives a pipeline.
        calls: How many pipelines have been called for the sample.
        returned: Whether the dataset's own code is running, after a pipeline's.
    """

    run: Run
    pausing: bool = True
    trusted: bool = True
    calls: int = 0
    returned: bool = False

    def __call__(self, pipeline: Pipeline, given: dict) -> Any:
        run, recipe, line = self.run, pipeline.recipe, self.run.line
        assert recipe is not None
        layout, self.returned = recipe.layout(pipeline.transforms), False
        seed = None if run.seed is None else run.seed + CALL_STRIDE * self.calls
        self.calls += 1
        if layout.generators and seed is not None:
            seeded(layout.generators, seed)()  # type: ignore[misc]
        walker = recipe.walker(run, layout.steps)
        own = results = taken_up(given)
        if run.watch is not None:
            run.watch(None, results, ())
        try:
            results = self._through(pipeline, layout, walker, results, seed)
        finally:
            run.line = line
        if not self.trusted:
            put_down(own)
            leave_in(given, own)
        self.returned = True
        return guarded(results)

    def _through(
        self, pipeline: Pipeline, layout: Layout, walker: Walker, results: Any, seed: int | None
    ) -> Any:
        start = 0
        for position in layout.pauses:
            results, start = walker.at_once(walker.walk_from(start, results, position)), position
            if type(results) is not dict:
                break
            step, following = layout.steps[position], layout.steps[position + 1 : position + 2]
            image = walker.lift(results, carry=False)
            if isinstance(step, PausingStep) and image is not None:
                image.at = (position,)
                known = step.look_up(results, self.run, following)
                if known is not None:
                    results, start = known, position + 1
                    self._note_known(walker, position, results)
                    continue
            paused = self._paused(pipeline, layout, position, results, seed)
            if paused is not None:
                return LazyDict({key: PartOf(paused, key) for key in SAMPLE_KEYS})
            if self.run.hands_back and _is_network(step):
                raise NeedsTrainingProcess(f'a sample cannot pause for {type_name(step)}')
        return results if results is None else walker.at_once(walker.walk_from(start, results))

    def _note_known(self, walker: Walker, position: int, results: dict) -> None:
        if not walker.follows:
            put_down(results, as_given=True)
        if self.run.watch is not None:
            self.run.watch(walker.pipeline[position], results, (position,))
        if self.run.record is not None:
            name = type_name(walker.pipeline[position])
            self.run.line = self.run.record.line(walker.name, position, name)
            self.run.note(Outcome.WAITED)

    def _paused(
        self, pipeline: Pipeline, layout: Layout, position: int, results: dict, seed: int | None
    ) -> Paused | None:
        """None if the training process could not go on with the sample from here."""
        recipe = pipeline.recipe
        if not (self.pausing and layout.packs and recipe and recipe.still_is(pipeline.transforms)):
            return None
        put_down(results)
        image = results.get('img') if type(results.get('img')) is LazyImage else None
        try:
            rest = sending.dumps({k: v for k, v in results.items() if image is None or k != 'img'})
        except (AttributeError, RuntimeError, TypeError, pickle.PicklingError):
            return None
        step, later = layout.steps[position], layout.steps[position:]
        paused = Paused(recipe, position, image, rest, saved_state(self.run.seed), seed)
        if image is not None:
            has_file = image.origin().file is not None
            pausing = [one for one in steps_in(later) if isinstance(one, PausingStep)]
            paused.hash_pixels = any(one.needs_pixel_hash(has_file) for one in pausing)
            paused.cold = step is pausing[0] and step.will_be_known(image, later[1:2])
            paused.on_host = pausing[0].on_host
        return paused


@dataclass(eq=False)
class Paused:
    """A sample that has stopped before the step at ``position``.

    Attributes:
        rest: Its other results, pickled.
        seed: For the steps that have generators of their own.
        hash_pixels: Whether a later step needs a hash of its source's pixels.
        cold: Whether it waits for a result that later epochs will know.
        on_host: Whether the step wants the pixels on the host.
    """

    recipe: Recipe
    position: int
    image: LazyImage | None
    rest: bytes
    state: RandomState | int
    seed: int | None
    hash_pixels: bool = False
    cold: bool = False
    on_host: bool = False
    sample: dict | None = None

    def task(self, run: Run) -> Task:
        steps = self.recipe.require_steps()
        results = sending.loads(self.rest)
        if self.image is not None:
            results['img'] = self.image.but()
        walk = self.recipe.walker(run, steps).walk_from(self.position, results)
        attach = None if self.seed is None else seeded(own_generators(steps), self.seed)
        return Task(walk, self.state, attach)

    def finished(self) -> dict:
        """The sample, for a dataset or a collate function that reads it."""
        if self.sample is not None:
            return self.sample
        outer = active_run() or Run()
        if outer.hands_back:
            step = type_name(self.recipe.steps[self.position]) if self.recipe.steps else 'a network'
            raise NeedsTrainingProcess(f'its samples are read while they wait for {step}')
        run = replace(outer, run_pipeline=None, resumed=True)
        (sample,) = run_together([self.task(run)], run, run.new_kernels(False).device)
        if isinstance(sample, Exception):
            raise sample
        if sample is None:
            raise UsageError(
                f'A step after a network has dropped {describe(sending.loads(self.rest))}, which '
                'its dataset was using already. Drop samples before the first network.'
            )
        self.sample = guarded(sample)
        return self.sample  # type: ignore[return-value]


class PartOf(Lazy):
    """One key of a paused sample."""

    def __init__(self, paused: Paused, key: str) -> None:
        self.paused, self.key = paused, key

    def make(self) -> Any:
        return self.paused.finished()[self.key]


def paused_of(sample: Any) -> Paused | None:
    """What a sample waits for, unless somebody has read or replaced a part of it."""
    if type(sample) is not LazyDict:
        return None
    first, second = (dict.get(sample, key) for key in SAMPLE_KEYS)
    if type(first) is type(second) is PartOf and first.paused is second.paused:
        return first.paused if first.paused.sample is None else None
    return None
