"""The base of a step that plans for a whole batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch

from ..errors import UnlikeImagesError, UsageError, type_name
from ..kernels import Execution
from ..lazy import BatchStep, LazyImage, Walker, adapter_for
from ..lazy.bases import Op, Origin, Resident
from ..lazy.making import executed
from ..lazy.merging import add_ops
from ..lazy.pausing import Call
from ..lazy.record import Outcome
from ..plan import Plan, Planning, global_seed
from ..targets import MOVING_KEYS
from .base import Step, note_scaling


class DeviceTransform(BatchStep, Step):
    """A transform that draws parameters for a whole batch and leaves the pixels to the kernels.

    Subclasses write :meth:`plan`. That also makes them ordinary transforms of one image. It is
    called in the training process, so it may read the iteration.

    Attributes:
        random: False if the result depends on the image alone. Only then may a later
            model-driven crop cache its boxes.

    Example:
        >>> class Darken(DeviceTransform):
        ...     def plan(self, plan, index):
        ...         gain = plan.rng.uniform(0.5, 1, (len(index), 1, 1))
        ...         plan.table(index, np.arange(256) * gain)
    """

    random = True

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        """Draw parameters from ``plan.rng`` for the images ``index``, which may be none."""
        raise NotImplementedError

    def signature(self) -> str:
        """Text that differs whenever the result can; part of a box cache's key."""
        return f'{type(self).__name__}{sorted(vars(self).items())}'

    @torch.no_grad()
    def run_batch(self, calls: Sequence[Call], seed: int) -> None:
        """The images are made before the step, which gets a Plan of its own, and again after it."""
        run, images = calls[0].walker.run, [call.results['img'] for call in calls]
        try:
            made = executed(images, run.new_kernels).result()
        except UnlikeImagesError:
            for number, call in enumerate(calls):
                self.run_batch([call], seed + number)
            return
        plan = Plan(made.sizes, made.pixel)
        pixels = Execution(run.new_kernels(plan.is_deep), made)
        following = {key for one in images if one.followers for key in one.followers.moved_keys}
        plan.planning = Planning(
            np.random.default_rng(seed),
            Samples(calls),
            [key for key in MOVING_KEYS if key in following],
            None if any(image.random for image in images) else steps_before(calls[0]),
            run.training,
            pixels,
            partial(_add_step, calls),
        )
        self.plan(plan, np.arange(len(plan)))
        del plan.planning
        pixels.result()
        pixels.kernels = run.new_kernels(plan.is_deep)
        made, matrices = pixels.follow(plan).result(), plan.matrices()
        for row, (call, image) in enumerate(zip(calls, images, strict=True)):
            size = tuple(plan.sizes[row].tolist())
            base = Resident(made, row, size, run.new_kernels, self._origin_after(image))  # type: ignore[arg-type]
            call.results['img'] = after = _after(image, base, plan, matrices[row])
            after.random |= self.random
            if size != image.size:
                call.results['img_shape'] = size
                if np.allclose(matrices[row], np.diag([*np.divide(size, image.size)[::-1], 1])):
                    note_scaling(call.results, image.size, size)

    def _origin_after(self, image: LazyImage) -> Origin:
        origin = Origin() if self.random else image.origin(hash_pixels=True)
        if origin.history is None:
            return origin
        return origin._replace(history=(*origin.history, self.signature()))


def steps_before(call: Call) -> tuple:
    """The steps of its pipeline that have changed a call's image since it was loaded or read."""
    found: list = []
    for step in call.walker.pipeline[: call.at[0]] if call.at else ():
        adapter = adapter_for(step)
        waits = isinstance(step, BatchStep) or (adapter and adapter.outcome is Outcome.WAITED)
        found = [*found, step] if waits else []
    return tuple(found)


def _after(image: LazyImage, base: Resident, plan: Plan, matrix: np.ndarray) -> LazyImage:
    """The image that ``base`` holds, with its matrix and its targets moved by ``plan``."""
    before = np.array([*image.matrix, 0, 0, 1]).reshape(3, 3)
    after = image.on(base).but(size=base.size, pixel=base.pixel, note=None)
    after.matrix = tuple((matrix @ before)[:2].ravel().tolist())
    after.flat = base.pixel.depth == 1 and (image.flat or image.pixel.depth > 1)
    if image.followers is not None:
        own = Plan(plan.sizes[[base.row]], 1)
        own.stages = [op.take(np.array([base.row])) for op in plan.geometry()]
        own.label_swaps = [(swapped[[base.row]], pairs) for swapped, pairs in plan.label_swaps]
        after.followers = image.followers.after(Op((True, (), 0), _append, (own,), (), base.size))
    return after


def _append(plan: Plan, index: np.ndarray, other: Plan) -> None:
    for op in other.stages:
        plan.add(op)
    plan.sizes, plan.sealed = other.sizes.copy(), len(plan.stages)
    plan.label_swaps += other.label_swaps


def _add_step(calls: Sequence[Call], step: Any, plan: Plan, index: np.ndarray) -> None:
    """Does ``Plan.apply``. A step with no ``plan`` runs on each image as the plan has left it."""
    if isinstance(step, DeviceTransform) and type(step).plan is not DeviceTransform.plan:
        step.plan(plan, index)
        return
    run, images = calls[0].walker.run, []
    made, plan.sealed = plan.planning.pixels.follow(plan).result(), len(plan.stages)
    walker = Walker(dataclasses.replace(run, lazy=True, line=None))
    with global_seed(int(plan.rng.integers(1 << 62)), torch.device('cpu')):
        for row in index.tolist():
            base = Resident(made, row, tuple(plan.sizes[row].tolist()), run.new_kernels, Origin())  # type: ignore[arg-type]
            results = {**calls[row].results, 'img': LazyImage(base, base.size, base.pixel)}
            results = walker.at_once(walker.walk(step, results, ()))
            if getattr((results or {}).get('img'), 'base', None) is not base:
                raise UsageError(
                    f'{type_name(step)} needs the pixels, so a DeviceTransform cannot plan it. '
                    'Give it a place of its own in the pipeline.'
                )
            images.append(results['img'])
    add_ops(plan, images, index.tolist())


class Samples(Sequence):
    """Each call's data sample or, outside a pipeline, its results. Few steps ask for them.

    Attributes:
        pack: Makes a data sample of results. ``bindings`` sets it.
    """

    pack: ClassVar[Callable[[dict], Any]] = dict

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls

    def __len__(self) -> int:
        return len(self._calls)

    def __getitem__(self, row: Any) -> Any:
        return self._samples[row]

    @cached_property
    def _samples(self) -> list:
        return [Samples.pack(one.results) if one.at else one.results for one in self._calls]
