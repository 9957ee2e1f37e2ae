"""Transforms that draw their parameters into a Plan, a file per family."""

from . import affine, colour, crop, dense, flip, layout, local, pad, policies, resize  # noqa: F401
from .base import BatchPlan, DeviceTransform
from .crop_by_det import CropByDet
from .crop_by_seg import CropBySeg
from .model_crop import ModelCrop
from .pipeline import Pipeline, build_step
from .source import to_source

__all__ = [
    'BatchPlan',
    'CropByDet',
    'CropBySeg',
    'DeviceTransform',
    'ModelCrop',
    'Pipeline',
    'build_step',
    'to_source',
]
