"""A crop round a detector's boxes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchvision.ops import batched_nms, box_convert

from ..errors import UsageError, require_choice
from ..kernels import upload
from . import outputs
from .model_crop import ModelCrop
from .viewing import Reduced

_NORMALIZED = 'normalized_'
_FORMATS = [unit + name for unit in ('', _NORMALIZED) for name in ('xyxy', 'xywh', 'cxcywh')]


class CropByDet(ModelCrop):
    """Crop the full-resolution image round what a frozen detector finds.

    The network returns, as torchvision's detectors do, a dict per image with ``boxes``,
    ``scores`` and optionally ``labels``; or one dict, or a tuple, of those with a leading batch
    dimension. The outputs of the DETR family in ``transformers`` are read as they come.

    Args:
        score_thr: Boxes that score no more than this are ignored.
        class_id: The label to look for; None is any.
        max_candidates: Only this many best boxes of an image go on to the NMS.
        iou_thr: The overlap at which the NMS drops the weaker box of a class.
        keep: The ``'best'`` box, or the ``'union'`` of those that the NMS leaves.
        std: 255 by default, which gives the 0 to 1 that torchvision's detectors take.
        box_format: ``'xyxy'``, ``'xywh'`` (a corner and a size) or ``'cxcywh'``, in pixels of the
            network's input; or from 0 to 1, with ``'normalized_'`` before it.
        **kwargs: The other arguments of ``CropBySeg``.

    Example:
        >>> step = dict(type='CropByDet', checkpoint='birds.pth', model=dict(
        ...     type='torchvision.models.detection:ssdlite320_mobilenet_v3_large', num_classes=2))
    """

    def __init__(
        self,
        model: Any,
        checkpoint: str | None = None,
        *,
        score_thr: float = 0.5,
        class_id: int | None = None,
        max_candidates: int = 1000,
        iou_thr: float = 0.5,
        keep: str = 'best',
        std: Any = 255,
        box_format: str = 'xyxy',
        **kwargs: Any,
    ) -> None:
        super().__init__(model, checkpoint, std=std, **kwargs)
        require_choice('CropByDet: keep', keep, ('best', 'union'))
        require_choice('CropByDet: box_format', box_format, _FORMATS)
        if not isinstance(max_candidates, int) or max_candidates < 1:
            raise UsageError(f'CropByDet: max_candidates={max_candidates!r} must be 1 or more.')
        self.score_thr, self.class_id, self.keep = score_thr, class_id, keep
        self.max_candidates, self.iou_thr, self.box_format = max_candidates, iou_thr, box_format

    def reduction(self) -> tuple:
        chosen = self.score_thr, self.class_id, self.keep, self.max_candidates
        return *chosen, self.box_format

    def settings(self) -> tuple:
        return (self.iou_thr,)

    def reduce(self, output: Any, images: int) -> Reduced:
        """The best candidates, n x cap x (box, score, label); unused rows score -inf.

        Nothing here has a size that depends on a value, so nothing waits for the device.
        """
        cap, rows = 1 if self.keep == 'best' else self.max_candidates, []
        if outputs.is_detr(output):
            found, form = outputs.detr_detections(output, self.network.module), 'normalized_cxcywh'
        else:
            found, form = outputs.detections(output, images), self.box_format
        for boxes, scores, labels in found:
            wanted = (scores > self.score_thr) & boxes.isfinite().all(dim=1)
            if self.class_id is not None:
                wanted &= labels == self.class_id
            scores, best = scores.float().masked_fill(~wanted, -np.inf).topk(min(cap, len(scores)))
            corners = self._corners(boxes.index_select(0, best), form)
            picked = [corners, scores, labels.index_select(0, best)]
            table = torch.column_stack([column.float() for column in picked])
            rows.append(torch.cat([table, table.new_full((cap - len(table), 6), -np.inf)]))
        return Reduced(torch.stack(rows))

    def box(self, reduced: np.ndarray) -> np.ndarray:
        table = torch.from_numpy(reduced[reduced[:, 4] > -np.inf])
        if not len(table):
            return np.zeros(4)
        left = table[batched_nms(table[:, :4], table[:, 4], table[:, 5], self.iou_thr)].numpy()
        return np.r_[left[:, :2].min(axis=0), left[:, 2:4].max(axis=0)] / (
            self.resize_shape[::-1] * 2
        )

    def _corners(self, boxes: torch.Tensor, box_format: str) -> torch.Tensor:
        """x0, y0, x1, y1, in pixels of the network's input."""
        boxes = box_convert(boxes.float(), box_format.removeprefix(_NORMALIZED), 'xyxy')
        if not box_format.startswith(_NORMALIZED):
            return boxes
        return boxes * upload(np.array(self.resize_shape[::-1] * 2, np.float32), boxes.device)
