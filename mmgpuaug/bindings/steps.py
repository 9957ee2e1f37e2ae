"""Makes our own steps transforms of OpenMMLab's, with names in its configs."""

from __future__ import annotations

from typing import Any

from mmcv.transforms import BaseTransform
from mmpretrain.datasets import PackInputs

from ..networks import ApplyToBatch, CropByDet, CropBySeg, MaskBySeg
from ..registry import new_transform
from ..transforms.base import OP_STEPS, Step
from ..transforms.device import Samples

_LABELS = ('img', 'gt_label', 'gt_score', 'mask')


def _sample_of(results: dict) -> Any:
    if isinstance(results.get('gt_label'), dict):  # the labels of several tasks
        return results
    others = [key for key in results if isinstance(key, str) and key not in _LABELS]
    return PackInputs(input_key='', meta_keys=others)(results)['data_samples']


Samples.pack = _sample_of
BaseTransform.register(Step)
for _step in (*OP_STEPS, ApplyToBatch, CropByDet, CropBySeg, MaskBySeg):
    new_transform(_step)
