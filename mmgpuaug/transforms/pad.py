"""Padding."""

from __future__ import annotations

import numpy as np
from mmcv import transforms as stock

from ..structures import Border, Plan
from .base import DeviceTransform, colour, twin


def padded_sizes(step: stock.Pad, sizes: np.ndarray) -> np.ndarray:
    """(N, 2) what mmcv's ``Pad`` makes of images of these sizes. It never cuts."""
    size = sizes.max(axis=1, keepdims=True) if step.pad_to_square else sizes
    if step.size_divisor is not None:
        size = -(-size // step.size_divisor) * step.size_divisor
    elif step.size is not None:
        size = np.array(step.size[::-1])
    return np.maximum(size, sizes)


@twin
class Pad(DeviceTransform, stock.Pad):
    """Pad at the bottom and right: to ``size``, a (width, height), to a multiple, or to a square.

    It takes the arguments of mmcv's ``Pad``.

    Example:
        >>> step = Pad(size_divisor=16)
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (32, 48, 3)
    """

    random = False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        value, ignore = self.pad_val.get('img', 0), self.pad_val.get('seg', 255)
        plan.pad(
            index,
            0,
            padded_sizes(self, plan.sizes[index]) - plan.sizes[index],
            colour(plan.pixel, value, first_only=isinstance(value, float)),
            Border[self.padding_mode.upper()],
            np.nan if ignore == 255 else ignore,  # the default yields to the preprocessor's
        )

    def uniform_size(self, before: bool) -> bool:
        return before or self.size is not None
