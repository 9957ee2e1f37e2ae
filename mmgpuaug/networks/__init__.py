"""A user's network as a step: loading and calling it, the steps, and the box cache."""

from .apply_to_batch import ApplyToBatch
from .crop_by_det import CropByDet
from .crop_by_seg import CropBySeg
from .mask_by_seg import MaskBySeg
from .model_crop import ModelCrop, model_crops
from .step import NetworkStep
from .viewing import ViewingStep

__all__ = [
    'ApplyToBatch',
    'CropByDet',
    'CropBySeg',
    'MaskBySeg',
    'ModelCrop',
    'NetworkStep',
    'ViewingStep',
    'model_crops',
]
