"""Targets that follow a lazy image. They too are moved only when somebody wants them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..plan import Pixel, Plan
from ..targets import KINDS, MOVING_KEYS, Targets
from ..targets.kinds import Map
from .bases import Op
from .values import Lazy, peek


@dataclass(eq=False)
class Followers:
    """A sample's targets, and the geometric ops that they have yet to go through."""

    targets: Targets
    given: dict[str, Any]
    ops: tuple[Op, ...] = ()

    def after(self, op: Op) -> Followers:
        return Followers(self.targets, self.given, (*self.ops, op))

    @property
    def moved_keys(self) -> Collection[str]:
        return self.targets.values.keys()

    @cached_property
    def _plan(self) -> Plan:
        plan = Plan(np.array([self.targets.size]), Pixel('float32', 1))
        for op in self.ops:
            op.function(plan, np.arange(1), *op.settings, *(np.array([one]) for one in op.values))
        return plan

    @cached_property
    def moved(self) -> dict[str, np.ndarray]:
        return self.targets.moved(self._plan)

    def moved_again_in(self, results: dict) -> list[str]:
        """The targets that ops have moved, and that a step has then given other places."""
        keys = (key for key in MOVING_KEYS if self.ops and key in self.moved_keys)
        made = ((key, _numbers_in(peek(results, key))) for key in keys)
        return [
            key
            for key, new in made
            if new is not None and _lies_elsewhere(key, new, self.moved[key])
        ]

    def as_given(self) -> dict[str, Any]:
        classed = {key: one for key, one in self.given.items() if _has_a_class(one)}
        if classed and not (self._plan.stages or self._plan.label_swaps):
            return self.targets.values | classed  # so polygons stay polygons, and no box is dropped
        return {key: _like(self.given[key], value) for key, value in self.moved.items()}


def _numbers_in(value: Any) -> np.ndarray | None:
    """Those of an array, a tensor or mmdet's boxes. None for a target that nobody has read."""
    value = getattr(value, 'tensor', value)
    value = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
    return value if isinstance(value, np.ndarray) and value.dtype.kind in 'biuf' else None


def _lies_elsewhere(key: str, new: np.ndarray, old: np.ndarray) -> bool:
    """Other labels in a map are no move, and nor is a choice of some of the boxes."""
    if isinstance(KINDS[key], Map):
        return new.ndim == old.ndim and new.shape[-2:] != old.shape[-2:]
    rows = {row.tobytes() for row in old}
    return new.shape[1:] == old.shape[1:] and any(
        row.tobytes() not in rows for row in new.astype(old.dtype)
    )


def _has_a_class(given: Any) -> bool:
    return hasattr(given, 'to_ndarray') or hasattr(given, 'tensor')


def _like(given: Any, moved: np.ndarray) -> Any:
    """In the class of mmdet's boxes or masks, if it had one. Polygons have become bitmaps."""
    if hasattr(given, 'to_ndarray'):
        bitmaps = given[:0].to_bitmap() if hasattr(given, 'to_bitmap') else given
        return type(bitmaps)(moved, *moved.shape[1:])
    return type(given)(moved) if hasattr(given, 'tensor') else moved


class LazyTarget(Lazy):
    """Stands under a target's key while a step that we do not know has the sample."""

    def __init__(self, followers: Followers, key: str) -> None:
        self.followers, self.key = followers, key

    def make(self) -> np.ndarray:
        return self.followers.moved[self.key].copy()
