"""Geometry that keeps the aspect ratio: turn, letterbox, and a window that may leave the image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UsageError, describe, require_choice
from ..lazy import LazyImage
from ..lazy.ops import fill_value
from .base import (
    OpStep,
    Scaling,
    checked_fill,
    from_sample,
    op_step,
    require_positive,
    scaled,
    width_height,
)

_POSITIONS = {
    f'{row}-{column}'.strip('-') or 'center': (x, y)
    for row, y in (('top', 0), ('', 0.5), ('bottom', 1))
    for column, x in (('left', 0), ('', 0.5), ('right', 1))
}


def _fractions(name: str, position: str | Sequence[float]) -> tuple[float, float]:
    """(y, x), each from 0 to 1, from a name or an (x, y) pair."""
    if isinstance(position, str):
        require_choice(name, position, _POSITIONS)
        position = _POSITIONS[position]
    if np.shape(position) != (2,) or not all(0 <= share <= 1 for share in position):
        raise UsageError(f'{name} must be a name or (x, y) from 0 to 1, not {position!r}.')
    return position[1], position[0]


@op_step
class RotateToPortrait(OpStep):
    """Give images that are wider than tall a quarter turn.

    Args:
        clockwise: The direction of the turn.
    """

    def __init__(self, clockwise: bool = True) -> None:
        self.clockwise = clockwise

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        return image.turned(bool(self.clockwise)) if image.size[1] > image.size[0] else image


@op_step
class Letterbox(Scaling, OpStep):
    """Scale to fit inside ``size``, keeping the aspect ratio, then pad to it.

    Args:
        size: ``(width, height)``, or one side.
        pad_val: One value, or one per channel in the image's order (BGR).
        position: Where the image sits: ``'center'``, ``'top-left'``, ``'bottom'``, ..., or
            ``(x, y)``, the shares of the padding that go to the left and the top.
        interpolation, backend: As in ``Resize``.

    Example:
        >>> step = dict(type='Letterbox', size=(192, 256), pad_val=114)
    """

    def __init__(
        self,
        size: int | Sequence[int],
        pad_val: int | Sequence[int] = 0,
        position: str | Sequence[float] = 'center',
        interpolation: str = 'bilinear',
        backend: str = 'cv2',
    ) -> None:
        self.size = width_height('Letterbox: size', size)
        self.pad_val = checked_fill(pad_val)
        self.position = _fractions('Letterbox: position', position)
        self._set_filter(interpolation, backend)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), 'position': self.position[::-1]}

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        require_positive(self, self.size, 'size')
        size, frame = np.array(image.size), np.array(self.size[::-1])
        fitted = (size * (frame / size).min() + 0.5).astype(np.int64).clip(1, frame)
        before = ((frame - fitted) * self.position).astype(np.int64)
        image = scaled(image, fitted, self.interp, results)
        return image.padded(before, frame - fitted - before, fill_value(image.pixel, self.pad_val))


@op_step
class CropWindow(OpStep):
    """Cut out a window. What lies outside the image is padding.

    Args:
        size: ``(width, height)``, or one side.
        anchor: ``(x, y)``, a point of the image, in pixels; it may be negative or past the end.
        relative: Whether ``anchor`` is in fractions of the image's width and height.
        align: The point of the window that sits on the anchor, as ``Letterbox``'s ``position``.
        pad_val: One value, or one per channel in the image's order (BGR).
        from_key: A key of the sample. With ``size`` it holds the anchor; without, the window
            ``(x0, y0, x1, y1)``. ``relative`` applies to both.

    Example:
        >>> step = dict(type='CropWindow', size=256, anchor=(-20, 40))
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        anchor: Sequence[float] = (0, 0),
        relative: bool = False,
        align: str | Sequence[float] = 'top-left',
        pad_val: int | Sequence[int] = 0,
        from_key: str | None = None,
    ) -> None:
        if size is None and from_key is None:
            raise UsageError('CropWindow needs size=(width, height), or from_key for a box.')
        if np.shape(anchor) != (2,) or not (relative or all(float(v).is_integer() for v in anchor)):
            raise UsageError(
                f'CropWindow: anchor={anchor!r} is not (x, y) in whole pixels. For fractions of '
                'the image, add relative=True.'
            )
        self.size = None if size is None else width_height('CropWindow: size', size)
        self.anchor, self.relative, self.from_key = tuple(anchor), relative, from_key
        self.align = _fractions('CropWindow: align', align)
        self.pad_val = checked_fill(pad_val)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), 'align': self.align[::-1]}

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.from_key is not None

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        unit, points = np.array(image.size if self.relative else (1, 1)), np.array(self.anchor)
        if self.from_key is not None:
            points = from_sample(results, self.from_key, 2 if self.size else 4)
        if self.size is None:
            corner = np.floor(points[1::-1] * unit + 0.5).astype(np.int64)
            size = np.floor(points[:1:-1] * unit + 0.5).astype(np.int64) - corner
            if (size < 1).any():
                raise UsageError(
                    f'CropWindow: {self.from_key!r} of {describe(results)} is an empty box. It '
                    'must be (x0, y0, x1, y1), with x1 > x0 and y1 > y0.'
                )
        else:
            size = np.array(self.size[::-1])
            corner = np.floor(points[::-1] * unit - size * self.align + 0.5).astype(np.int64)
        before, after = np.maximum(-corner, 0), np.maximum(corner + size - image.size, 0)
        image = image.padded(before, after, fill_value(image.pixel, self.pad_val))
        return image.cropped(*(corner + before).tolist(), *size.tolist())
