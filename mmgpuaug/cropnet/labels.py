"""Makes a mask of black and white into the two classes that mmseg takes."""

from __future__ import annotations

import numpy as np
from mmcv.transforms import BaseTransform

from ..registry import new_transform


@new_transform
class BinarizeLabels(BaseTransform):
    """Make every label but 0 into 1. Most tools save a foreground as 255, which losses ignore.

    Put it before any step that pads the labels.

    Example:
        >>> BinarizeLabels()(dict(gt_seg_map=np.array([[0, 255]])))['gt_seg_map'].tolist()
        [[0, 1]]
    """

    def transform(self, results: dict) -> dict:
        if results.get('gt_seg_map') is not None:  # an inferencer loads none
            results['gt_seg_map'] = (results['gt_seg_map'] != 0).view(np.uint8)
        return results
