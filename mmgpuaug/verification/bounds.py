"""How far a sample may be from stock's. docs/parity.md gives the same figures."""

from __future__ import annotations

from typing import Any

from ..errors import type_name
from ..lazy import BatchStep, steps_in

COORDINATES = 0.01  # pixels, for a box or a keypoint
NUMBERS = 1e-5  # for a float among the labels or the metainfo

# The mean error on an image that a step may add, in grey levels. Any other step is exact.
_STEPS = {
    0.2: (
        'Rotate Shear Translate GaussianBlur PhotoMetricDistortion RandomAffine YOLOXHSVRandomAug '
        'ShearX ShearY TranslateX TranslateY RandomRotate RandomRotFlip Albu Albumentations'
    ),
    0.5: (
        'Resize ResizeEdge RandomResizedCrop EfficientNetRandomCrop EfficientNetCenterCrop '
        'RandomResizedCropAndInterpolationWithTwoPic ColorTransform Sharpness RandomResize '
        'RandomChoiceResize ResizeShortestEdge FixScaleResize Mosaic MixUp CachedMosaic '
        'CachedMixUp Letterbox RandomBatchResize ScaleIntensity Color FixShapeResize '
        'ResizeToMultiple RandomMosaic'
    ),
    1.0: 'ColorJitter CLAHE',
}
_ERRORS = {name: error for error, names in _STEPS.items() for name in names.split()}
_OF_A_BATCH = 0.5  # a network's or a function's rounding may depend on the size of its batch


def step_error(step: Any) -> float:
    """That of a step, with all the steps inside it."""
    return sum(
        # mmpretrain keeps a step of torchvision's as ``t``.
        _OF_A_BATCH * isinstance(one, BatchStep)
        or _ERRORS.get(type_name(getattr(one, 't', one)), 0)
        for one in steps_in([step])
    )
