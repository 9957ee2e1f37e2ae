"""Turns steps into a Plan. Workers and the training process both plan with this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..structures import Facts, Key, Note, Plan, Planning, Stream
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
    if begun is None:
        plan = Plan(facts.sizes, facts.channels, key)
    else:
        plan = begun.take(np.arange(len(begun)))
    plan.planning = planning = Planning(facts, Stream(key), (), pixels, note or Note())
    for track in plan.branches(tracks):
        planning.stream = Stream(key, ('steps', track.name), track.done)
        planning.history = extended((), track.steps[: track.done])
        plan.apply(track.steps[track.done :], track.rows)
    del plan.planning
    return plan
