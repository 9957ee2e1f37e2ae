"""torchvision's geometric steps, and the two conversions between which they stand.

Stock turns the image into a PIL one for them, usually RGB. Geometry treats all channels alike, so
here the image stays as it is, and its channels are reversed at the end only where stock's stay so.
"""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

import numpy as np
from mmpretrain.datasets import transforms as stock
from mmpretrain.datasets.transforms.processing import TorchVisonTransformWrapper
from mmpretrain.registry import TRANSFORMS as STOCK_TRANSFORMS
from torchvision import transforms as vision

from ..errors import UsageError
from ..registry import TRANSFORMS
from ..structures import Border, Interp, Pixel, Plan
from .base import TWINS, EightBit, Form, chosen, twin, unsupported_filter
from .colour import SWAP
from .windows import random_corner, shaped_windows

T = TypeVar('T', bound='type[_Torchvision]')


@twin
class NumpyToPIL(EightBit, stock.NumpyToPIL):
    """Begin a run of torchvision's steps. It is also named ``ToPIL``.

    It takes the arguments of mmpretrain's ``NumpyToPIL``.

    Example:
        >>> NumpyToPIL(to_rgb=True)(dict(img=np.uint8([[[1, 2, 3]]])))['img'].getpixel((0, 0))
        (3, 2, 1)
    """

    random = False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if plan.shown_as_rgb is None:
            plan.shown_as_rgb = np.zeros(len(plan), dtype=bool)
        plan.shown_as_rgb[index] = self.to_rgb

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        """Stock's conversion gives a grey image three channels."""
        return None if self.to_rgb and pixel.channels == 1 else super()._pixel_after(pixel, alone)

    def _form_after(self, form: Form) -> Form | None:
        return Form.PILLOW if form is Form.ARRAY else None


@twin
class PILToNumpy(EightBit, stock.PILToNumpy):
    """End a run of torchvision's steps. It is also named ``ToNumpy``.

    It takes the arguments of mmpretrain's ``PILToNumpy``.

    Example:
        >>> from PIL import Image
        >>> PILToNumpy(to_bgr=True)(dict(img=Image.new('RGB', (1, 1), (3, 2, 1))))['img'].tolist()
        [[[1, 2, 3]]]
    """

    random = False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        assert plan.shown_as_rgb is not None
        reversed_ = index[plan.shown_as_rgb[index] != bool(self.to_bgr)]
        if len(reversed_):
            plan.mix_channels(reversed_, SWAP)

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        return None if self.to_bgr and pixel.channels == 1 else super()._pixel_after(pixel, alone)

    def obstacle(self) -> str | None:
        return None if np.dtype(self.dtype or 'u1') == np.uint8 else f'it makes {self.dtype} images'

    def _form_after(self, form: Form) -> Form | None:
        return Form.ARRAY if form is Form.PILLOW else None


TRANSFORMS.register_module('ToPIL', module=NumpyToPIL)
TRANSFORMS.register_module('ToNumpy', module=PILToNumpy)


class _Torchvision(EightBit, TorchVisonTransformWrapper):
    """The twin of stock's wrapper round the class ``wrapped``, whose instance is ``t``."""

    wrapped: ClassVar[type]

    def __init__(self, **kwargs: Any) -> None:
        TorchVisonTransformWrapper.__init__(self, self.wrapped, **kwargs)

    __repr__ = TorchVisonTransformWrapper.__repr__

    def _run_stock(self, results: dict) -> dict | None:
        return TorchVisonTransformWrapper.__call__(self, results)

    def _form_after(self, form: Form) -> Form | None:
        return form if form is Form.PILLOW else None


def _wrapper_twin(cls: T) -> T:
    """A config finds it by what stock has registered, and a built step by the class inside."""
    cls.__name__ = f'torchvision/{cls.wrapped.__name__}'
    TWINS[STOCK_TRANSFORMS.get(cls.__name__)] = TWINS[cls.wrapped] = cls
    TRANSFORMS.register_module(module=cls)
    return cls


class _Scaling(_Torchvision):
    @property
    def _filter(self) -> str:
        return self.t.interpolation.value.removesuffix('-exact')

    def obstacle(self) -> str | None:
        return unsupported_filter(self._filter, 'pillow', resizing=True)

    def uniform_size(self, before: bool) -> bool:
        return before or np.size(self.t.size) == 2


@_wrapper_twin
class Resize(_Scaling):
    """``torchvision/Resize``: to a (height, width), or the short edge to one number."""

    wrapped, random = vision.Resize, False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        size, sizes = np.ravel(self.t.size), plan.sizes[index]
        if len(size) == 1:
            size = (size * sizes / sizes.min(axis=1, keepdims=True)).astype(np.int64)
        plan.scale(index, size, Interp.named(self._filter, 'pillow'))

    def obstacle(self) -> str | None:
        return super().obstacle() if self.t.max_size is None else 'max_size has no device version'


@_wrapper_twin
class RandomResizedCrop(_Scaling):
    """``torchvision/RandomResizedCrop``."""

    wrapped = vision.RandomResizedCrop

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.crop(index, *shaped_windows(plan, plan.sizes[index], self.t.scale, self.t.ratio))
        plan.scale(index, self.t.size, Interp.named(self._filter, 'pillow'))


@_wrapper_twin
class CenterCrop(_Torchvision):
    """``torchvision/CenterCrop``, which pads a smaller image with 0."""

    wrapped, random = vision.CenterCrop, False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        lacking = np.maximum(self.t.size - plan.sizes[index], 0)
        plan.pad(index, lacking // 2, lacking - lacking // 2)
        plan.crop(
            index, np.rint((plan.sizes[index] - self.t.size) / 2).astype(np.int64), self.t.size
        )

    def uniform_size(self, before: bool) -> bool:
        return True


@_wrapper_twin
class RandomCrop(_Torchvision):
    """``torchvision/RandomCrop``."""

    wrapped = vision.RandomCrop

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        crop, border = self.t, Border[self.t.padding_mode.upper()]
        if crop.padding is not None:
            left, top, right, bottom = np.resize(crop.padding, 4)
            plan.pad(index, (top, left), (bottom, right), int(crop.fill), border)
        if crop.pad_if_needed:
            lacking = np.maximum(crop.size - plan.sizes[index], 0)
            plan.pad(index, lacking, lacking, int(crop.fill), border)
        slack = plan.sizes[index] - crop.size
        if (slack < 0).any():
            raise UsageError(
                f'torchvision/RandomCrop: size={crop.size} is larger than '
                f'{plan.describe(index[slack.min(axis=1).argmin()])}. Resize the image first, or '
                'set pad_if_needed=True.'
            )
        plan.crop(index, random_corner(plan, slack), crop.size)

    def uniform_size(self, before: bool) -> bool:
        return True

    def obstacle(self) -> str | None:
        if np.ndim(self.t.fill) or not 0 <= self.t.fill <= 255:
            return 'its fill is not one byte'
        return 'its padding is negative' if np.min(self.t.padding or 0) < 0 else None


@_wrapper_twin
class RandomHorizontalFlip(_Torchvision):
    """``torchvision/RandomHorizontalFlip``."""

    wrapped = vision.RandomHorizontalFlip

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.flip(chosen(plan, index, self.t.p), (False, True))


@_wrapper_twin
class RandomVerticalFlip(_Torchvision):
    """``torchvision/RandomVerticalFlip``."""

    wrapped = vision.RandomVerticalFlip

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.flip(chosen(plan, index, self.t.p), (True, False))
