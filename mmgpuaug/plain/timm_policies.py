"""The adapters of timm's RandAugment, AutoAugment and AugMix, whose code calls Pillow itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from timm.data import auto_augment

from ..compat.functions import with_globals
from ..kernels.base import NUDGE
from ..lazy import LazyImage, adapter_for, lazy_of, lifted, made, ops
from ..lazy.adapters import instance_of
from ..lazy.bases import Canvas, Shared
from ..lazy.making import shrunk
from ..plan.geometry import MOST_PIECES, WHOLE
from .adapting import IMAGE_STEPS, OwnCode, adapt_own, attempt
from .conversions import require
from .pixels import PILLOW

# The functions of RandAugment, AutoAugment and AugMix. Each calls Pillow once.
_OPERATIONS = (
    'auto_contrast', 'brightness', 'color', 'contrast', 'desaturate', 'equalize', 'gaussian_blur',
    'gaussian_blur_rand', 'invert', 'posterize', 'rotate', 'sharpness', 'shear_x', 'shear_y',
    'solarize', 'solarize_add', 'translate_x_abs', 'translate_x_rel', 'translate_y_abs',
    'translate_y_rel',
)  # fmt: skip
_FILTERS = {one: one.name.lower() for one in Image.Resampling}


class _Picture:
    """What those functions get in place of a stand-in, whose own methods would make its pixels."""

    def __init__(self, stand_in: Image.Image) -> None:
        self.stand_in, self.size, self.mode = stand_in, stand_in.size, stand_in.mode


def _on_pictures(lazily: Callable[..., LazyImage], real: Callable) -> Callable:
    return lambda picture, *args, **named: attempt(lazily, real, picture.stand_in, *args, **named)


def _checked_warp(image: LazyImage, resample: Any, fillcolor: Any) -> str:
    """The filter's name. Pillow takes a number for a colour image as three bytes in one."""
    filter, is_grey = _FILTERS.get(resample, ''), image.pixel.channels == 1
    require(not (why := PILLOW.lacks(filter, warp=True)), why)
    values = fillcolor if type(fillcolor) is tuple else (fillcolor,) * is_grey
    are_bytes = all(type(one) is int and 0 <= one <= 255 for one in values)
    require(are_bytes and len(values) == image.pixel.channels, 'its fill is no byte a channel')
    return filter


def _transform(
    image: LazyImage, size: Any, method: Any, data: Sequence[float], resample: Any, fillcolor: Any
) -> LazyImage:
    require(method == Image.Transform.AFFINE)
    filter = _checked_warp(image, resample, fillcolor)
    return PILLOW.affine(image, data, filter, fillcolor, size[::-1])


def _rotate(image: LazyImage, angle: float, resample: Any, fillcolor: Any) -> LazyImage:
    return PILLOW.rotate(image, angle, _checked_warp(image, resample, fillcolor), fill=fillcolor)


def _point(image: LazyImage, lut: Any) -> LazyImage:
    table = list(map(lut, range(256))) if callable(lut) else lut[:256]
    require(callable(lut) or lut == table * image.pixel.channels)
    return image.then(ops.table, (), np.array(table))


def _filter(image: LazyImage, filter: ImageFilter.GaussianBlur) -> LazyImage:
    require(type(filter) is ImageFilter.GaussianBlur and not np.ndim(filter.radius))
    return PILLOW.blur(image, filter.radius)  # type: ignore[arg-type]


def _enhancer(lazily: Callable[..., LazyImage], real: Any) -> Callable:
    enhance = _on_pictures(lazily, lambda image, factor: real(image).enhance(factor))
    return lambda picture: SimpleNamespace(enhance=functools.partial(enhance, picture))


for _method in (_transform, _rotate, _point, _filter):
    _name = _method.__name__.lstrip('_')
    setattr(_Picture, _name, _on_pictures(_method, getattr(Image.Image, _name)))
_IMAGE_OPS = {
    name: _on_pictures(getattr(PILLOW, name), getattr(ImageOps, name))
    for name in ('autocontrast', 'equalize', 'invert', 'posterize', 'solarize')
}
_IMAGE_ENHANCE = SimpleNamespace(
    Brightness=_enhancer(PILLOW.brightness, ImageEnhance.Brightness),
    Color=_enhancer(PILLOW.saturation, ImageEnhance.Color),
    Contrast=_enhancer(PILLOW.contrast, ImageEnhance.Contrast),
    Sharpness=_enhancer(PILLOW.sharpness, ImageEnhance.Sharpness),
)
_ON_PICTURES = {
    function: with_globals(
        function, ImageOps=SimpleNamespace(**_IMAGE_OPS), ImageEnhance=_IMAGE_ENHANCE
    )
    for name, function in vars(auto_augment).items()
    if name in _OPERATIONS
}


