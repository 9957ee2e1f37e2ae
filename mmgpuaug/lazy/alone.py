"""Runs one of our steps where no loader of ours is walking its pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..errors import type_name
from ..files import unpackable
from .adapters import Adapter, Walk, inherited_adapter
from .image import LazyImage
from .pausing import BatchStep
from .results import frame_of, lift, put_down, taken_back
from .run import Run, current_run
from .steps import Walker
from .values import LazyDict, real, unguarded


def run_alone(step: Any, results: dict, otherwise: Callable[[dict], Any] | None = None) -> Any:
    """Run one of our steps as an ordinary transform, which gives real pixels and targets.

    Args:
        otherwise: What to call for an image that the step's adapter does not take.
    """
    outer, own = current_run(), taken_back(results) if type(results) is LazyDict else dict(results)
    run = Run(
        outer.key, new_kernels=outer.new_kernels, training=outer.training, ignore=outer.ignore
    )
    run.hands_back, run.warnings, run.shared = outer.hands_back, outer.warnings, outer.shared
    run.needs = outer.needs
    carry = step.carries_targets if isinstance(step, BatchStep) else True
    walker, image = Walker(run, follows=True), lift(own, run, carry)
    if isinstance(step, BatchStep):
        walk = walker.walk(step, own, ())
    else:
        adapter = inherited_adapter(step)
        assert adapter is not None
        if image is None or adapter.declines(image):
            if otherwise is None:
                raise unpackable(results, type_name(step))
            return otherwise(results)
        walk = _walk_adapter(walker, adapter, own)
    with run.active():
        own = walker.at_once(walk)
    if own is None:
        return None
    put_down(own, as_given=True)
    if carry and type(own.get('img')) is LazyImage:
        own.update(frame_of(own['img']))
    made = {key: real(value) for key, value in unguarded(own).items()}
    results.clear()
    results.update(made)
    return results


def _walk_adapter(walker: Walker, adapter: Adapter, results: dict) -> Walk:
    if adapter.holds_steps:
        return (yield from adapter.walk(walker, results, ()))
    return adapter.transform(results)
