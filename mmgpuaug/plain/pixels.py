"""What Pillow and torchvision do to an image's pixels, as ops on a lazy image.

Each method takes an 8-bit lazy image, grey or BGR, and gives one. Its other arguments are the
library's own, so a colour is RGB, and a filter is named as by ``InterpolationMode``.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ..lazy import LazyImage, ops
from ..plan import ColourKind, Interp, Plan

_FIXED = 65536  # parts of a pixel in which Pillow counts a warp's nearest positions
_PILLOWS = {
    'nearest': Interp.PILLOW_NEAREST,
    'nearest-exact': Interp.PILLOW_NEAREST,
    'bilinear': Interp.PILLOW_BILINEAR,
    'bicubic': Interp.PILLOW_BICUBIC,
    'lanczos': Interp.PILLOW_LANCZOS,
}
# Where torch does not antialias, its filters are OpenCV's.
_TORCHS = {
    'nearest': Interp.CV2_NEAREST,
    'nearest-exact': Interp.PILLOW_NEAREST,
    'bilinear': Interp.CV2_BILINEAR,
    'bicubic': Interp.CV2_BICUBIC,
}


class Pixels(ABC):
    """The ops of one library. Those that are here come out alike in Pillow and on tensors."""

    resize_filters: ClassVar[frozenset[str]]
    warp_filters: ClassVar[frozenset[str]]

    def lacks(self, filter: str, warp: bool = False) -> str:
        """Why there is no kernel for that filter, if there is none."""
        known = self.warp_filters if warp else self.resize_filters
        return '' if filter in known else f'there is no kernel for its {filter} filter'

    def fill(self, image: LazyImage, value: Any) -> tuple:
        """A pixel of ``image``, from None, a number, or a number for each channel."""
        values = (0,) if value is None else np.ravel(value).tolist()
        return ops.fill_value(image.pixel, tuple(map(int, reversed(values))))

    @abstractmethod
    def resize(
        self, image: LazyImage, size: Sequence[int], filter: str, antialias: bool | None = True
    ) -> LazyImage:
        """To a height and a width."""

    @abstractmethod
    def affine(
        self,
        image: LazyImage,
        matrix: Sequence[float],
        filter: str,
        fill: Any = None,
        size: tuple[int, int] | None = None,
    ) -> LazyImage:
        """``matrix`` takes a position in the result, of ``size``, to one in the image."""

    @abstractmethod
    def rotate(
        self,
        image: LazyImage,
        degrees: float,
        filter: str,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = None,
    ) -> LazyImage:
        """Anticlockwise."""

    @abstractmethod
    def contrast(self, image: LazyImage, factor: float) -> LazyImage: ...

    @abstractmethod
    def saturation(self, image: LazyImage, factor: float) -> LazyImage: ...

    @abstractmethod
    def hue(self, image: LazyImage, turns: float) -> LazyImage: ...

    @abstractmethod
    def _desaturated(self, image: LazyImage) -> LazyImage: ...

    def grey(self, image: LazyImage, channels: int = 1) -> LazyImage:
        """With 1 or 3 channels. A change of their number must happen to the whole batch."""
        image = self._desaturated(image)
        if channels == image.pixel.channels:
            return image
        image = image.then(Plan.narrow if channels == 1 else ops.widen)
        pillow = None if image.pillow is None else channels == 3
        return image.but(
            pixel=image.pixel._replace(channels=channels), pillow=pillow, flat=pillow is False
        )

    def brightness(self, image: LazyImage, factor: float) -> LazyImage:
        return image.then(ops.brightness, (True,), factor)

    def sharpness(self, image: LazyImage, factor: float) -> LazyImage:
        return image.then(ops.framed_sharpness, (), factor)

    def invert(self, image: LazyImage) -> LazyImage:
        return image.then(ops.invert)

    def autocontrast(self, image: LazyImage) -> LazyImage:
        return image.then(ops.from_histogram, (ColourKind.AUTOCONTRAST,))

    def equalize(self, image: LazyImage) -> LazyImage:
        return image.then(ops.from_histogram, (ColourKind.EQUALIZE,))

    def solarize(self, image: LazyImage, threshold: float) -> LazyImage:
        return image.then(ops.solarize, (), threshold)

    def posterize(self, image: LazyImage, bits: int) -> LazyImage:
        return image.then(ops.posterize, (), bits)

    def gaussian_blur(
        self, image: LazyImage, kernel_size: Sequence[int], sigma: Sequence[float]
    ) -> LazyImage:
        """torchvision's, which blurs a PIL image as a tensor. Both pairs are (x, y)."""
        radius = kernel_size[1] // 2, kernel_size[0] // 2
        return image.then(ops.gaussian_blur, (), radius, (sigma[1], sigma[0]))


