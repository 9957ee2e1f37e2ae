"""The adapters of torchvision's geometric steps, and of the conversions that they stand between.

Stock turns the image into a PIL one for them, usually RGB. Geometry treats all channels alike, so
here the image stays as it is, and its channels are reversed at the end only where stock's stay so.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmpretrain.datasets import transforms as stock
from mmpretrain.datasets.transforms.processing import TorchVisonTransformWrapper
from torchvision import transforms as vision

from ...errors import UsageError
from ...lazy import EightBit, LazyImage, ops
from ...lazy.adapters import Unpatched
from ...plan import Border, Interp
from ...transforms.base import unsupported_filter
from ..mmcv import adapts


@adapts(stock.NumpyToPIL)
class NumpyToPIL(EightBit):
    draws = False

    def declines(self, image: LazyImage) -> str:
        if image.pixel.masks or (image.pixel.channels == 1 and (self.to_rgb or not image.flat)):
            return 'it changes the channels of such an image'
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        results['img'] = results['img'].but(pillow=bool(self.to_rgb))
        return results


@adapts(stock.PILToNumpy)
class PILToNumpy(EightBit):
    draws, takes_pillow = False, True

    def declines(self, image: LazyImage) -> str:
        if np.dtype(self.dtype or 'u1') != np.uint8:
            return f'it makes {self.dtype} images'
        if self.to_bgr and image.pixel.channels == 1:
            return 'it changes the channels of such an image'
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        image = results['img']
        image = image if image.pillow == bool(self.to_bgr) else image.then(ops.swap_channels)
        results['img'] = image.but(pillow=None)
        return results


def _shaped_like(image: LazyImage) -> torch.Tensor:
    """torchvision's ``get_params`` ask an image for its size alone."""
    return torch.empty(0, *image.size)


def _filter(step: Any) -> str:
    return step.interpolation.value.removesuffix('-exact')


def _resize(step: Any, image: LazyImage) -> LazyImage:
    size = np.ravel(step.size)
    if len(size) == 1:
        size = (size * image.size / min(image.size)).astype(np.int64)
    return image.resized(size.tolist(), Interp.named(_filter(step), 'pillow'))


def _random_resized_crop(step: Any, image: LazyImage) -> LazyImage:
    window = step.get_params(_shaped_like(image), step.scale, step.ratio)
    return image.cropped(*window).resized(step.size, Interp.named(_filter(step), 'pillow'))


def _centre_crop(step: Any, image: LazyImage) -> LazyImage:
    """A smaller image is padded with 0."""
    lacking = np.maximum(np.subtract(step.size, image.size), 0)
    image = image.padded(lacking // 2, lacking - lacking // 2)
    top, left = (round((side - kept) / 2) for side, kept in zip(image.size, step.size, strict=True))
    return image.cropped(top, left, *step.size)


def _random_crop(step: Any, image: LazyImage) -> LazyImage:
    fill, border = (int(step.fill),), Border[step.padding_mode.upper()]
    if step.padding is not None:
        left, top, right, bottom = np.resize(step.padding, 4)
        image = image.padded((top, left), (bottom, right), fill, border)
    if step.pad_if_needed:
        lacking = np.maximum(np.subtract(step.size, image.size), 0)
        image = image.padded(lacking, lacking, fill, border)
    if min(np.subtract(image.size, step.size)) < 0:
        raise UsageError(
            f'torchvision/RandomCrop: size={step.size} is larger than an image of {image.size}. '
            'Resize the image first, or set pad_if_needed=True.'
        )
    return image.cropped(*step.get_params(_shaped_like(image), step.size))


def _flip(rows: bool, columns: bool) -> Callable[[Any, LazyImage], LazyImage]:
    return lambda step, image: image.flipped(rows, columns) if torch.rand(1) < step.p else image


TORCHVISION: dict[type, Callable[[Any, LazyImage], LazyImage]] = {
    vision.Resize: _resize,
    vision.RandomResizedCrop: _random_resized_crop,
    vision.CenterCrop: _centre_crop,
    vision.RandomCrop: _random_crop,
    vision.RandomHorizontalFlip: _flip(False, True),
    vision.RandomVerticalFlip: _flip(True, False),
}
_UNPATCHED = {kind: Unpatched(kind) for kind in TORCHVISION}


@adapts(TorchVisonTransformWrapper)
class Torchvision(EightBit):
    """One class of stock's wraps each of torchvision's steps, as its ``t``."""

    takes_pillow = moves_pixels = True

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return type(self.t) not in (vision.Resize, vision.CenterCrop)

    def declines(self, image: LazyImage) -> str:
        step = self.t
        if type(step) not in TORCHVISION or not _UNPATCHED[type(step)].holds_for(step):
            return f"torchvision's {type(step).__name__} has no adapter"
        if getattr(step, 'max_size', None) is not None:
            return 'its max_size has no adapter'
        if np.ndim(fill := getattr(step, 'fill', 0)) or not 0 <= fill <= 255:
            return 'its fill is not one byte'
        if np.min(getattr(step, 'padding', None) or 0) < 0:
            return 'its padding is negative'
        if hasattr(step, 'interpolation'):
            return unsupported_filter(_filter(step), 'pillow', True) or super().declines(image)
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        results['img'] = TORCHVISION[type(self.t)](self.t, results['img'])
        return results
