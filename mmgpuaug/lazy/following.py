"""Targets that follow a lazy image. They too are moved only when somebody wants them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..plan import Pixel, Plan
from ..targets import Targets
from .bases import Op
from .values import Lazy


@dataclass(eq=False)
class Followers:
    """A sample's targets, and the geometric ops that they have yet to go through."""

    targets: Targets
    ops: tuple[Op, ...] = ()

    def after(self, op: Op) -> Followers:
        return Followers(self.targets, (*self.ops, op))

    @property
    def moved_keys(self) -> Collection[str]:
        return self.targets.values.keys()

    @cached_property
    def moved(self) -> dict[str, np.ndarray]:
        plan = Plan(np.array([self.targets.size]), Pixel('float32', 1))
        for op in self.ops:
            op.function(plan, np.arange(1), *op.settings, *(np.array([one]) for one in op.values))
        return self.targets.moved(plan)


class LazyTarget(Lazy):
    """Stands under a target's key while a step that we do not know has the sample."""

    def __init__(self, followers: Followers, key: str) -> None:
        self.followers, self.key = followers, key

    def make(self) -> np.ndarray:
        return self.followers.moved[self.key].copy()
