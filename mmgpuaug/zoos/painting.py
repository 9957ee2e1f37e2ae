"""For steps that paint boxes by assigning to slices of the image."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..lazy import Adapter, LazyImage, ops


def as_assigned(image: LazyImage, value: Any) -> tuple:
    """The pixel that NumPy makes of ``value``, when it is assigned to such an image."""
    pixel = np.empty((1, 1, image.pixel.channels), image.dtype)
    pixel[...] = value
    return tuple(pixel.ravel().tolist())


class _Paintable:
    """Stands for the image while stock's code runs. Each assignment adds an op."""

    def __init__(self, image: LazyImage) -> None:
        self.image, self.shape = image, image.shape

    def __setitem__(self, key: tuple[slice, ...], value: Any) -> None:
        down, across = (range(side)[part] for side, part in zip(self.shape[:2], key, strict=False))
        box = (down.start, across.start), (len(down), len(across))
        self.image = self.image.then(ops.paint, (as_assigned(self.image, value),), *box)


class Painting(Adapter):
    """Stock's code draws the boxes, and sees to the annotations."""

    def declines(self, image: LazyImage) -> str:
        if image.flat or image.pixel.masks:
            return 'it takes only an image with a channel axis, and with no mask among its channels'
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        paintable = results['img'] = _Paintable(results['img'])
        try:
            return super().transform(results)  # type: ignore[misc]
        finally:
            results['img'] = paintable.image
