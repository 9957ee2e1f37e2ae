"""Rotate, Shear and Translate."""

from __future__ import annotations

from typing import Any

import numpy as np
from mmpretrain.datasets import transforms as stock

from ..errors import UsageError
from ..structures import Interp, Plan
from .base import colour, twin, unsupported_filter
from .magnitude import Operation


class _Affine(Operation):
    """Adds ``from_key``: the sample's key that holds the angle or magnitude.

    The value is used as it is, with its own sign, and ``prob`` then defaults to 1.
    """

    _value = 'magnitude'
    from_key: str | None = None

    def __init__(self, *args: Any, from_key: str | None = None, **kwargs: Any) -> None:
        if from_key is not None:
            if args or self._value in kwargs or 'magnitude_range' in kwargs:
                raise UsageError(
                    f'{type(self).__name__}: from_key replaces {self._value} and magnitude_range. '
                    'Give only one of them.'
                )
            kwargs = {'prob': 1.0, **kwargs, self._value: 0.0}
        super().__init__(*args, **kwargs)
        self.from_key = from_key

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, values = self.draw(plan, index, getattr(self, self._value))
        if self.from_key is not None:
            values = plan.values(self.from_key, index)[:, 0]
        matrix = np.zeros((len(index), 2, 3))
        matrix[:, 0, 0] = matrix[:, 1, 1] = 1
        self._shape(matrix, values, plan.sizes[index])
        # Shear and Translate hand OpenCV their first three values, so a fourth channel gets 0.
        value = (
            self.pad_val if isinstance(self, stock.Rotate) else colour(plan.pixel, self.pad_val)[:3]
        )
        fill = colour(plan.pixel, value, first_only=True)
        plan.warp(index, matrix, Interp.named(self.interpolation), fill)

    def obstacle(self) -> str | None:
        return unsupported_filter(self.interpolation)


@twin
class Rotate(_Affine, stock.Rotate):
    """Turn about the centre by ``angle`` degrees, clockwise, keeping the size.

    It takes the arguments of mmpretrain's ``Rotate``, and ``from_key``: the key of the
    sample that holds the value to use, with its own sign.

    Example:
        >>> step = Rotate(angle=180, prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[200, 100, 0]]
    """

    _value = 'angle'

    def _shape(self, matrix: np.ndarray, angle: np.ndarray, sizes: np.ndarray) -> None:
        cos, sin = self.scale * np.cos(np.radians(angle)), self.scale * np.sin(np.radians(angle))
        y, x = (sizes.T - 1) / 2 if self.center is None else self.center[::-1]
        matrix[:, 0, 0] = matrix[:, 1, 1] = cos
        matrix[:, 0, 1], matrix[:, 1, 0] = -sin, sin
        matrix[:, 0, 2], matrix[:, 1, 2] = (1 - cos) * x + sin * y, (1 - cos) * y - sin * x


@twin
class Shear(_Affine, stock.Shear):
    """Slant along ``direction`` by ``magnitude``, keeping the size.

    It takes the arguments of mmpretrain's ``Shear``, and ``from_key``: the key of the
    sample that holds the value to use, with its own sign.

    Example:
        >>> step = Shear(magnitude=1.0, prob=1.0, random_negative_prob=0.0)
        >>> step(dict(img=np.uint8([[1, 2], [3, 4]])))['img'].tolist()
        [[1, 2], [128, 3]]
    """

    def _shape(self, matrix: np.ndarray, magnitude: np.ndarray, sizes: np.ndarray) -> None:
        row = int(self.direction == 'vertical')
        matrix[:, row, 1 - row] = magnitude.astype(np.float32)


@twin
class Translate(_Affine, stock.Translate):
    """Shift along ``direction`` by ``magnitude``, a fraction of the side.

    It takes the arguments of mmpretrain's ``Translate``, and ``from_key``: the key of the
    sample that holds the value to use, with its own sign.

    Example:
        >>> step = Translate(magnitude=0.34, prob=1.0, random_negative_prob=0.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[128, 0, 100]]
    """

    def _shape(self, matrix: np.ndarray, magnitude: np.ndarray, sizes: np.ndarray) -> None:
        row = int(self.direction == 'vertical')
        matrix[:, row, 2] = (magnitude * sizes[:, 1 - row]).astype(np.float32)
