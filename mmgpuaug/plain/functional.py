"""torchvision's two ``functional`` modules, with functions that add ops to a stand-in's image.

Each method has the arguments of torchvision's function of its name. It declines what it cannot
match, and what torchvision would refuse, and torchvision's own function then gets the pixels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from ..compat import vision
from ..lazy import LazyImage
from ..plan import Border, Interp, Resample
from . import conversions
from .adapting import on_stand_ins
from .conversions import require, stored_fill, unpatched
from .pixels import PILLOW, TENSOR_V1, TENSOR_V2, Pixels

_NEAREST, _BILINEAR = InterpolationMode.NEAREST, InterpolationMode.BILINEAR
_NEAREST_FILTERS = {'nearest': Interp.CV2_NEAREST, 'nearest-exact': Interp.PILLOW_NEAREST}
_ON_BYTES = (
    'it has kernels for bytes alone, so it would wait if it stood before the floats are made'
)


def _has_floats(image: LazyImage) -> bool:
    return image.tensor is not None and image.tensor.dtype != torch.uint8


def _filter(interpolation: Any) -> str:
    if isinstance(interpolation, int):
        interpolation = vision.interpolation_from_int(interpolation)
    return getattr(interpolation, 'value', interpolation)


@functools.lru_cache(maxsize=4096)
def _picks_alike(old: int, new: int, filter: str) -> bool:
    """Whether the kernels take the pixels of a side that torch does, which counts in float32."""
    op = Resample(np.array([[old, 1]]))
    op.scale(slice(None), np.array([[new, 1]]), _NEAREST_FILTERS[filter])
    places = torch.arange(old, dtype=torch.float32).view(1, 1, old, 1)
    theirs = torch.nn.functional.interpolate(places, (new, 1), mode=filter)
    return np.array_equal(op.nearest(0, 0), theirs.flatten().numpy())


def _pair(value: Any) -> tuple:
    return tuple(np.resize(value, 2).tolist())


def _on_bytes(name: str, valid: Callable[..., bool] = lambda *_: True) -> Callable:
    """For a function that has the arguments of a method of Pixels, under other names."""

    def method(self: Functions, image: LazyImage, *args: Any, **named: Any) -> LazyImage:
        values = (*args, *named.values())
        require(valid(*values))
        return getattr(self._for_bytes(image), name)(image, *values)

    return method


class Functions:
    """Those of one version, which does the same with a PIL image as the other."""

    def __init__(self, on_tensors: Pixels) -> None:
        self._on_tensors = on_tensors

    def _pixels(self, image: LazyImage) -> Pixels:
        return PILLOW if unpatched(image).tensor is None else self._on_tensors

    def _for_bytes(self, image: LazyImage) -> Pixels:
        """Rounding after each change of colour would add up, where the library's floats do not."""
        require(not _has_floats(image), _ON_BYTES)
        return self._pixels(image)

    def _for_warp(self, image: LazyImage, filter: str, fill: Any) -> tuple[Pixels, Any]:
        """With the fill as it is stored. A smooth warp of a tensor also mixes in zeros."""
        pixels = self._pixels(image)
        require(not (why := pixels.lacks(filter, warp=True)), why)
        if _has_floats(image):
            require(image.pixel.is_plain, _ON_BYTES)
            require(filter == 'nearest' or not any(image.tensor.bias), _ON_BYTES)  # type: ignore[union-attr]
        elif fill is None:
            return pixels, None
        stored = stored_fill(image, fill)[::-1]
        return pixels, None if fill is None and not any(stored) else stored

    def hflip(self, image: LazyImage) -> LazyImage:
        return unpatched(image).flipped(False, True)

    def vflip(self, image: LazyImage) -> LazyImage:
        return unpatched(image).flipped(True, False)

    horizontal_flip, vertical_flip = hflip, vflip

    def crop(self, image: LazyImage, top: int, left: int, height: int, width: int) -> LazyImage:
        inside = (
            0 <= top < top + height <= image.size[0] and 0 <= left < left + width <= image.size[1]
        )
        require(inside, 'its crop leaves the image')
        return unpatched(image).cropped(top, left, height, width)

    def center_crop(self, image: LazyImage, output_size: Any) -> LazyImage:
        """A smaller image is padded with 0."""
        height, width = _pair(output_size)
        rows, columns = max(height - image.size[0], 0), max(width - image.size[1], 0)
        if rows or columns:
            image = self.pad(image, [columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2])
        top, left = round((image.size[0] - height) / 2), round((image.size[1] - width) / 2)
        return self.crop(image, top, left, height, width)

    def pad(
        self, image: LazyImage, padding: Any, fill: Any = 0, padding_mode: str = 'constant'
    ) -> LazyImage:
        require(np.size(padding) in (1, 2, 4) and padding_mode.upper() in Border.__members__)
        require(np.min(padding) >= 0, 'its padding is negative')
        left, top, right, bottom = np.resize(padding, 4).tolist()
        border = Border[padding_mode.upper()]
        if image.tensor is not None and np.ndim(fill):
            require(self._on_tensors is TENSOR_V2 and border == Border.CONSTANT)
        if image.tensor is not None and border in (Border.REFLECT, Border.SYMMETRIC):
            fits = max(top, bottom) < image.size[0] and max(left, right) < image.size[1]
            require(fits, 'it mirrors more than the image has')
        stored = stored_fill(image, fill) if border == Border.CONSTANT else (0,)
        return unpatched(image).padded((top, left), (bottom, right), stored, border)

    def resize(
        self,
        image: LazyImage,
        size: Any,
        interpolation: Any = _BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> LazyImage:
        size = [size] if isinstance(size, int) else size
        require(size is None or len(size) == 1 or (len(size) == 2 and max_size is None))
        new = vision.resized_size(image.size, size, max_size, self._on_tensors is TENSOR_V2)
        require(all(isinstance(side, int | np.integer) and side > 0 for side in new))
        if tuple(new) == tuple(image.size):
            return image
        pixels, filter = self._pixels(image), _filter(interpolation)
        require(not (why := pixels.lacks(filter)), why)
        if _has_floats(image):  # which a cubic filter takes beyond 0 and 1
            require(image.pixel.is_plain and filter != 'bicubic', _ON_BYTES)
        if image.tensor is not None and filter in _NEAREST_FILTERS:
            alike = all(map(_picks_alike, image.size, new, (filter, filter)))
            require(alike, 'torch rounds some nearest positions of such a size the other way')
        return pixels.resize(image, new, filter, antialias)

    def resized_crop(
        self,
        image: LazyImage,
        top: int,
        left: int,
        height: int,
        width: int,
        size: Any,
        interpolation: Any = _BILINEAR,
        antialias: bool | None = True,
    ) -> LazyImage:
        cropped = self.crop(image, top, left, height, width)
        return self.resize(cropped, size, interpolation, antialias=antialias)

    def rotate(
        self,
        image: LazyImage,
        angle: float,
        interpolation: Any = _NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = None,
    ) -> LazyImage:
        filter = _filter(interpolation)
        pixels, fill = self._for_warp(image, filter, fill)
        return pixels.rotate(image, angle, filter, expand, center, fill)

    def affine(
        self,
        image: LazyImage,
        angle: float,
        translate: Sequence[float],
        scale: float,
        shear: Any,
        interpolation: Any = _NEAREST,
        fill: Any = None,
        center: Sequence[float] | None = None,
    ) -> LazyImage:
        require(scale > 0 and np.shape(shear) == (2,))
        filter, (height, width) = _filter(interpolation), image.size
        pixels, fill = self._for_warp(image, filter, fill)
        x, y = (width / 2, height / 2) if center is None else center
        about = [x, y] if image.tensor is None else [x - width / 2, y - height / 2]
        matrix = vision.inverse_affine_matrix(about, angle, list(translate), scale, list(shear))
        return pixels.affine(image, matrix, filter, fill)

    def gaussian_blur(self, image: LazyImage, kernel_size: Any, sigma: Any) -> LazyImage:
        across, down = kernel_size
        require(down // 2 < image.size[0] and across // 2 < image.size[1])
        return self._for_bytes(image).gaussian_blur(image, kernel_size, sigma)

    def rgb_to_grayscale(self, image: LazyImage, num_output_channels: int = 1) -> LazyImage:
        require(num_output_channels in (1, 3))
        if image.tensor is not None and self._on_tensors is TENSOR_V1:
            require(num_output_channels <= image.pixel.channels, 'its image is grey already')
        grey = self._for_bytes(image).grey(image, num_output_channels)
        return grey if image.tensor is None else conversions.as_tensor(grey, like=image)

    def grayscale_to_rgb(self, image: LazyImage) -> LazyImage:
        return image if image.pixel.channels == 3 else self.rgb_to_grayscale(image, 3)

    adjust_brightness = _on_bytes('brightness', lambda factor: factor >= 0)
    adjust_contrast = _on_bytes('contrast', lambda factor: factor >= 0)
    adjust_saturation = _on_bytes('saturation', lambda factor: factor >= 0)
    adjust_sharpness = _on_bytes('sharpness', lambda factor: factor >= 0)
    adjust_hue = _on_bytes('hue', lambda turns: abs(turns) <= 0.5)
    posterize = _on_bytes('posterize', lambda bits: bits in range(9) and isinstance(bits, int))
    solarize = _on_bytes('solarize', lambda threshold: threshold <= 255)
    invert = _on_bytes('invert')
    autocontrast = _on_bytes('autocontrast')
    equalize = _on_bytes('equalize')


def _untyped(function: Callable[..., LazyImage]) -> Callable[..., LazyImage]:
    """The first version's functions make a plain tensor of a ``tv_tensors.Image``."""

    def call(image: LazyImage, *args: Any, **kwargs: Any) -> LazyImage:
        changed = function(image, *args, **kwargs)
        return image if changed is image else conversions.to_pure_tensor(changed)

    return call


def _module_like(module: ModuleType, functions: Functions, wrap: Callable = lambda f: f) -> Any:
    ours = {name: getattr(functions, name) for name in dir(functions) if not name.startswith('_')}
    ours.update(conversions.FUNCTIONS)
    members = dict(vars(module))
    for name in ours.keys() & members.keys():
        members[name] = on_stand_ins(wrap(ours[name]), members[name])
    return SimpleNamespace(**members)


V1 = _module_like(v1, Functions(TENSOR_V1), _untyped)
V2 = _module_like(v2, Functions(TENSOR_V2))
