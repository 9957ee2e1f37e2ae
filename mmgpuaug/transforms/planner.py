"""Turns steps into a Plan. Workers and the training process both plan with this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import UnlikeViewsError
from ..kernels import Execution
from ..structures import Facts, Key, Note, Plan, Planning, Stream, Views
from ..structures.planning import extended


class Track(NamedTuple):
    """The images of a batch that go through one list of steps.

    Attributes:
        name: Sets its draws apart from those of other tracks.
        done: How many of the steps are planned already.
        start: How many the batch's source images had been through before.
    """

    name: str
    steps: Sequence[Any]
    rows: np.ndarray
    done: int = 0
    start: int = 0

    @property
    def host_steps(self) -> range:
        """The next run of steps that are not planned, but called on each image."""
        hosted = [step._hosting is not None for step in self.steps]
        first = [*hosted, True].index(True, self.done)
        return range(first, [*hosted, False].index(False, first))


def make_plan(
    tracks: Sequence[Track],
    facts: Facts,
    key: Key,
    begun: Plan | None = None,
    pixels: Any = None,
    note: Note | None = None,
) -> Plan:
    """Draw the steps of ``tracks`` that are not planned yet.

    A step's draws follow from the key, its track's name and its position. So they are the same
    whether a list is planned at once or in parts, and in whichever process.

    Args:
        begun: The plan of the steps that are done. It is not changed.
        pixels: The batch's ``Execution``, which a network needs.
        note: What the step before these has left. It gets what the last of them leaves.

    Example:
        >>> from mmgpuaug.transforms.resize import Resize
        >>> track = Track('test', [Resize(scale=(4, 2))], rows=np.arange(1))
        >>> make_plan([track], Facts(sizes=np.array([[30, 50]])), Key()).sizes.tolist()
        [[2, 4]]
    """
    plan = Plan.of(facts, key) if begun is None else begun.take(np.arange(len(begun)))
    plan.planning = planning = Planning(facts, Stream(key), (), pixels, note or Note())
    for track in plan.branches(tracks):
        planning.stream = Stream(key, ('steps', track.name), track.done)
        planning.history = extended((), track.steps[: track.done])
        plan.apply(track.steps[track.done :], track.rows)
    if planning.views:
        _plan_views(plan, key)
    del plan.planning
    return plan


class _Request(NamedTuple):
    images: np.ndarray
    views: int
    draw: Callable[[Plan, np.ndarray], None]
    needs_pixels: bool
    stream: Stream
    history: tuple | None


def ask_for_views(
    plan: Plan,
    index: np.ndarray,
    views: int,
    draw: Callable[[Plan, np.ndarray], None],
    needs_pixels: bool = False,
) -> None:
    """Turn each of the images ``index`` into ``views`` images, once every other step is planned.

    Args:
        draw: Is called with the Plan of all views, and a (views, n) array of the rows of these.
    """
    planning = plan.planning
    planning.views.append(
        _Request(index, views, draw, needs_pixels, planning.stream, planning.history)
    )


def _plan_views(plan: Plan, key: Key) -> None:
    outer = plan.planning
    counts, requests = np.zeros(len(plan), dtype=np.int64), outer.views
    for request in requests:
        counts[request.images] = request.views
    if (counts != counts[0]).any():
        raise UnlikeViewsError(
            f'the pipelines of one batch give different numbers of views: {np.unique(counts)}'
        )
    count, facts, pixels = int(counts[0]), outer.facts, None
    facts = Facts(
        np.tile(plan.sizes, (count, 1)),
        plan.pixel,
        list(facts.fields) * count,
        list(facts.digests) * count,
        files=list(facts.files) * count,
        training=facts.training,
    )
    op = Views(count, Plan.of(facts, key))
    plan.sealed = len(plan.stages)
    if any(request.needs_pixels for request in requests):
        images, kernels = outer.pixels.follow(plan).result(), outer.pixels.kernels
        rows = np.tile(np.arange(len(plan)), count)
        pixels = Execution(type(kernels)(kernels.device), images.take(rows))
    planning = op.plan.planning = Planning(facts, outer.stream, (), pixels)
    for request in op.plan.branches(one for one in requests if one.views == count):
        planning.stream, planning.history = request.stream, request.history
        request.draw(op.plan, op.rows(request.images).reshape(count, -1))
    del op.plan.planning
    plan._append(op)
    plan.views, plan.pixel, plan.is_deep = count, op.plan.pixel, plan.is_deep or op.plan.is_deep
