"""Moves plain boxes in NumPy, which on a few of them is ten times as quick as torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, HorizontalBoxes

from ...lazy import Adapter


class _Quick(HorizontalBoxes):
    """It gives stock's float32 results. No step of a user's meets it, nor does the model.

    Its methods replace the tensor, and never write to it.
    """

    def __getitem__(self, index: Any) -> BaseBoxes:
        if isinstance(index, np.ndarray) and index.ndim == 1:
            return _holding(_Quick, torch.from_numpy(self.tensor.numpy()[index]))
        return super().__getitem__(index)

    @classmethod
    def cat(cls, box_list: Sequence[BaseBoxes], dim: int = 0) -> BaseBoxes:
        return _holding(cls, torch.cat([one.tensor for one in box_list], dim))

    def rescale_(self, scale_factor: Sequence[float]) -> None:
        if any(factor != 1 for factor in scale_factor):
            self._become(self.tensor.numpy() * np.array([*scale_factor] * 2, np.float32))

    def translate_(self, distances: Sequence[float]) -> None:
        if any(distances):
            self._become(self.tensor.numpy() + np.array([*distances] * 2, np.float32))

    def clip_(self, img_shape: Sequence[int]) -> None:
        most = np.array([img_shape[1], img_shape[0]] * 2, np.float32)
        self._become(np.minimum(np.maximum(self.tensor.numpy(), 0), most))

    def flip_(self, img_shape: Sequence[int], direction: str = 'horizontal') -> None:
        corners = self.tensor.numpy().copy()
        if direction != 'vertical':
            corners[:, ::2] = img_shape[1] - corners[:, 2::-2]
        if direction != 'horizontal':
            corners[:, 1::2] = img_shape[0] - corners[:, 3::-2]
        self._become(corners)

    def project_(self, homography_matrix: Any) -> None:
        corners, matrix = self.tensor.numpy(), np.asarray(homography_matrix, np.float32)
        xs, ys = corners[:, (0, 2, 0, 2), None], corners[:, (1, 1, 3, 3), None]
        moved = xs * matrix[:, 0] + ys * matrix[:, 1] + matrix[:, 2]
        points = moved[..., :2] / moved[..., 2:]
        self._become(np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1))

    def is_inside(self, img_shape: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or kwargs:
            return super().is_inside(img_shape, *args, **kwargs)
        x0, y0, x1, y1 = self.tensor.numpy().T
        return torch.from_numpy((x0 < img_shape[1]) & (y0 < img_shape[0]) & (x1 > 0) & (y1 > 0))

    def _become(self, corners: np.ndarray) -> None:
        self.tensor = torch.from_numpy(corners)


def _holding(kind: type, tensor: torch.Tensor) -> Any:
    boxes: Any = object.__new__(kind)
    boxes.tensor = tensor
    return boxes


def _is_plain(boxes: Any) -> bool:
    if type(boxes) is not HorizontalBoxes:
        return False
    return boxes.tensor.dtype == torch.float32 and boxes.tensor.is_cpu and boxes.tensor.ndim == 2


def movable(several: Sequence[BaseBoxes]) -> list[Any]:
    """Boxes of one class, whose methods leave the given ones as they are."""
    if all(map(_is_plain, several)):
        return [_holding(_Quick, one.tensor) for one in several]
    return [one.clone() for one in several]


def as_stock(boxes: Any) -> Any:
    return _holding(HorizontalBoxes, boxes.tensor) if type(boxes) is _Quick else boxes


class QuickBoxes(Adapter):
    """Comes first among the bases of an adapter in which stock's code moves the boxes."""

    def transform(self, results: dict) -> dict | None:
        boxes: Any = results.get('gt_bboxes')
        # To compute boxes from masks, stock looks their class up in its registry.
        if not _is_plain(boxes) or getattr(self, 'recompute_bbox', False):
            return super().transform(results)  # type: ignore[misc]
        quick = results['gt_bboxes'] = _holding(_Quick, boxes.tensor)
        try:
            return super().transform(results)  # type: ignore[misc]
        finally:  # stock moves them in place, which whoever else holds them sees
            boxes.tensor, left = quick.tensor, results['gt_bboxes']
            results['gt_bboxes'] = boxes if left is quick else as_stock(left)
