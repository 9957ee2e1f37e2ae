"""The steps that a worker leaves undone, and how the training process finds them again.

Networks and functions never travel with a batch. It carries a token instead, under which the
training process has kept the steps that its workers started with.
"""

from __future__ import annotations

import copy
import functools
import itertools
import uuid
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import UsageError
from ..networks import ModelCrop, steps_in
from ..structures import Plan
from ..transforms import TWINS, DeviceTransform
from .steps import type_name

_kept: weakref.WeakValueDictionary[str, Tail] = weakref.WeakValueDictionary()


class Tail(list):
    """The device steps at the end of one pipeline, or of one of its test-time views."""

    def __init__(self, steps: Iterable[Any], token: str | None = None) -> None:
        super().__init__(steps)
        self.token = token

    @property
    def before_barrier(self) -> int:
        """How many steps a worker can always plan."""
        return next((n for n, step in enumerate(self) if step.is_barrier()), len(self))

    @property
    def reach(self) -> int:
        """How many steps a worker can plan if the crops among them have their boxes cached."""
        leaves = [inner for step in self for inner in step.walk() if not _holds_steps(inner)]
        # A mask beside a crop needs the whole image, whether or not the box is known.
        paired = [
            a
            for a, b in itertools.pairwise(leaves)
            if isinstance(a, ModelCrop) and a.shares_with(b)
        ]
        for number, step in enumerate(self):
            cached = not any(earlier.random for earlier in self[: number + 1])
            barriers = (
                inner for inner in step.walk() if inner.is_barrier() and not _holds_steps(inner)
            )
            if not all(
                cached and isinstance(b, ModelCrop) and b.is_plain_when_known() and b not in paired
                for b in barriers
            ):
                return number
        return len(self)

    @property
    def fixed(self) -> list[Any]:
        """The steps at its start that draw nothing, whose result the image cache holds."""
        return list(itertools.takewhile(lambda step: not step.random, self[: self.reach]))

    @property
    def has_barrier(self) -> bool:
        return self.before_barrier < len(self)

    @property
    def needs_digest(self) -> bool:
        return any(inner._needs_digest for step in self for inner in step.walk())

    @property
    def sample_keys(self) -> list[str]:
        """The keys of a sample from which its steps take parameters."""
        return [key for step in self for inner in step.walk() for key in inner.sample_keys()]

    def kept(self, frozen: bool) -> Tail:
        """A copy that batches can refer to, for as long as the caller holds it.

        Args:
            frozen: Copy the twins too. Workers see no later edit of them, and nor should the part
                of their pipeline that is planned here. Networks and users' steps are never copied.
        """
        shared = {
            id(inner): inner
            for step in self
            for inner in step.walk()
            if inner.is_barrier() and not _holds_steps(inner)
        }
        tail = Tail(copy.deepcopy(list(self), shared) if frozen else self, uuid.uuid4().hex)
        _kept[str(tail.token)] = tail
        return tail

    def __deepcopy__(self, memo: dict) -> Tail:
        return self

    def __reduce__(self) -> tuple:
        return _find, (self.token, [type_name(step) for step in self])


def has_network(steps: Iterable[Any]) -> bool:
    """Whether any of these built steps, or any inside them, must not run in a worker."""
    return any(getattr(step, '_is_network', False) is True for step in steps_in(steps))


def _holds_steps(step: DeviceTransform) -> bool:
    """Whether it is a container of ours, and so a barrier only by what it holds."""
    return type(step) in TWINS.values()


def _find(token: str | None, names: list[str]) -> Tail:
    tail = _kept.get(token or '')
    if tail is not None and [type_name(step) for step in tail] == names:
        return tail
    return Tail(map(_absent, names), token)


class AbsentStep(DeviceTransform):
    """Holds the place of a step that lives in another process."""

    def __init__(self, name: str, step: DeviceTransform | None = None) -> None:
        self.__name__, inside = name, Tail([step] if step else [])
        self._needs_digest, self._keys = inside.needs_digest, inside.sample_keys
        self._hosting, self._is_network = getattr(step, '_hosting', None), has_network(inside)

    def sample_keys(self) -> list[str]:
        return self._keys

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        raise UsageError(
            f'{self.__name__} must be planned in the training process, but this batch has lost its '
            'way to that step. Change a pipeline that holds it only from a hook, and leave the '
            "pipeline's result as it is. Otherwise set num_workers=0."
        )


_absent = functools.cache(AbsentStep)
