"""The table of timm's steps that wait. Each runs timm's own code, which so makes every draw."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import timm.data
import torch

from ..compat.functions import with_globals
from ..lazy import LazyImage, lazy_of, made, waiting
from . import conversions, timm_policies  # noqa: F401  (it fills the table too)
from .adapting import OwnCode, adapt_own
from .functional import V1


class _Erasable:
    """What ``RandomErasing`` gets in place of a tensor. It writes its boxes with ``[]``."""

    def __init__(self, image: LazyImage, dtype: torch.dtype) -> None:
        self.image, self.dtype = image, dtype

    def size(self) -> tuple[int, ...]:
        return self.image.pixel.channels, *self.image.size

    def __setitem__(self, box: tuple[slice, ...], values: torch.Tensor) -> None:
        _, rows, columns = box
        size = rows.stop - rows.start, columns.stop - columns.start
        self.image = conversions.erase(self.image, rows.start, columns.start, *size, values)


class _InPlace(OwnCode):
    inplace = True


class _Erasing:
    device: Any

    def __call__(self, value: Any) -> Any:
        image, own = lazy_of(value), super().__call__  # type: ignore[misc]
        form = None if image is None else image.tensor
        if image is None or form is None or form.dtype == torch.uint8 or str(self.device) != 'cpu':
            return own(made(value))
        erased = own(_Erasable(image, form.dtype)).image
        return value if erased is image else waiting(erased)


def _resize_draws(step: Any) -> bool:
    """In a recipe for validation it does not, so the image cache keeps its result."""
    chances = (vars(step).get(f'random_{what}_prob', 0) for what in ('scale', 'aspect'))
    return isinstance(step.interpolation, tuple | list) or any(chances)


# By name, since an older timm lacks some. The value says whether the step draws.
_GEOMETRY: dict[str, Any] = dict(
    CenterCropOrPad=False,
    RandomCropOrPad=True,
    RandomPad=True,
    RandomResizedCropAndInterpolation=True,
    RandomResizedCropToSequence=True,
    ResizeKeepRatio=property(_resize_draws),
    ResizeToSequence=property(_resize_draws),
    TrimBorder=False,
)
_TO_TENSORS = dict(
    MaybePILToTensor=lambda _, image: conversions.pil_to_tensor(image),
    MaybeToTensor=lambda _, image: conversions.to_tensor(image),
)


def _adapt(known: dict[str, Any]) -> None:
    names: dict[str, Any] = dict(F=V1, transforms=SimpleNamespace(functional=V1))
    for name in known.keys() & ('center_crop_or_pad', 'crop_or_pad'):
        names[name] = with_globals(known[name], F=V1)
    for name in known.keys() & _GEOMETRY:
        adapt_own(known[name], _GEOMETRY[name], **names)
    for name in known.keys() & _TO_TENSORS:
        adapt_own(known[name], False, packs=True, direct=_TO_TENSORS[name], **names)


_adapt({**vars(timm.data.transforms_factory), **vars(timm.data.transforms)})
adapt_own(timm.data.random_erasing.RandomErasing, kind=_InPlace, mixin=_Erasing, packs=True)