class _Operation:
    """An ``AugmentOp`` keeps its function as an attribute. One of the user's gets the pixels."""

    @property
    def aug_fn(self) -> Callable:
        return functools.partial(_operated, vars(self)['aug_fn'])


def _operated(function: Callable, value: Any, /, *args: Any, **named: Any) -> Any:
    image = lazy_of(value)
    if image is None or image.tensor is not None or function not in _ON_PICTURES:
        return function(made(value), *args, **named)
    result = _ON_PICTURES[function](_Picture(value), *args, **named)
    return value if type(result) is _Picture else result


def _applied(operation: Any, value: Any) -> Any:
    """One operation of a policy's, as a part of that step."""
    adapter = (
        adapter_for(operation, IMAGE_STEPS) if type(operation) is auto_augment.AugmentOp else None
    )
    return (operation if adapter is None else instance_of(adapter.twin, vars(operation)))(value)


def _as_parts(operations: Sequence[Any]) -> list[Callable]:
    return [functools.partial(_applied, one) for one in operations]


class _Operations:
    @property
    def ops(self) -> list[Callable]:
        return _as_parts(vars(self)['ops'])


class _Policy:
    @property
    def policy(self) -> list[list[Callable]]:
        return list(map(_as_parts, vars(self)['policy']))


class _Blend:
    """What AugMix's sums of images give: each image with its weight, and a number that is added.

    That number is the mean of what its code has lost so far by rounding down, all but the last.
    """

    __array_ufunc__ = None  # so that a NumPy number times it comes here

    def __init__(self, parts: Sequence[tuple[Any, float]] = (), bias: float = 0.0) -> None:
        self.parts, self.bias = list(parts), bias

    @classmethod
    def of(cls, image: Any, **_: Any) -> _Blend:
        """An earlier blend has been rounded down to bytes."""
        return cls(image.parts, image.bias - 0.5) if type(image) is cls else cls([(image, 1.0)])

    def __rmul__(self, weight: float) -> _Blend:
        parts = [(image, float(weight) * share) for image, share in self.parts]
        return _Blend(parts, float(weight) * self.bias)

    def __add__(self, other: _Blend) -> _Blend:
        return _Blend(self.parts + other.parts, self.bias + other.bias)

    def astype(self, _: Any) -> _Blend:
        return self

    def image(self, like: LazyImage) -> LazyImage:
        images, weights = zip(*self.parts, strict=True)
        blend = [round(WHOLE * one) for one in (*weights, self.bias + 8 * NUDGE)]
        pieces: list[Any] = [(lifted(image), 0, 0) for image in images]
        return like.on(Canvas(pieces, 0, like.size, blend=blend))


class _AugMix(OwnCode):
    def declines(self, image: LazyImage) -> str:
        if not image.pillow:
            return 'it is given no RGB PIL image'
        if not 0 < self.width < MOST_PIECES:
            return f'it mixes more than {MOST_PIECES - 1} chains'
        known = (
            type(one) is auto_augment.AugmentOp and one.aug_fn in _ON_PICTURES for one in self.ops
        )
        return '' if all(known) else "it has an operation that is not timm's"

    def transform(self, results: dict) -> dict:
        """All the chains go on from one image. Of a large file, only that image travels."""
        image = results['img']
        start = image.on(Shared(shrunk(image)))
        blend = super().transform({'img': start})['img']
        return {'img': blend.image(like=image)}


_BLENDING: dict[str, Any] = dict(
    Image=SimpleNamespace(
        blend=lambda a, b, share: (1 - share) * _Blend.of(a) + share * _Blend.of(b),
        fromarray=lambda blend: blend,
    ),
    np=SimpleNamespace(
        array=np.array,
        float32=np.float32,
        random=np.random,
        uint8=np.uint8,
        asarray=_Blend.of,
        clip=lambda *_, **__: None,  # the weights are positive, and their sum is 1
        zeros=lambda *_, **__: _Blend(),
        zeros_like=lambda *_, **__: _Blend(),
    ),
)

adapt_own(auto_augment.AugmentOp, mixin=_Operation)
adapt_own(auto_augment.RandAugment, mixin=_Operations)
adapt_own(auto_augment.AutoAugment, mixin=_Policy)
adapt_own(auto_augment.AugMixAugment, kind=_AugMix, mixin=_Operations, **_BLENDING)
