"""Crops."""

from __future__ import annotations

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from ..structures import Border, Plan
from .base import DeviceTransform, between, colour, twin
from .pad import Pad
from .resize import Scaling, require_positive
from .windows import draw_windows, random_corner, shaped_windows


def _centre_square(sizes: np.ndarray, side: int, padding: int) -> tuple[np.ndarray, np.ndarray]:
    """EfficientNet's centre crop, whose side is fractional until ``imcrop`` truncates it."""
    span = side / (side + padding) * sizes.min(axis=1, keepdims=True)
    corner = np.rint((sizes - span) / 2).astype(np.int64)
    last = np.minimum((corner + span - 1).astype(np.int64), sizes - 1)
    return corner, np.maximum(last - corner + 1, 1)


@twin
class CenterCrop(DeviceTransform, mmcv_stock.CenterCrop):
    """Keep ``crop_size``, a (width, height), from the middle.

    It takes the arguments of mmcv's ``CenterCrop``.

    Example:
        >>> step = CenterCrop(crop_size=(20, 10))
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (10, 20, 3)
    """

    random = False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.crop_size, 'crop_size')
        if self.auto_pad:
            arguments = {key: value for key, value in self.pad_cfg.items() if key != 'type'}
            Pad(**{**arguments, 'size': self.crop_size}).plan(plan, index)
        sizes = plan.sizes[index]
        size = np.minimum(self.crop_size[::-1], sizes)
        plan.crop(index, np.rint((sizes - size) / 2).astype(np.int64), size)

    def uniform_size(self, before: bool) -> bool:
        return True

    def obstacle(self) -> str | None:
        if self.auto_pad and self.pad_cfg.get('type') not in ('Pad', mmcv_stock.Pad):
            return 'pad_cfg is not a Pad'
        return None if self.clip_object_border else 'the device always clips boxes'


@twin
class RandomCrop(DeviceTransform, stock.RandomCrop):
    """Pad if asked, then keep ``crop_size``, a (height, width), from a random place.

    It takes the arguments of mmpretrain's ``RandomCrop``.

    Example:
        >>> step = RandomCrop(crop_size=(20, 10))
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (20, 10, 3)
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.crop_size, 'crop_size')
        fill = colour(plan.pixel, self.pad_val, first_only=True)
        if self.padding is not None:  # stock pads with a constant here, whatever the mode
            left, top, right, bottom = np.resize(self.padding, 4)
            plan.pad(index, (top, left), (bottom, right), fill)
        if self.pad_if_needed:
            margin = (np.maximum(np.subtract(self.crop_size, plan.sizes[index]), 0) + 1) // 2
            plan.pad(index, margin, margin, fill, Border[self.padding_mode.upper()])
        sizes = plan.sizes[index]
        size = np.minimum(self.crop_size, sizes)
        plan.crop(index, random_corner(plan, sizes - size), size)

    def uniform_size(self, before: bool) -> bool:
        return True


@twin
class RandomResizedCrop(Scaling, stock.RandomResizedCrop):
    """Cut a window of random area and shape, and resize it to ``scale``, a (height, width).

    It takes the arguments of mmpretrain's ``RandomResizedCrop``.

    Example:
        >>> step = RandomResizedCrop(scale=(20, 10))
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (20, 10, 3)
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.scale)
        ranges = self.crop_ratio_range, self.aspect_ratio_range
        plan.crop(index, *shaped_windows(plan, plan.sizes[index], *ranges, self.max_attempts))
        plan.scale(index, self.scale, self.interp)


@twin
class EfficientNetRandomCrop(Scaling, stock.EfficientNetRandomCrop):
    """EfficientNet's random window, resized to a square of side ``scale``.

    It takes the arguments of mmpretrain's ``EfficientNetRandomCrop``.

    Example:
        >>> step = EfficientNetRandomCrop(scale=16)
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (16, 16, 3)
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.scale)
        ways = self._attempt, self._fallback
        plan.crop(index, *draw_windows(plan, plan.sizes[index], *ways, self.max_attempts))
        plan.scale(index, self.scale, self.interp)

    def _attempt(
        self, rng: np.random.Generator, height: np.ndarray, width: np.ndarray, shape: tuple
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        least, most = (ratio * height * width for ratio in self.crop_ratio_range)
        aspect = between(rng, self.aspect_ratio_range, shape)
        tallest = np.rint(np.sqrt(most / aspect))
        fitting = np.floor((width + 0.5 - 1e-7) / aspect)
        fitting -= fitting * aspect > width
        tallest = np.minimum(np.where(tallest * aspect > width, fitting, tallest), height)
        shortest = np.minimum(np.rint(np.sqrt(least / aspect)), tallest)
        tried_h = np.rint(rng.uniform(shortest, tallest))
        tried_w = np.rint(tried_h * aspect)
        area = tried_h * tried_w
        fits = (area >= np.maximum(least, self.min_covered * height * width)) & (area <= most)
        return tried_h, tried_w, fits

    def _fallback(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _centre_square(sizes, self.scale[0], self.crop_padding)


@twin
class EfficientNetCenterCrop(Scaling, stock.EfficientNetCenterCrop):
    """EfficientNet's central square, resized to a side of ``crop_size``.

    It takes the arguments of mmpretrain's ``EfficientNetCenterCrop``.

    Example:
        >>> step = EfficientNetCenterCrop(crop_size=16)
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (16, 16, 3)
    """

    random = False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.crop_size, 'crop_size')
        plan.crop(index, *_centre_square(plan.sizes[index], self.crop_size, self.crop_padding))
        plan.scale(index, (self.crop_size, self.crop_size), self.interp)
