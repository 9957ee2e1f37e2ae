"""How far a sample may be from stock's. The manual gives the same figures."""

from __future__ import annotations

from typing import Any

from torch import nn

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
# The same for torchvision's and timm's steps in plain PyTorch, where a name may mean another step.
_IMAGE_STEPS = {
    0.01: 'ConvertImageDtype MaybeToTensor Normalize RandomErasing ToDtype ToTensor',
    0.1: 'RandomAffine RandomAutocontrast RandomRotation',
    0.3: 'AugmentOp',
    0.5: (
        'ColorJitter GaussianBlur Grayscale ImageClassification RandomAdjustSharpness '
        'RandomGaussianBlur RandomGrayscale RandomPhotometricDistort RandomResize '
        'RandomResizedCrop RandomResizedCropAndInterpolation RandomResizedCropToSequence '
        'RandomShortestSize Resize ResizeKeepRatio ResizeToSequence ScaleJitter'
    ),
    1.0: 'AugMixAugment AutoAugment RandAugment TrivialAugmentWide',
}
_IMAGE_ERRORS = {name: error for error, names in _IMAGE_STEPS.items() for name in names.split()}
_OF_A_BATCH = 0.5  # a network's or a function's rounding may depend on the size of its batch


def step_error(step: Any) -> float:
    """That of a step, with all the steps inside it."""
    return sum(
        # mmpretrain keeps a step of torchvision's as ``t``.
        _OF_A_BATCH * isinstance(one, BatchStep)
        or _ERRORS.get(type_name(getattr(one, 't', one)), 0)
        for one in steps_in([step])
    )


def image_step_error(step: Any) -> float:
    """:func:`step_error`, in plain PyTorch."""
    if isinstance(step, nn.Sequential):
        return sum(map(image_step_error, step))
    return sum(_IMAGE_ERRORS.get(type_name(one), 0) for one in steps_in([step]))
