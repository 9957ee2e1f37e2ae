"""The functions of ops. Each plans one kind of op for all the images of a batch that have it.

Their tables repeat the arithmetic of mmcv, Pillow and torchvision, rounding included. See ``Op``
for the order of the arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ..errors import UsageError
from ..kernels.base import GREY_WEIGHTS, NUDGE, TENSOR_GREY_WEIGHTS
from ..kernels.opencv import blends_in_float64
from ..plan import PALETTE_SIZE, Border, Clahe, ColourKind, Interp, Pixel, Plan, Widen

LEVELS = np.arange(256, dtype=np.uint8)
_SWAP = ((0, 0, 1, 0.5), (0, 1, 0, 0.5), (1, 0, 0, 0.5))
Array = np.ndarray


def fill_value(pixel: Pixel, value: Any, first_only: bool = False) -> tuple:
    """One such pixel, from a number or a sequence. Grey takes the first of three.

    ``first_only`` is for the stock steps that hand a number to OpenCV, which then fills the first
    channel with it and the others with 0. It takes up to four numbers in the same way, and repeats
    those four over any further channels.
    """
    plain = isinstance(value, int | float) or type(value) is tuple
    return _fill_value(pixel, value if plain else tuple(np.ravel(value).tolist()), first_only)


@functools.lru_cache(maxsize=256)
def _fill_value(pixel: Pixel, value: Any, first_only: bool) -> tuple:
    values, channels = np.ravel(value), pixel.channels
    if pixel.masks and len(values) == pixel.depth:  # a stock step has counted MaskBySeg's channel
        values = values[:channels]
    if first_only and 1 <= len(values) <= 4:
        values = np.append(values, (0, 0, 0))[:4]
    elif len(values) not in (1, channels) and not (
        len(values) == 3 and (channels == 1 or (values == values[0]).all())
    ):
        raise UsageError(
            f'A fill value for {pixel} must be one number, or one for each channel, and not '
            f'{value!r}.'
        )
    return tuple(pixel.saturated(np.resize(values, channels)).tolist())


def scale(plan: Plan, index: Array, interp: Interp, mask_interp: Interp, size: Array) -> None:
    plan.scale(index, size, interp, mask_interp)


def pad(
    plan: Plan, index: Array, fill: tuple, border: Border, ignore: Any, before: Array, after: Array
) -> None:
    plan.pad(index, before, after, fill, border, np.nan if ignore is None else ignore)


def turn(plan: Plan, index: Array, clockwise: bool) -> None:
    plan.turn(index, clockwise)


def warp(
    plan: Plan, index: Array, interp: Interp, fill: tuple, matrix: Array, size: Array | None = None
) -> None:
    plan.warp(index, matrix.reshape(-1, 2, 3), interp, fill, size)


def warp_to(
    plan: Plan, index: Array, interp: Interp, fill: tuple, fades: bool, matrix: Array, size: Array
) -> None:
    """To any size. For ``fades``, see ``Warp``."""
    resizes = (size != plan.sizes[index]).any()
    plan.warp(index, matrix.reshape(-1, 2, 3), interp, fill, size if resizes else None, fades)


def swap_labels(plan: Plan, index: Array, pairs: Sequence[Sequence[int]]) -> None:
    """It changes a segmentation map, and no pixel."""
    plan.label_swaps.append((np.isin(np.arange(len(plan)), index), pairs))


def table(plan: Plan, index: Array, tables: Array) -> None:
    """Each image has one table of 256 for all its channels."""
    plan.table(index, tables[:, None])


def invert(plan: Plan, index: Array) -> None:
    plan.table(index, 255 - LEVELS)


def solarize(plan: Plan, index: Array, threshold: Array) -> None:
    plan.table(index, np.where(threshold[:, None, None] > LEVELS, LEVELS, 255 - LEVELS))


def posterize(plan: Plan, index: Array, bits: Array) -> None:
    plan.table(index, LEVELS & (0xFF00 >> bits.clip(0, 8)).astype(np.uint8)[:, None, None])


def from_histogram(plan: Plan, index: Array, kind: ColourKind) -> None:
    plan.adjust(index, kind)


def brightness(plan: Plan, index: Array, pillow: bool, factor: Array) -> None:
    precision: Any = np.float64 if blends_in_float64() and not pillow else np.float32
    plan.table(index, (LEVELS * factor.astype(precision)[:, None, None]).astype(np.float32))


def contrast(plan: Plan, index: Array, pillow: bool, factor: Array) -> None:
    plan.adjust(index, ColourKind.CONTRAST, factor, pillow)


def saturation(plan: Plan, index: Array, pillow: bool, factor: Array) -> None:
    grey = np.array([*GREY_WEIGHTS[pillow], 0]) / 65536
    matrix = grey + factor[:, None, None] * (np.eye(3, 4) - grey)
    matrix[..., 3] = NUDGE if pillow else 0.5  # Pillow truncates, and OpenCV rounds
    plan.mix_channels(index, matrix)


def hue(plan: Plan, index: Array, pillow: bool, turns: Array) -> None:
    plan.adjust(index, ColourKind.HUE, np.trunc(turns * 255), pillow)


def tensor_contrast(plan: Plan, index: Array, factor: Array) -> None:
    """This and the next two are torchvision's, on a tensor of bytes."""
    plan.adjust(index, ColourKind.CONTRAST, factor, in_floats=True)


