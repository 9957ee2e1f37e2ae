"""Transforms of a neighbourhood or a box: sharpen, blur, erase."""

from __future__ import annotations

import functools
from statistics import NormalDist

import numpy as np
from mmpretrain.datasets import transforms as stock

from ..structures import PALETTE_SIZE, Pixel, Plan
from .base import DeviceTransform, EightBit, between, chosen, colour, twin
from .magnitude import Operation
from .windows import random_corner


@twin
class Sharpness(EightBit, Operation, stock.Sharpness):
    """Sharpen by ``magnitude``, or with a negative one smooth.

    It takes the arguments of mmpretrain's ``Sharpness``.

    Example:
        >>> step = Sharpness(magnitude=1.0, prob=1.0, random_negative_prob=0.0)
        >>> step(dict(img=np.uint8([[100, 126, 100]])))['img'].tolist()
        [[88, 138, 88]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        plan.filter(index, 1, centre=4, factor=1 + magnitude, reflect=True)


@twin
class GaussianBlur(EightBit, Operation, stock.GaussianBlur):
    """Blur with a standard deviation of ``radius`` pixels.

    It takes the arguments of mmpretrain's ``GaussianBlur``. As in Pillow, it is three box filters
    each way, whose fractional radius gives the variance (Gwosdek et al., "Theoretical foundations
    of Gaussian convolution by extended box filtering").

    Example:
        >>> step = GaussianBlur(radius=1.0, prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[43, 100, 158]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, sigma = self.draw(plan, index, self.radius)
        variance = sigma**2 / 3
        whole = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
        edge = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance)
        edge /= 6 * (variance - (whole + 1) ** 2)
        for axis in ((0, 1),) * 3 + ((1, 0),) * 3:
            plan.filter(index, (whole[:, None] + 1) * axis, edge=edge)


@twin
class Cutout(Operation, stock.Cutout):
    """Paint a box of ``shape``, at a random place, with ``pad_val``.

    It takes the arguments of mmpretrain's ``Cutout``.

    Example:
        >>> step = Cutout(shape=9, pad_val=7, prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[7, 7, 7]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if self.shape is None:
            index, side = self.draw(plan, index, None)
            size = side.astype(np.int64)[:, None]
        else:
            index, size = chosen(plan, index, self.prob), np.array(self.shape)
        # Stock draws the centre from 1, not 0, and slides a box that would start outside inwards.
        centre = 1 + plan.rng.random((len(index), 2)) * (plan.sizes[index] - 1)
        corner = np.maximum(centre - size / 2, 0).astype(np.int64)
        value = self.pad_val if plan.pixel.dtype == 'float32' else np.trunc(self.pad_val)
        plan.fill(index, corner, size, colour(plan.pixel, value))


@twin
class RandomErasing(DeviceTransform, stock.RandomErasing):
    """With probability ``erase_prob``, paint a box of random size with a colour or with noise.

    It takes the arguments of mmpretrain's ``RandomErasing``.

    Example:
        >>> step = RandomErasing(erase_prob=1.0, fill_color=7)
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].max().item()
        7
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, rng = chosen(plan, index, self.erase_prob), plan.rng
        sizes = plan.sizes[index]
        aspect = np.exp(between(rng, np.log(self.aspect_range), len(index)))
        area = sizes.prod(axis=1) * rng.uniform(
            self.min_area_ratio, self.max_area_ratio, len(index)
        )
        size = np.rint(np.sqrt(np.column_stack([area * aspect, area / aspect])))
        size = np.minimum(size.astype(np.int64), sizes)
        corner = random_corner(plan, np.maximum(sizes - size - 1, 0))  # never flush with the end
        palette = None
        if self.mode == 'rand':
            std = self.fill_std and tuple(self.fill_std)
            palette = _palette(tuple(self.fill_color), std, plan.pixel)
        plan.fill(index, corner, size, colour(plan.pixel, np.trunc(self.fill_color)), palette)


@functools.lru_cache(maxsize=16)
def _palette(mean: tuple[float, ...], std: tuple[float, ...] | None, pixel: Pixel) -> np.ndarray:
    """Evenly spaced quantiles of the noise: normal, or without ``std`` uniform.

    Stock's noise is bytes, whatever the image. Where stock fails, on other than three channels, a
    mean that no byte holds lifts that limit.
    """
    shares = (np.arange(PALETTE_SIZE) + 0.5) / PALETTE_SIZE
    if std is None:
        return np.tile(shares * 256, (pixel.channels, 1)).astype(np.uint8)
    normal = np.array([NormalDist().inv_cdf(share) for share in shares])
    means, stds = (np.resize(one, pixel.channels)[:, None] for one in (mean, std))
    noise = np.trunc(means + stds * normal)
    as_bytes = pixel.channels == 3 or (min(mean) >= 0 and max(mean) < 256)
    return pixel.saturated(noise.clip(0, 255) if as_bytes else noise)
