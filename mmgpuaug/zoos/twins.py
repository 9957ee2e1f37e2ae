"""The twins that mmseg and mmdet share, and the tables of all that takes a traced image.

A twin here is stock's step with its pixel code replaced. Given an array, it is stock's step.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import mmcv
import numpy as np

from .. import log
from ..files import is_packable
from ..structures import Border, Interp
from ..transforms.base import colour, unsupported_filter
from ..transforms.pad import padded_sizes
from ..transforms.resize import weighs_by_opacity
from .batches import TracedInput, traced_sample
from .graph import rendered
from .traced import Traced

T = TypeVar('T', bound=type)

# Only these exact classes take a traced image: a subclass may do anything with it.
TRACING_TWINS: dict[type, type] = {}
# Stock steps that crop or flip by slicing.
SLICING: set[type] = {mmcv.RandomFlip}
# Stock steps that use no pixel.
PIXEL_FREE: set[type] = {mmcv.LoadAnnotations}
# Stock steps that only call others, which the attribute holds.
HOLDERS: dict[type, str] = {
    **dict.fromkeys((mmcv.Compose, mmcv.RandomApply, mmcv.RandomChoice), 'transforms'),
    **dict.fromkeys((mmcv.RandomResize, mmcv.RandomChoiceResize), 'resize'),
}
# Datasets whose own list of steps follows the pipeline of the dataset inside them.
MIXING_DATASETS: set[type] = set()


class Twin:
    """Comes first among a twin's bases, and stock's class last."""

    is_pixel_free = changes_type = False

    def obstacle(self) -> str | None:
        """Why it cannot take a traced image with these arguments, or None."""
        return None


def tracing_twin(cls: T) -> T:
    TRACING_TWINS[cls.__bases__[-1]] = cls
    return cls


def traced_only(takes: Callable[[Any, Traced], bool] = lambda *_: True) -> Callable:
    """Make a method serve the traced images that it ``takes``, and stock's serve the rest."""

    def decorate(method: Callable) -> Callable:
        name = method.__name__.replace('wrapper', 'transform')  # mmdet's decorators rename it

        @functools.wraps(method)
        def either(self: Any, results: dict) -> Any:
            image = results.get('img')
            if isinstance(image, Traced) and takes(self, image):
                return method(self, results)
            base = type(self).__bases__[-1]  # mmcv's cache_randomness needs to be given an instance
            stock = inspect.getattr_static(base, name).__get__(self, base)
            if not isinstance(image, Traced):
                return stock(results)
            log.warn_once(
                f'{type(self).__name__} and the steps before it run in the workers, since it has '
                f'no device twin for {image.pixel}.'
            )
            for one in (results, *results.get('mix_results', ())):
                one['img'] = rendered(one['img'])
            returned = stock(results)
            if is_packable((returned or results)['img']):
                (returned or results)['img'] = Traced.of((returned or results)['img'])
            return returned

        return either

    return decorate


def is_bgr(_: Any, image: Traced) -> bool:
    return image.is_bgr


class Resizing(Twin):
    """For mmcv's ``Resize`` and its subclasses."""

    keep_ratio: bool
    interpolation: str
    backend: str
    _fitted = staticmethod(mmcv.rescale_size)

    @property
    def interp(self) -> Interp:
        return Interp.named(self.interpolation, self.backend)

    def obstacle(self) -> str | None:
        return unsupported_filter(self.interpolation, self.backend, resizing=True)

    @traced_only(lambda step, image: not weighs_by_opacity(image.pixel, step.interp))
    def _resize_img(self, results: dict) -> None:
        (height, width), scale = results['img'].size, results['scale']
        size = self._fitted((width, height), scale) if self.keep_ratio else scale
        image = results['img'].resized(size[::-1], self.interp)
        factors = image.size[1] / width, image.size[0] / height
        results.update(
            img=image, img_shape=image.size, scale_factor=factors, keep_ratio=self.keep_ratio
        )


class Padding(Twin):
    """For mmcv's ``Pad`` and its subclasses."""

    @traced_only()
    def _pad_img(self: Any, results: dict) -> None:
        image, value = results['img'], self.pad_val.get('img', 0)
        fill = colour(image.pixel, value, first_only=isinstance(value, float))
        size = padded_sizes(self, np.array([image.size]))[0]
        image = image.padded(size, fill, border=Border[self.padding_mode.upper()])
        results.update(img=image, img_shape=image.size, pad_shape=image.shape)
        results.update(pad_fixed_size=self.size, pad_size_divisor=self.size_divisor)


class Packing(Twin):
    """For a pack step. The data sample is stock's own."""

    meta_keys: Any

    def obstacle(self) -> str | None:
        return "it packs 'img' as metainfo" if 'img' in self.meta_keys else None

    @traced_only()
    def transform(self, results: dict) -> dict:
        rest = {key: value for key, value in results.items() if key != 'img'}
        return traced_sample(TracedInput(results['img']), self._packed(rest))

    def _packed(self, results: dict) -> Any:
        return type(self).__bases__[-1].transform(self, results)['data_samples']  # type: ignore[attr-defined]


@tracing_twin
class Resize(Resizing, mmcv.Resize):
    """mmcv's ``Resize``."""


@tracing_twin
class Pad(Padding, mmcv.Pad):
    """mmcv's ``Pad``."""
