"""A user's network as a step: loading and calling it, the crops, and the box cache."""

from .apply_to_batch import ApplyToBatch
from .crop_by_det import CropByDet
from .crop_by_seg import CropBySeg
from .model_crop import ModelCrop, UnknownBoxError, model_crops

__all__ = ['ApplyToBatch', 'CropByDet', 'CropBySeg', 'ModelCrop', 'UnknownBoxError', 'model_crops']
