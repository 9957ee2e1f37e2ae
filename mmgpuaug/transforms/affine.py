"""Rotate, Shear and Translate."""

from __future__ import annotations

from typing import Any

import numpy as np
from mmpretrain.datasets import transforms as stock

from ..errors import UsageError
from ..structures import Interp
from .base import BatchPlan, colour, twin, unsupported_filter
from .magnitude import Operation


class _Affine(Operation):
    """Adds ``from_key``: the sample's key that holds the angle or magnitude.

    The value is used as it is, with its own sign, and ``prob`` then defaults to 1.
    """

    _value = 'magnitude'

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
        self._fill = colour(self.pad_val, first_only=isinstance(self, stock.Rotate))

    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, values = self.draw(plan, index, getattr(self, self._value))
        if self.from_key is not None:
            values = plan.values(self.from_key, index)[:, 0]
        matrix = np.zeros((len(index), 2, 3))
        matrix[:, 0, 0] = matrix[:, 1, 1] = 1
        self._shape(matrix, values, plan.sizes[index])
        plan.warp(index, matrix, Interp.named(self.interpolation), self._fill)

    def obstacle(self) -> str | None:
        return unsupported_filter(self.interpolation)


@twin
class Rotate(_Affine, stock.Rotate):
    _value = 'angle'

    def _shape(self, matrix: np.ndarray, angle: np.ndarray, sizes: np.ndarray) -> None:
        cos, sin = self.scale * np.cos(np.radians(angle)), self.scale * np.sin(np.radians(angle))
        y, x = (sizes.T - 1) / 2 if self.center is None else self.center[::-1]
        matrix[:, 0, 0] = matrix[:, 1, 1] = cos
        matrix[:, 0, 1], matrix[:, 1, 0] = -sin, sin
        matrix[:, 0, 2], matrix[:, 1, 2] = (1 - cos) * x + sin * y, (1 - cos) * y - sin * x


@twin
class Shear(_Affine, stock.Shear):
    def _shape(self, matrix: np.ndarray, magnitude: np.ndarray, sizes: np.ndarray) -> None:
        row = int(self.direction == 'vertical')
        matrix[:, row, 1 - row] = magnitude.astype(np.float32)


@twin
class Translate(_Affine, stock.Translate):
    def _shape(self, matrix: np.ndarray, magnitude: np.ndarray, sizes: np.ndarray) -> None:
        row = int(self.direction == 'vertical')
        matrix[:, row, 2] = (magnitude * sizes[:, 1 - row]).astype(np.float32)
