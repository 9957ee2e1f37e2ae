"""Moves the boxes of a mosaic in NumPy, which on a few boxes is ten times as quick as torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, HorizontalBoxes


class Corners:
    """Has the methods of ``HorizontalBoxes`` that mixing calls, with their float32 results."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __getitem__(self, rows: np.ndarray) -> Corners:
        return Corners(self.values[rows])

    @staticmethod
    def cat(several: Sequence[Corners]) -> Corners:
        return Corners(np.concatenate([one.values for one in several]))

    def rescale_(self, factors: Sequence[float]) -> None:
        self.values = self.values * np.array([*factors, *factors], np.float32)

    def translate_(self, distances: Sequence[float]) -> None:
        self.values = self.values + np.array([*distances, *distances], np.float32)

    def clip_(self, size: Sequence[int]) -> None:
        most = np.array([size[1], size[0]] * 2, np.float32)
        self.values = np.minimum(np.maximum(self.values, 0), most)

    def flip_(self, size: Sequence[int]) -> None:
        """From left to right."""
        self.values = self.values[:, (2, 1, 0, 3)]
        self.values[:, ::2] = size[1] - self.values[:, ::2]

    def is_inside(self, size: Sequence[int]) -> np.ndarray:
        x0, y0, x1, y1 = self.values.T
        return (x0 < size[1]) & (y0 < size[0]) & (x1 > 0) & (y1 > 0)


def movable(several: Sequence[BaseBoxes]) -> list[Any]:
    """Boxes of one class, whose methods leave the given ones as they are."""
    if all(type(one) is HorizontalBoxes and one.tensor.dtype == torch.float32 for one in several):
        return [Corners(one.tensor.numpy()) for one in several]
    return [one.clone() for one in several]


def as_stock(boxes: Any) -> BaseBoxes:
    if isinstance(boxes, Corners):
        return HorizontalBoxes(torch.from_numpy(boxes.values), clone=False)
    return boxes
