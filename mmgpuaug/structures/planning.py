"""What steps may consult while a Plan is being made. A finished Plan has none of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .randomness import Stream
from .sources import Facts


@dataclass
class Note:
    """What a step leaves for the step that comes right after it, and for no later one."""

    value: Any = None


@dataclass
class Planning:
    """The state of one pass over some steps.

    Attributes:
        history: The steps that this branch has had, or None after a random one.
        pixels: In the training process, the batch's ``Execution``, for a step that must see it.
        views: The steps that make views, which are planned once all branches have reached them.
    """

    facts: Facts
    stream: Stream
    history: tuple | None = ()
    pixels: Any = None
    note: Note = field(default_factory=Note)
    views: list[Any] = field(default_factory=list)


def extended(history: tuple | None, steps: Iterable[Any]) -> tuple | None:
    """A :attr:`Planning.history` after ``steps``."""
    steps = tuple(steps)
    return None if history is None or any(step.random for step in steps) else history + steps
