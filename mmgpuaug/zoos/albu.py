"""The adapter of each library's ``Albu``. Most samples draw none of its transforms.

Stock's step and albumentations' containers run as they are, on a blank of the image's shape, so
boxes and masks come back as stock leaves them. Each transform is asked whether it applies. If it
does, it adds an op where it is a table of levels, and any other gets the pixels.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import numpy as np

from ..lazy import Adapter, LazyImage, ops
from ..lazy.ops import LEVELS
from ..lazy.results import put_down
from ..plan import Plan

_CONTAINERS = frozenset({'Compose', 'OneOf', 'OneOrOther', 'RandomOrder', 'Sequential', 'SomeOf'})
# What they make of a value depends on nothing but its channel.
_TABLES = frozenset(
    {'InvertImg', 'RandomBrightnessContrast', 'RandomGamma', 'RandomToneCurve', 'Solarize'}
)
# Its releases shift grey pixels in different ways, and the op follows this one.
_HSV_RELEASE = '2.0.8'


class Albu(Adapter):
    """Its image waits until a transform needs the pixels.

    Attributes:
        to_rgb: Whether the step gives albumentations the channels in reverse.
    """

    to_rgb = False
    aug: Any

    def declines(self, image: LazyImage) -> str:
        if self.keymap_to_albu.get('img') != 'image':
            return "its keymap does not give albumentations 'img' as the 'image'"
        if self.to_rgb and not image.is_bgr:
            return f'it has no kernel for {image.pixel}'
        return super().declines(image)

    def transform(self, results: dict) -> dict | None:
        put_down(results)  # albumentations moves those targets that the keymap gives it
        image = _Waiting(results['img'], self.to_rgb)
        step = copy.copy(self)
        step.aug = _watched(self.aug, image)
        blank = np.zeros(image.lazy.shape, image.lazy.dtype)
        found = super(Albu, step).transform({**results, 'img': blank})  # type: ignore[misc]
        if found is not None and not image.is_made:
            found['img'] = image.lazy
        return found


class _Waiting:
    """The image of one call, for which albumentations has a blank until it ``is_made``."""

    def __init__(self, lazy: LazyImage, to_rgb: bool) -> None:
        self.lazy, self.to_rgb, self.is_made = lazy, to_rgb, False

    def through(self, transform: Any, force_apply: bool, data: dict) -> dict:
        """What the transform returns for ``data``."""
        if not self.is_made and _asks_first(transform):
            if not transform.should_apply(force_apply=force_apply):
                return data
            force_apply = True  # so that it does not draw again
            if self._add_ops(transform, data):
                return data
        if not self.is_made:
            pixels, self.is_made = self.lazy.array(), True
            data['image'] = np.ascontiguousarray(pixels[..., ::-1]) if self.to_rgb else pixels
        return transform(force_apply=force_apply, **data)

    def _add_ops(self, transform: Any, data: dict) -> bool:
        """False if the transform has no op. It has then drawn nothing."""
        name, image = _stock_name(transform), self.lazy
        if not image.is_bgr or transform.available_keys & data.keys() != {'image'}:
            return False
        if name in _TABLES and getattr(transform, 'brightness_by_max', True):
            ramp = np.repeat(LEVELS[None, :, None], 3, axis=2)
            tables = transform(force_apply=True, image=ramp)['image'][0].T
            self.lazy = image.then(Plan.table, (), tables[::-1] if self.to_rgb else tables)
        elif name == 'HueSaturationValue' and _release() == _HSV_RELEASE:
            self.lazy = self._shifted_hsv(**transform.get_params())
        return self.lazy is not image

    def _shifted_hsv(self, hue_shift: float, sat_shift: float, val_shift: float) -> LazyImage:
        """It takes its image for RGB, and leaves grey pixels grey."""
        from albucore import add_constant  # albumentations brings it

        saturation, value = (add_constant(LEVELS[None], by)[0] for by in (sat_shift, val_shift))
        hue = ((LEVELS.astype(np.int16) + hue_shift) % 180).astype(np.uint8)
        image, tables = self.lazy, (hue, saturation * (LEVELS > 0), value)
        if not (hue_shift or sat_shift or val_shift):
            return image.but()
        if self.to_rgb:
            return image.then(Plan.hsv_tables, (), tables)
        image = image.then(ops.swap_channels).then(Plan.hsv_tables, (), tables)
        return image.then(ops.swap_channels)


class _Watched:
    """Stands for one transform in its container."""

    def __init__(self, transform: Any, image: _Waiting) -> None:
        self._transform, self._image = transform, image

    def __call__(self, force_apply: bool = False, **data: Any) -> dict:
        return self._image.through(self._transform, force_apply, data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)


def _watched(transform: Any, image: _Waiting) -> Any:
    """A container is copied, and shares its generators with the original."""
    if _stock_name(transform) not in _CONTAINERS:
        return _Watched(transform, image)
    container = object.__new__(type(transform))
    vars(container).update(vars(transform))
    container.transforms = [_watched(inner, image) for inner in transform.transforms]
    return container


def _release() -> str:
    return sys.modules['albumentations'].__version__


def _stock_name(transform: Any) -> str:
    """Empty for a class of the user's."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith('albumentations.') else ''


def _asks_first(transform: Any) -> bool:
    """Whether all that it does waits on its ``should_apply``."""
    is_gated = type(transform).__call__.__qualname__ == 'BasicTransform.__call__'
    return is_gated and hasattr(transform, 'should_apply') and not transform.replay_mode
