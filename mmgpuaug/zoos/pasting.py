"""What the adapters of the steps that make one image of several samples share."""

from __future__ import annotations

import numpy as np

from ..files import is_packable
from ..lazy import LazyImage, peek
from ..lazy.results import guarded, taken_back
from .dense import Bgr


def is_bgr(sample: dict) -> bool:
    image = peek(sample, 'img')
    if type(image) is LazyImage:
        return image.is_bgr and image.pillow is None
    return is_packable(image) and image.dtype == np.uint8 and image.shape[2:] == (3,)


def lazy_image_of(sample: dict) -> LazyImage:
    """That of a sample that is to be mixed in. An array is a copy, which nobody will write to."""
    image = peek(sample, 'img')
    return image if type(image) is LazyImage else LazyImage.of(image)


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