class _Pillow(Pixels):
    """On a PIL image. A matrix is as ``Image.transform`` takes it."""

    resize_filters = frozenset(_PILLOWS)
    warp_filters = resize_filters - {'lanczos'}

    def resize(
        self, image: LazyImage, size: Sequence[int], filter: str, antialias: bool | None = True
    ) -> LazyImage:
        return image.resized(size, _PILLOWS[filter])

    def affine(
        self,
        image: LazyImage,
        matrix: Sequence[float],
        filter: str,
        fill: Any = None,
        size: tuple[int, int] | None = None,
    ) -> LazyImage:
        interp = _PILLOWS[filter]
        if interp == Interp.PILLOW_NEAREST:
            matrix = _as_pillow_counts(matrix)
        return _warped(image, matrix, interp, self.fill(image, fill), size)

    def rotate(
        self,
        image: LazyImage,
        degrees: float,
        filter: str,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = None,
    ) -> LazyImage:
        # A rotation by quarters needs no way of its own, since its positions come out whole.
        (height, width), size = image.size, None
        a, b, c, d, e, f = matrix = _rotation(degrees, center or (width / 2, height / 2))
        if expand:
            corners = (0, 0), (width, 0), (width, height), (0, height)
            xs, ys = zip(*((a * x + b * y + c, d * x + e * y + f) for x, y in corners), strict=True)
            size = _span(ys), _span(xs)
            if not center and degrees % 180 == 90:
                size = width, height
            matrix = _from_origin(matrix, (width - size[1]) / 2, (height - size[0]) / 2)
        return self.affine(image, matrix, filter, fill, size)

    def contrast(self, image: LazyImage, factor: float) -> LazyImage:
        return image.then(ops.contrast, (True,), factor)

    def saturation(self, image: LazyImage, factor: float) -> LazyImage:
        return image.then(ops.saturation, (True,), factor) if factor else self._desaturated(image)

    def hue(self, image: LazyImage, turns: float) -> LazyImage:
        return image.then(ops.hue, (True,), turns)

    def blur(self, image: LazyImage, radius: float) -> LazyImage:
        """``ImageFilter.GaussianBlur``."""
        return image.then(ops.blur, (), radius)

    def _desaturated(self, image: LazyImage) -> LazyImage:
        return image.then(ops.desaturate, (True,))


class _TensorV1(Pixels):
    """On a tensor of bytes. A matrix counts positions from the centres of both images."""

    resize_filters = frozenset(_TORCHS)
    warp_filters = frozenset({'nearest', 'bilinear'})

    def resize(
        self, image: LazyImage, size: Sequence[int], filter: str, antialias: bool | None = True
    ) -> LazyImage:
        smooth = antialias and filter != 'nearest'
        return image.resized(size, _PILLOWS[filter] if smooth else _TORCHS[filter])

    def affine(
        self,
        image: LazyImage,
        matrix: Sequence[float],
        filter: str,
        fill: Any = None,
        size: tuple[int, int] | None = None,
    ) -> LazyImage:
        height, width = size or image.size
        a, b, c, d, e, f = _from_origin(matrix, -width / 2, -height / 2)
        matrix = a, b, c + image.size[1] / 2, d, e, f + image.size[0] / 2
        fades = fill is not None and filter != 'nearest'
        return _warped(image, matrix, _TORCHS[filter], self.fill(image, fill), size, fades)

    def rotate(
        self,
        image: LazyImage,
        degrees: float,
        filter: str,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = None,
    ) -> LazyImage:
        height, width = image.size
        about = (0, 0) if center is None else (center[0] - width / 2, center[1] - height / 2)
        matrix = _rotation(degrees, about)
        size = _expanded(matrix, height, width) if expand else None
        return self.affine(image, matrix, filter, fill, size)

    def contrast(self, image: LazyImage, factor: float) -> LazyImage:
        return image.then(ops.tensor_contrast, (), factor)

    def saturation(self, image: LazyImage, factor: float) -> LazyImage:
        return image.then(ops.tensor_saturation, (), factor) if factor else self._desaturated(image)

    def hue(self, image: LazyImage, turns: float) -> LazyImage:
        return image.then(ops.tensor_hue, (), turns)

    def _desaturated(self, image: LazyImage) -> LazyImage:
        return image.then(ops.desaturate, (False,))


