"""mmcv's image functions, for a lazy image. Each takes the arguments that stock's steps give it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import mmcv
import numpy as np

from ...compat.functions import is_replaced
from ...errors import UsageError
from ...lazy import LazyImage, ops
from ...lazy.ops import fill_value
from ...plan import Border, ColourKind, Interp

_FLIPS = {'horizontal': (False, True), 'vertical': (True, False), 'diagonal': (True, True)}
_BORDERS = {border.name.lower(): border for border in Border}
_interp = functools.cache(Interp.named)


class _LazyMmcv:
    """Stands for the module. Whatever has no lazy version is mmcv's own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(mmcv, name)


LAZY_MMCV = _LazyMmcv()


def _stands_in(lazy: Callable) -> Callable:
    """An array, such as a mask, goes to mmcv's function. So does all, if that has been replaced."""
    name = lazy.__name__

    def either(image: Any, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(mmcv, name)
        if type(image) is not LazyImage:
            return stock(image, *args, **kwargs)
        if is_replaced(stock):
            return stock(image.array(), *args, **kwargs)
        return lazy(image, *args, **kwargs)

    setattr(LAZY_MMCV, name, either)
    return lazy


def as_opencv_returns(image: LazyImage) -> LazyImage:
    """A single channel loses its axis."""
    return image.but(flat=True) if image.pixel.depth == 1 and not image.flat else image


@_stands_in
def imresize(
    image: LazyImage,
    size: Sequence[int],
    return_scale: bool = False,
    interpolation: str = 'bilinear',
    backend: str | None = None,
    mask_interp: Interp = Interp.PILLOW_NEAREST,
) -> Any:
    if min(size) < 0:
        raise UsageError(
            f"A step's scale must be positive, and gives the size {tuple(size)}. To fix only the "
            "short edge, write dict(type='ResizeEdge', scale=256)."
        )
    resized = image.resized(size[::-1], _interp(interpolation, backend or 'cv2'), mask_interp)
    resized, (height, width) = as_opencv_returns(resized), image.size
    return (resized, resized.size[1] / width, resized.size[0] / height) if return_scale else resized


@_stands_in
def imrescale(image: LazyImage, scale: Any, return_scale: bool = False, **options: Any) -> Any:
    size, factor = mmcv.rescale_size(image.size[::-1], scale, return_scale=True)
    resized = imresize(image, size, **options)
    return (resized, factor) if return_scale else resized


@_stands_in
def imresize_to_multiple(
    image: LazyImage, divisor: Any, scale_factor: int, interpolation: str
) -> LazyImage:
    sides = zip(image.size[::-1], np.broadcast_to(divisor, 2).tolist(), strict=True)
    size = [-(-side * scale_factor // each) * each for side, each in sides]
    return imresize(image, size, interpolation=interpolation)


@_stands_in
def imcrop(image: LazyImage, bboxes: np.ndarray) -> LazyImage:
    """One box, whose last row and column are in it."""
    (height, width), (left, top, right, bottom) = image.size, map(int, bboxes.tolist())
    top, left = max(min(top, height - 1), 0), max(min(left, width - 1), 0)
    bottom, right = min(bottom, height - 1), min(right, width - 1)
    return image.cropped(top, left, max(bottom - top, 0) + 1, max(right - left, 0) + 1)


@_stands_in
def imflip(image: LazyImage, direction: str = 'horizontal') -> LazyImage:
    return image.flipped(*_FLIPS[direction])


@_stands_in
def impad(
    image: LazyImage,
    *,
    shape: Sequence[int] | None = None,
    padding: Any = None,
    pad_val: Any = 0,
    padding_mode: str = 'constant',
    ignore: int | None = None,
) -> LazyImage:
    if shape is not None:
        padding = 0, 0, max(shape[1] - image.size[1], 0), max(shape[0] - image.size[0], 0)
    left, top, right, bottom = [*padding, *padding][:4] if np.iterable(padding) else [padding] * 4
    if min(left, top, right, bottom) < 0:
        raise UsageError(f'A step has the padding {padding}, which must not be negative.')
    fill = fill_value(image.pixel, pad_val, first_only=not isinstance(pad_val, tuple))
    padded = image.padded((top, left), (bottom, right), fill, _BORDERS[padding_mode], ignore)
    return as_opencv_returns(padded)


@_stands_in
def imrotate(
    image: LazyImage,
    angle: float,
    center: tuple[float, float] | None = None,
    scale: float = 1.0,
    border_value: Any = 0,
    interpolation: str = 'bilinear',
    auto_bound: bool = False,
) -> LazyImage:
    if center is not None and auto_bound:
        raise ValueError('`auto_bound` conflicts with `center`')
    (height, width), size = image.size, None
    center = ((width - 1) / 2, (height - 1) / 2) if center is None else center
    fill = fill_value(image.pixel, border_value, first_only=True)
    matrix = cv2.getRotationMatrix2D(center, -float(angle), scale)
    if auto_bound:
        cos, sin = np.abs(matrix[0, :2]).tolist()
        across, down = height * sin + width * cos, height * cos + width * sin
        matrix[:, 2] += (across - width) / 2, (down - height) / 2
        size = round(down), round(across)
    return as_opencv_returns(image.warped(matrix, _interp(interpolation), fill, size))


@_stands_in
def imshear(image: LazyImage, magnitude: float, direction: str, **options: Any) -> LazyImage:
    across, down = (magnitude, 0) if direction == 'horizontal' else (0, magnitude)
    return _slid(image, (1, across, 0, down, 1, 0), **options)


@_stands_in
def imtranslate(image: LazyImage, offset: float, direction: str, **options: Any) -> LazyImage:
    across, down = (offset, 0) if direction == 'horizontal' else (0, offset)
    return _slid(image, (1, 0, across, 0, 1, down), **options)


def _slid(image: LazyImage, matrix: tuple, border_value: Any, interpolation: str) -> LazyImage:
    """mmcv hands OpenCV float32, and three values of the fill, so a fourth channel gets 0."""
    fill = fill_value(image.pixel, fill_value(image.pixel, border_value)[:3], first_only=True)
    return as_opencv_returns(image.warped(np.float32(matrix), _interp(interpolation), fill))  # type: ignore[arg-type]


@_stands_in
def cutout(image: LazyImage, shape: Any, pad_val: Any = 0) -> LazyImage:
    """mmcv draws the centre from 1, not 0, and slides a box that would start outside inwards."""
    size = (shape, shape) if isinstance(shape, int) else tuple(shape)
    centre = [np.random.uniform(side) for side in image.size]
    corner = tuple(int(max(at - side / 2, 0)) for at, side in zip(centre, size, strict=True))
    value = pad_val if image.pixel.dtype == 'float32' else np.trunc(pad_val)
    return image.then(ops.paint, (fill_value(image.pixel, value),), corner, size)


@_stands_in
def iminvert(image: LazyImage) -> LazyImage:
    return image.then(ops.invert)


@_stands_in
def auto_contrast(image: LazyImage) -> LazyImage:
    return image.then(ops.from_histogram, (ColourKind.AUTOCONTRAST,))


@_stands_in
def imequalize(image: LazyImage) -> LazyImage:
    return image.then(ops.from_histogram, (ColourKind.EQUALIZE,))


@_stands_in
def solarize(image: LazyImage, thr: float = 128) -> LazyImage:
    return image.then(ops.solarize, (), thr)


@_stands_in
def posterize(image: LazyImage, bits: int) -> LazyImage:
    return image.then(ops.posterize, (), bits)


@_stands_in
def adjust_brightness(image: LazyImage, factor: float, backend: str | None = None) -> LazyImage:
    return image.then(ops.brightness, (backend == 'pillow',), factor)


@_stands_in
def adjust_contrast(image: LazyImage, factor: float, backend: str | None = None) -> LazyImage:
    return image.then(ops.contrast, (backend == 'pillow',), factor)


@_stands_in
def adjust_color(image: LazyImage, alpha: float, backend: str | None = None) -> LazyImage:
    return image.then(ops.saturation, (backend == 'pillow',), alpha)


@_stands_in
def adjust_hue(image: LazyImage, hue_factor: float, backend: str | None = None) -> LazyImage:
    return image.then(ops.hue, (backend == 'pillow',), hue_factor)


@_stands_in
def adjust_sharpness(image: LazyImage, factor: float) -> LazyImage:
    return image.then(ops.sharpness, (), factor)


@_stands_in
def adjust_lighting(
    image: LazyImage, eigval: np.ndarray, eigvec: np.ndarray, alphastd: float, to_rgb: bool
) -> LazyImage:
    """mmcv never turns the channels back."""
    shift = eigvec @ (np.random.normal(0, alphastd, len(eigval)) * eigval)
    return (image.then(ops.swap_channels) if to_rgb else image).then(ops.shift_colours, (), shift)
