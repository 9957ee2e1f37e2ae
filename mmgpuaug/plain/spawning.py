"""Keeps networks out of spawned workers, which get the user's whole dataset by pickle."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ..lazy import PausingStep

# Any other process that the user spawns, such as a rank, must get the networks.
_is_ours = contextvars.ContextVar('starting_workers', default=False)


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """The processes that start in the block are a loader's."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def leave_behind(steps: Iterable[PausingStep]) -> None:
    for step in steps:
        ForkingPickler.register(type(step), _reduced)


def _reduced(step: PausingStep) -> Any:
    if not _is_ours.get():
        return step.__reduce_ex__(2)
    light = step.for_a_worker()
    return object.__new__, (type(light),), light.__reduce_ex__(2)[2]