class _TensorV2(_TensorV1):
    """It differs from the first version only in turning by quarters without a warp."""

    def rotate(
        self,
        image: LazyImage,
        degrees: float,
        filter: str,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = None,
    ) -> LazyImage:
        if expand and center is None and degrees % 90 == 0:
            size = image.size[::-1] if degrees % 180 else image.size
            return self.affine(image, _rotation(degrees, (0, 0)), 'nearest', fill, size)
        return super().rotate(image, degrees, filter, expand, center, fill)


PILLOW, TENSOR_V1, TENSOR_V2 = _Pillow(), _TensorV1(), _TensorV2()


def _warped(
    image: LazyImage,
    inverse: Sequence[float],
    interp: Interp,
    fill: tuple,
    size: Any,
    fades: bool = False,
) -> LazyImage:
    """``inverse`` takes the result's positions to the image's, where pixel i spans [i, i + 1)."""
    g, h, i, j, k, m = inverse
    area = g * k - h * j
    a, b, d, e = k / area, -h / area, -j / area, g / area
    c, f = -a * i - b * m, -d * i - e * m
    matrix = a, b, c + (a + b - 1) / 2, d, e, f + (d + e - 1) / 2  # a plan's centres are whole
    size = size or image.size
    return image.moved(ops.warp_to, (interp, fill, fades), (matrix, size), size, (a, b, c, d, e, f))


def _rotation(degrees: float, center: Sequence[float]) -> tuple[float, ...]:
    """The inverse of a rotation about (x, y)."""
    angle, (x, y) = -math.radians(degrees % 360), center
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    return cos, sin, -cos * x - sin * y + x, -sin, cos, sin * x - cos * y + y


def _from_origin(matrix: Sequence[float], x: float, y: float) -> tuple[float, ...]:
    """The same map, for positions that are counted from (x, y)."""
    a, b, c, d, e, f = matrix
    return a, b, a * x + b * y + c, d, e, d * x + e * y + f


def _span(positions: Sequence[float]) -> int:
    return math.ceil(max(positions)) - math.floor(min(positions))


def _expanded(matrix: Sequence[float], height: int, width: int) -> tuple[int, int]:
    """The size that torchvision gives a rotated tensor. It depends on rounding in float32."""
    half = torch.tensor([width / 2, height / 2], dtype=torch.float32)
    corners = torch.ones(4, 3, dtype=torch.float32)
    corners[:, :2] = half * torch.tensor([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    moved = corners @ torch.tensor(matrix, dtype=torch.float32).view(2, 3).T + half
    xs, ys = ((moved / 1e-4).trunc() * 1e-4).T.tolist()
    return _span(ys), _span(xs)


def _as_pillow_counts(matrix: Sequence[float]) -> tuple[float, ...]:
    """The map by which Pillow finds the nearest pixels.

    It counts in fixed point, unless it only scales and shifts. A position on the line between two
    pixels belongs to the second, so all are moved on by less than it can count.
    """
    a, b, c, d, e, f = matrix
    if b == d == 0:
        return a, b, c + 1e-9, d, e, f + 1e-9
    firsts = a, b, c + (a + b) / 2, d, e, f + (d + e) / 2
    a, b, c, d, e, f = (math.floor(one * _FIXED + 0.5) / _FIXED for one in firsts)
    return a, b, c - (a + b) / 2 + 0.25 / _FIXED, d, e, f - (d + e) / 2 + 0.25 / _FIXED
