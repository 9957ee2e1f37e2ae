"""Runs steps as they are written, one sample at a time.

A step that has an adapter adds ops to the lazy image. Any other is called with a dict that makes
the pixels if the step reads them. A step that needs a whole batch is yielded to whoever is running
the batch; see ``together``.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import MissingImageError, type_name
from ..files import unpackable
from ..files.packing import PACKABLE
from .adapters import ADAPTERS, Adapter, Walk, adapter_for, inherited_adapter
from .cropped import Before, call_watched, crop_of
from .image import LazyImage
from .pausing import BatchStep, Call, PausingStep
from .record import Outcome
from .results import MASK_CHANNELS, guarded, lift, put_down, taken_back
from .run import NeedsTrainingProcess, Run

# What a step needs in order to take a target from the source's frame to the image's.
_OF_THE_SOURCE = frozenset({'scale_factor', 'ori_shape', 'width', 'height'})


@dataclass
class Walker:
    """Takes samples through the steps of one pipeline.

    Attributes:
        follows: Whether targets follow the ops, as in mmpretrain. If not, stock's steps move them.
        pipeline, name: The list that it walks, and what the record calls that.
        before: It goes before each place in the recipe, if the image has been through others.
    """

    run: Run
    follows: bool = False
    pipeline: Sequence[Any] = ()
    name: str = ''
    before: tuple[int, ...] = ()

    adapters = ADAPTERS
    takes = PACKABLE  # the images that `lift` can make lazy

    @classmethod
    def of(cls, run: Run, pipeline: Sequence[Any], name: str = '') -> Walker:
        packs = () if name in (run.unfollowed or ()) else reversed(pipeline)
        for adapter in map(inherited_adapter, packs):
            if adapter is not None and adapter.packs:
                return cls(run, adapter.packs_targets(), pipeline, name)
        return cls(run, False, pipeline, name)

    def lift(self, results: dict, carry: bool) -> LazyImage | None:
        return lift(results, self.run, carry)

    def walk_from(self, start: int, results: Any, stop: int | None = None) -> Walk:
        """The pipeline's steps from a position on, each with its line in the record."""
        run = self.run
        for position, step in enumerate(self.pipeline[start:stop], start):
            if run.record is not None:
                run.line = run.record.line(self.name, position, type_name(step))
            results = yield from self.walk(step, results, (position,))
            if results is None:
                break
            if run.watch is not None:
                run.watch(step, results, (position,))
        return results

    def walk_all(self, steps: Iterable[Any], results: Any, at: tuple[int, ...]) -> Walk:
        """Steps in a row, inside the step at ``at``."""
        for number, step in enumerate(steps):
            results = yield from self.walk(step, results, (*at, number))
            if results is None:
                break
            if self.run.watch is not None:
                self.run.watch(step, results, (*at, number))
        return results

    def walk(self, step: Any, results: Any, at: tuple[int, ...]) -> Walk:
        """One step, whose place in the recipe is ``at``."""
        if type(results) is not dict:  # a user's own kind of dict is left to the steps themselves
            return step(results)
        adapter = adapter_for(step, self.adapters)
        if adapter is None:
            if isinstance(step, BatchStep):
                return (yield from self._wait_for(step, results, at))
            return self.as_written(step, results)
        if not (self.run.lazy or adapter.outcome is Outcome.OPENED or MASK_CHANNELS in results):
            return self.as_written(step, results)
        why = self._make_ready(step, adapter, results, at)
        if why:
            return self._declined(step, adapter, results, why)
        if self.run.line is not None:
            self.run.note(adapter.outcome)
        if adapter.holds_steps:
            results = yield from adapter.walk(self, results, at)
        elif crop_of(results) is None:
            results = adapter.transform(results)
        else:
            before, results = Before(step, results), adapter.transform(results)
            before.settle(results, before.annotations if adapter.needs_image else ())
        if adapter.carries_targets and not self.follows and type(results) is dict:
            put_down(results, as_given=True)
        return results

    def as_written(self, step: Any, results: dict, why: str = '') -> Any:
        """Call the step itself."""
        shown, line, image = guarded(results), self.run.line, results.get('img')
        if type(image) is LazyImage:
            image.note = None
        if line is None:
            return self._call(step, shown, results)
        made, start = line.outcomes.get(Outcome.MADE), time.perf_counter()
        if self.run.resumed:
            self.run.note(Outcome.RESUMED)
        else:
            has_pixels = image is not None and shown is results
            self.run.note(Outcome.ON_PIXELS if has_pixels else Outcome.NO_PIXELS)
        results = self._call(step, shown, results)
        if self.run.resumed:
            line.seconds, line.why = line.seconds + time.perf_counter() - start, why
        elif line.outcomes.get(Outcome.MADE) != made:
            patched = 'one of its methods has been replaced' * (type(step) in self.adapters)
            line.culprit, line.why = type_name(step), why or patched
        return results

    def at_once(self, walk: Walk) -> Any:
        """Finish a walk now. A BatchStep gets a batch of one."""
        while True:
            try:
                call = next(walk)
            except StopIteration as end:
                return end.value
            if call.step.is_network and self.run.hands_back:
                raise NeedsTrainingProcess(
                    f'{type_name(call.step)} stands where no sample can pause'
                )
            call.step.run_batch([call], call.seed)

    def _call(self, step: Any, shown: dict, results: dict) -> Any:
        """``results`` gets the step's edits of ``shown``, since a dataset may still hold it."""
        followers = getattr(results.get('img'), 'followers', None)
        read = set[str]()
        if followers is not None:
            shown.read = read  # type: ignore[attr-defined]
        try:
            returned = call_watched(step, shown) if followers is None else step(shown)
        except KeyError as error:
            if error.args == ('img',) and 'inputs' in shown:
                raise _after_the_pack(step) from error
            raise
        if followers is not None and isinstance(returned, dict):
            for key in followers.moved_again_in(returned):
                self._note_second_move(step, key, read & _OF_THE_SOURCE)
        if shown is not results:
            edited = taken_back(shown)
            results.clear()
            results.update(edited)
        return results if returned is shown else taken_back(returned)

    def _note_second_move(self, step: Any, key: str, clues: set[str]) -> None:
        """A step that works from the source's frame was written for stock, and gets stock's way."""
        name, run = type_name(step), self.run
        if clues and run.unfollowed is not None:
            run.unfollowed.add(self.name)
            self.follows = False
            run.warnings.add(
                f'{name} moves {key} itself, by {min(clues)}. So its pipeline treats masks, boxes '
                'and keypoints as stock does, where most steps leave them behind. Without that '
                'step they would follow every step.'
            )
        else:
            run.warnings.add(
                f'{name} changes {key}, which have followed the image through every step before '
                'it. If it makes up for a stock step that leaves them behind, they now move twice, '
                'so remove it.'
            )

    def _make_ready(self, step: Any, adapter: Adapter, results: dict, at: tuple[int, ...]) -> str:
        """Give the adapter its lazy image. Returns why that cannot be, if so."""
        image = results.get('img')
        carry = self.follows or adapter.carries_targets
        if carry if type(image) is LazyImage else adapter.needs_image:
            image = self.lift(results, carry)
        if type(image) is LazyImage:
            image.at, image.random = self.before + at, image.random or adapter.draws
            if not adapter.holds_steps:
                image.note = None
            return adapter.declines(image)
        if not adapter.needs_image:
            return ''
        if 'img' not in results and 'inputs' in results:
            raise _after_the_pack(step)
        return f'its image is not {self.takes}'

    def _declined(self, step: Any, adapter: Adapter, results: dict, why: str) -> Any:
        before = results.get('img')
        if adapter.moves_pixels and getattr(before, 'followers', None) is not None:
            self.run.warnings.add(
                f'{type_name(step)} treats masks, boxes and keypoints as in stock, where most '
                f'steps leave them behind, since {why}.'
            )
        results = self.as_written(step, results, why)
        if self.run.line is not None:
            self.run.line.why = self.run.line.why or why
        if type(before) is LazyImage and type(results) is dict and not adapter.moves_pixels:
            after = self.lift(results, carry=False)
            if after is not None and after.size == before.size:
                after.matrix, after.source_size = before.matrix, before.source_size
        return results

    def _image_for(self, step: BatchStep, results: dict) -> LazyImage:
        image = self.lift(results, step.carries_targets)
        if image is None or image.pillow is not None:
            raise unpackable(results, type_name(step))
        return image

    def _wait_for(self, step: BatchStep, results: dict, at: tuple[int, ...]) -> Walk:
        image, line = self._image_for(step, results), self.run.line
        image.at = self.before + at
        yield Call(step, results, at, self, int(np.random.randint(1 << 62)) if step.random else 0)
        self.run.line = line
        if not self.follows:
            put_down(results, as_given=True)
        return results


def _after_the_pack(step: Any) -> MissingImageError:
    return MissingImageError(
        f'{type_name(step)} needs the image, and stands after the step that packs it. Put it '
        'before the pack step.'
    )


def steps_in(steps: Iterable[Any]) -> Iterator[Any]:
    """Built steps, and all the steps inside them."""
    for step in steps:
        yield step
        inner = getattr(step, 'subroutines', None) or getattr(step, 'transforms', ())
        yield from steps_in(inner if isinstance(inner, Iterable) else ())


def unpaused_in(steps: Iterable[Any]) -> list[Any]:
    """Those of :func:`steps_in` that are no pausing step, and are not inside one."""
    every = list(steps_in(steps))
    theirs = set(map(id, steps_in(step for step in every if isinstance(step, PausingStep))))
    return [step for step in every if id(step) not in theirs]
