"""The adapters of torchvision's geometric steps, and of the conversions that they stand between.

Stock turns the image into a PIL one for them, usually RGB. Geometry treats all channels alike, so
here the image stays as it is, and its channels are reversed at the end only where stock's stay so.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from mmpretrain.datasets import transforms as stock
from mmpretrain.datasets.transforms.processing import TorchVisonTransformWrapper
from torchvision import transforms as vision

from ...lazy import EightBit, LazyImage, adapter_for, ops
from ...plain import torchvision  # noqa: F401  (it has the adapters of the steps themselves)
from ...plain.adapting import IMAGE_STEPS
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


# Steps that change colours would take BGR for RGB where stock does, so they are not among these.
TORCHVISION = (
    vision.Resize, vision.RandomResizedCrop, vision.CenterCrop, vision.RandomCrop,
    vision.RandomHorizontalFlip, vision.RandomVerticalFlip,
)  # fmt: skip


@adapts(TorchVisonTransformWrapper)
class Torchvision(EightBit):
    """One class of stock's wraps each of torchvision's steps, as its ``t``.

    It declines beforehand all that the step's own adapter might, which would lose the targets.
    """

    takes_pillow = moves_pixels = True

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return type(self.t) not in (vision.Resize, vision.CenterCrop)

    def declines(self, image: LazyImage) -> str:
        step = self.t
        if type(step) not in TORCHVISION or adapter_for(step, IMAGE_STEPS) is None:
            return f"torchvision's {type(step).__name__} has no adapter"
        if np.ndim(fill := getattr(step, 'fill', 0)) or not 0 <= fill <= 255:
            return 'its fill is not one byte'
        if np.min(getattr(step, 'padding', None) or 0) < 0:
            return 'its padding is negative'
        if hasattr(step, 'interpolation'):
            filter = step.interpolation.value.removesuffix('-exact')
            return unsupported_filter(filter, 'pillow', True) or super().declines(image)
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        adapter: Any = adapter_for(self.t, IMAGE_STEPS)
        results.update(adapter.transform({'img': results['img']}))
        return results
