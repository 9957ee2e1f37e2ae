"""What the adapters of the steps that make one image of several samples share."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..files import is_packable
from ..lazy import LazyImage, peek
from ..lazy.results import guarded, taken_back
from .dense import Bgr

QUARTERS = ('top_left', 'top_right', 'bottom_left', 'bottom_right')


def is_bgr(sample: dict) -> bool:
    image = peek(sample, 'img')
    if type(image) is LazyImage:
        return image.is_bgr and image.pillow is None
    return is_packable(image) and image.dtype == np.uint8 and image.shape[2:] == (3,)


def lazy_image_of(sample: dict) -> LazyImage:
    """That of a sample that is to be mixed in. An array is a copy, which nobody will write to."""
    image = peek(sample, 'img')
    return image if type(image) is LazyImage else LazyImage.of(image)


def place_in_mosaic(
    pieces: list, step: Any, quarter: str, centre: tuple[int, ...], image: LazyImage
) -> tuple[int, int]:
    """Add what a quarter shows of an image to ``pieces``. Returns its shift down and across."""
    (left, top, _, _), (x0, y0, x1, y1) = step._mosaic_combine(quarter, centre, image.size[::-1])
    if x1 > x0 and y1 > y0:
        pieces.append((image.cropped(y0, x0, y1 - y0, x1 - x0), top, left))
    return top - y0, left - x0


class Mixing(Bgr):
    """Subclasses write :meth:`mixed`. Where that cannot serve, stock's code gets the pixels."""

    moves_pixels = True

    def transform(self, results: dict) -> dict:
        if self.can_mix(results):
            return self.mixed(results)
        return taken_back(super().transform(guarded(results)))  # type: ignore[misc]

    def can_mix(self, results: dict) -> bool:
        """Whether all the images that it may take are BGR."""
        return 'mix_results' in results and all(map(is_bgr, results['mix_results']))

    def mixed(self, results: dict) -> dict:
        raise NotImplementedError
