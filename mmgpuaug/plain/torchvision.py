"""The table of torchvision's steps that wait, in both of its versions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..compat import vision
from ..compat.functions import with_globals
from ..lazy import LazyImage
from . import conversions
from .adapting import Container, Series, adapt_own, attempt
from .functional import V1, V2

# By name. A name that only one version has is that version's.
_FIXED = (
    'CenterCrop', 'Grayscale', 'Identity', 'Pad', 'Resize', 'RGB', 'ToPILImage',
    'ClampBoundingBoxes', 'ConvertBoundingBoxFormat', 'SanitizeBoundingBoxes',
)  # fmt: skip
_TO_TENSORS = ('ConvertImageDtype', 'Normalize', 'PILToTensor', 'ToDtype', 'ToImage', 'ToTensor')
_RANDOM = (
    'AutoAugment', 'ColorJitter', 'GaussianBlur', 'RandAugment', 'RandomAdjustSharpness',
    'RandomAffine', 'RandomAutocontrast', 'RandomCrop', 'RandomEqualize', 'RandomErasing',
    'RandomGrayscale', 'RandomHorizontalFlip', 'RandomInvert', 'RandomIoUCrop',
    'RandomPhotometricDistort', 'RandomPosterize', 'RandomResize', 'RandomResizedCrop',
    'RandomRotation', 'RandomShortestSize', 'RandomSolarize', 'RandomVerticalFlip', 'RandomZoomOut',
    'ScaleJitter', 'TrivialAugmentWide',
)  # fmt: skip
_CONTAINERS = ('RandomApply', 'RandomChoice', 'RandomOrder')
_DIRECT: dict[type, Callable[[Any, LazyImage], LazyImage]] = {
    v1.ToTensor: lambda _, image: conversions.to_tensor(image),
    v1.Normalize: lambda step, image: conversions.to_pure_tensor(_normalized(step, image)),
    v2.ToImage: lambda _, image: conversions.to_image(image),
    v2.ToDtype: lambda step, image: conversions.to_dtype(image, step.dtype, step.scale),
    v2.Normalize: lambda step, image: _normalized(step, image),
}


def _normalized(step: Any, image: LazyImage) -> LazyImage:
    return conversions.normalize(image, step.mean, step.std)


class _V2Kernels:
    """A step of v2's finds a kernel for each input. Masks and boxes go on getting the library's."""

    def _call_kernel(self, functional: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(super()._call_kernel, getattr(functional, 'real', functional))  # type: ignore[misc]
        lazily = getattr(functional, 'lazily', _no_kernel)
        return attempt(lazily, own, value, *args, **kwargs)


def _no_kernel(*_: Any, **__: Any) -> None:
    conversions.require(False, 'a part of it has no kernel')


class _Pure:
    def transform(self, value: Any, params: dict) -> Any:
        own = functools.partial(super().transform, params=params)  # type: ignore[misc]
        return attempt(conversions.to_pure_tensor, own, value)


class _Sequential(Series):
    def steps(self) -> Sequence[Any]:
        return vision.members_of_sequential(self.__dict__)


def _adapt(version: Any, **how: Any) -> None:
    for name in (*_FIXED, *_TO_TENSORS, *_RANDOM):
        if cls := getattr(version, name, None):
            packs = name in (*_TO_TENSORS, 'RandomErasing')
            adapt_own(cls, name in _RANDOM, packs=packs, direct=_DIRECT.get(cls), **how)
    for name in _CONTAINERS:
        adapt_own(getattr(version, name), kind=Container)
    adapt_own(version.Compose, False, kind=Series)


_adapt(v1, F=V1, _apply_op=with_globals(vision.apply_augmentation, F=V1))
_adapt(v2, F=V2, _F=V1, mixin=_V2Kernels)
adapt_own(v2.ToPureTensor, False, packs=True, mixin=_Pure)
adapt_own(
    vision.ImageClassification, False, packs=True, F=V1
)  # what ``weights.transforms()`` gives
adapt_own(nn.Sequential, False, kind=_Sequential)
