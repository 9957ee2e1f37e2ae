"""Transforms that choose among others, for each image on its own.

Alternatives are planned as branches, so they share stages however many there are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from ..structures import Pixel, Plan
from .base import DeviceTransform, Form, chosen, twin


def uniform_size(steps: Sequence[Any], before: bool) -> bool:
    """Whether images have one size after all of ``steps``."""
    for step in steps:
        before = step.uniform_size(before)
    return before


def _common(alternatives: Sequence[Sequence[Any]], start: Any, after: Callable) -> Any:
    """What all alternatives make of ``start``. None if they differ, or a step gives None."""
    ends = set()
    for steps in alternatives:
        now = start
        for step in steps:
            now = now and after(step, now)
        ends.add(now)
    return ends.pop() if len(ends) == 1 else None


class Container(DeviceTransform):
    """A step that holds others."""

    def alternatives(self) -> Sequence[Sequence[Any]]:
        """The sequences of steps that an image may go through."""
        raise NotImplementedError

    def children(self) -> Sequence[Any]:
        return [step for steps in self.alternatives() for step in steps]

    def uniform_size(self, before: bool) -> bool:
        ends = [uniform_size(steps, before) for steps in self.alternatives()]
        # If only some alternatives set the size, the images part ways.
        setting = {uniform_size(steps, False) for steps in self.alternatives()}
        return all(ends) and len(setting) == 1

    def obstacle(self) -> str | None:
        for child in self.children():
            name = type(child).__name__
            if not isinstance(child, DeviceTransform) or child._hosting:
                return f'it holds {name}, which has no device twin'
            if getattr(child, 'narrows', False) and len(self.alternatives()) > 1:
                return f'its {name} needs keep_channels=True'
            if child.obstacle():
                return f'in its {name}, {child.obstacle()}'
        return None

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        alternatives = self.alternatives()
        alone &= len(alternatives) == 1
        return _common(alternatives, pixel, lambda step, now: step._pixel_after(now, alone))

    def _form_after(self, form: Form) -> Form | None:
        return _common(self.alternatives(), form, lambda step, now: step._form_after(now))

    def _split(self, plan: Plan, index: np.ndarray, picks: np.ndarray) -> None:
        for number, steps in plan.branches(enumerate(self.alternatives())):
            plan.apply(steps, index[picks == number])


@twin
class Compose(Container, mmcv_stock.Compose):
    """Apply ``transforms`` in order.

    It takes the arguments of mmcv's ``Compose``.

    Example:
        >>> step = Compose([dict(type='mmgpuaug.Invert', prob=1.0)])
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[255, 155, 55]]
    """

    def alternatives(self) -> Sequence[Sequence[Any]]:
        return [self.transforms]

    @property
    def random(self) -> bool:  # type: ignore[override]
        return any(step.random for step in self.transforms)

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.apply(self.transforms, index)


@twin
class RandomApply(Container, mmcv_stock.RandomApply):
    """With probability ``prob``, apply ``transforms``. Each image has its own draw.

    It takes the arguments of mmcv's ``RandomApply``.

    Example:
        >>> step = RandomApply([dict(type='mmgpuaug.Invert', prob=1.0)], prob=0.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[0, 100, 200]]
    """

    def alternatives(self) -> Sequence[Sequence[Any]]:
        return [self.transforms.transforms, *([[]] if self.prob < 1 else [])]

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.apply(self.transforms.transforms, chosen(plan, index, self.prob))


class _Choice(Container):
    def alternatives(self) -> Sequence[Sequence[Any]]:
        return [branch.transforms for branch in self.transforms]

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        self._split(plan, index, plan.rng.choice(len(self.transforms), len(index), p=self.prob))


@twin
class RandomChoice(_Choice, mmcv_stock.RandomChoice):
    """Apply one of ``transforms``. Each image has its own draw.

    It takes the arguments of mmcv's ``RandomChoice``.

    Example:
        >>> step = RandomChoice([dict(type='mmgpuaug.Invert', prob=1.0)] * 2)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[255, 155, 55]]
    """


@twin
class AutoAugment(_Choice, stock.AutoAugment):
    """Apply one of ``policies``, each a list of operations. Each image has its own draw.

    It takes the arguments of mmpretrain's ``AutoAugment``.

    Example:
        >>> step = AutoAugment([[dict(type='mmgpuaug.Invert', prob=1.0)]])
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[255, 155, 55]]
    """

    __repr__ = stock.AutoAugment.__repr__  # a line for each policy


@twin
class RandAugment(Container, stock.RandAugment):
    """Apply ``num_policies`` operations, drawn from ``policies`` for each image.

    It takes the arguments of mmpretrain's ``RandAugment``.

    Example:
        >>> step = RandAugment([dict(type='mmgpuaug.Invert', prob=1.0)], 2, 9)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[0, 100, 200]]
    """

    __repr__ = stock.RandAugment.__repr__  # a line for each operation

    def alternatives(self) -> Sequence[Sequence[Any]]:
        return [[step] for step in self.transforms]

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        for picks in plan.rng.integers(len(self.transforms), size=(self.num_policies, len(index))):
            self._split(plan, index, picks)