def tensor_saturation(plan: Plan, index: Array, factor: Array) -> None:
    # The grey is rounded down before the blend, which takes half a level from it on average.
    grey = np.array([*TENSOR_GREY_WEIGHTS, -32768]) / 65536
    matrix = grey + factor[:, None, None] * (np.eye(3, 4) - grey)
    matrix[..., 3] += NUDGE
    plan.mix_channels(index, matrix)


def tensor_hue(plan: Plan, index: Array, turns: Array) -> None:
    plan.adjust(index, ColourKind.HUE, turns * 256, in_floats=True)


def desaturate(plan: Plan, index: Array, pillow: bool) -> None:
    """Each channel becomes Pillow's grey, or else torchvision's on tensors."""
    grey = (*GREY_WEIGHTS[True], 32768) if pillow else (*TENSOR_GREY_WEIGHTS, 0)
    plan.mix_channels(index, np.divide(grey, 65536))


def widen(plan: Plan, index: Array) -> None:
    plan.convert(index, Widen(), plan.pixel._replace(channels=3))


def swap_channels(plan: Plan, index: Array) -> None:
    """Between BGR and RGB."""
    plan.mix_channels(index, _SWAP)


def shift_colours(plan: Plan, index: Array, shift: Array) -> None:
    """Add a colour to every pixel. A grey image gets its mean.

    The cast to bytes is stock's, so it wraps round past 0 and 255.
    """
    shift = shift.mean(axis=1, keepdims=True) if plan.channels == 1 else shift
    plan.table(index, (LEVELS + shift[..., None]).astype(np.uint8))


def grey(plan: Plan, index: Array, weights: tuple) -> None:
    plan.grey(index, np.divide(weights, sum(weights)))


def sharpness(plan: Plan, index: Array, factor: Array) -> None:
    plan.filter(index, 1, centre=4, factor=factor, reflect=True)


def framed_sharpness(plan: Plan, index: Array, factor: Array) -> None:
    """Pillow and torchvision leave the outermost pixels as they are."""
    plan.filter(index, 1, centre=4, factor=factor, framed=True)


def gaussian_blur(plan: Plan, index: Array, radius: Array, sigma: Array) -> None:
    """Across and then down, with a true Gaussian that is cut at ``radius``. Pairs are (y, x)."""
    radius = np.minimum(radius, np.ceil(4 * sigma))  # the further taps weigh under 1e-4 together
    for axis in (1, 0):
        along, falloff = np.arange(2) == axis, 0.5 / np.maximum(sigma[:, axis], 0.01) ** 2
        plan.filter(index, radius * along, falloff=falloff, reflect=True)


def blur(plan: Plan, index: Array, sigma: Array) -> None:
    """As in Pillow: three box filters each way, whose fractional radius gives the variance.

    See Gwosdek et al., "Theoretical foundations of Gaussian convolution by extended box filtering".
    """
    variance = sigma**2 / 3
    whole = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
    edge = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance)
    edge /= 6 * (variance - (whole + 1) ** 2)
    for axis in ((0, 1),) * 3 + ((1, 0),) * 3:
        plan.filter(index, (whole[:, None] + 1) * axis, edge=edge)


def paint(plan: Plan, index: Array, fill: tuple, corner: Array, size: Array) -> None:
    plan.fill(index, corner, size, fill)


def paint_noise(
    plan: Plan, index: Array, mean: tuple, std: Any, corner: Array, size: Array, seed: Array
) -> None:
    plan.fill(index, corner, size, 0, _palette(mean, std, plan.pixel), seed)


@functools.lru_cache(maxsize=16)
def _palette(mean: tuple[float, ...], std: tuple[float, ...] | None, pixel: Pixel) -> Array:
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


def clahe(plan: Plan, index: Array, *settings: Any) -> None:
    plan.add(Clahe(np.isin(np.arange(len(plan)), index), *settings))
    plan.is_deep = True
