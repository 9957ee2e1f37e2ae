"""A crop round a detector's boxes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine.registry import TRANSFORMS
from torchvision.ops import batched_nms

from ..errors import UsageError, require_choice
from .model_crop import ModelCrop

_KEYS = ('boxes', 'scores', 'labels')


@TRANSFORMS.register_module()
class CropByDet(ModelCrop):
    """Crop the full-resolution image round what a frozen detector finds.

    The network returns, as torchvision's detectors do, a dict per image with ``boxes`` (x0, y0,
    x1, y1, in pixels of its input), ``scores`` and optionally ``labels``; or one dict, or a tuple,
    of those with a leading batch dimension.

    Args:
        score_thr: Boxes that score no more than this are ignored.
        class_id: The label to look for; None is any.
        max_candidates: Only this many best boxes of an image go on to the NMS.
        iou_thr: The overlap at which the NMS drops the weaker box of a class.
        keep: The ``'best'`` box, or the ``'union'`` of those that the NMS leaves.
        std: 255 by default, which gives the 0 to 1 that torchvision's detectors take.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(model, checkpoint, std=std, **kwargs)
        require_choice('CropByDet: keep', keep, ('best', 'union'))
        if not isinstance(max_candidates, int) or max_candidates < 1:
            raise UsageError(f'CropByDet: max_candidates={max_candidates!r} must be 1 or more.')
        self.score_thr, self.class_id, self.keep = score_thr, class_id, keep
        self.max_candidates, self.iou_thr = max_candidates, iou_thr

    def settings(self) -> tuple:
        return self.score_thr, self.class_id, self.keep, self.max_candidates, self.iou_thr

    def reduce(self, output: Any, images: int) -> torch.Tensor:
        """The best candidates, n x cap x (box, score, label); unused rows score -inf.

        Nothing here has a size that depends on a value, so nothing waits for the device.
        """
        cap, rows = 1 if self.keep == 'best' else self.max_candidates, []
        for boxes, scores, labels in _detections(output, images):
            wanted = (scores > self.score_thr) & boxes.isfinite().all(dim=1)
            if self.class_id is not None:
                wanted &= labels == self.class_id
            scores, best = scores.float().masked_fill(~wanted, -np.inf).topk(min(cap, len(scores)))
            picked = [boxes.index_select(0, best), scores, labels.index_select(0, best)]
            table = torch.column_stack([column.float() for column in picked])
            rows.append(torch.cat([table, table.new_full((cap - len(table), 6), -np.inf)]))
        return torch.stack(rows)

    def boxes(self, reduced: np.ndarray) -> np.ndarray:
        boxes = np.zeros((len(reduced), 4))
        for box, table in zip(boxes, torch.from_numpy(reduced), strict=True):
            table = table[table[:, 4] > -np.inf]
            if len(table):
                left = table[batched_nms(table[:, :4], table[:, 4], table[:, 5], self.iou_thr)]
                box[:2], box[2:] = left[:, :2].amin(dim=0).numpy(), left[:, 2:4].amax(dim=0).numpy()
        return boxes / (self.resize_shape[::-1] * 2)


def _detections(output: Any, images: int) -> list[tuple[Any, Any, Any]]:
    """Boxes, scores and labels of each image, from any of the forms that a detector may use."""
    given = output
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], list):
        output = output[1]  # scripted torchvision detectors return (losses, detections)
    if isinstance(output, list | tuple) and output and all(map(torch.is_tensor, output)):
        output = dict(zip(_KEYS, output, strict=False))
    try:
        if isinstance(output, Mapping):
            columns = {key: output[key].unbind() for key in _KEYS if key in output}
            rows = zip(*columns.values(), strict=True)
            output = [dict(zip(columns, row, strict=True)) for row in rows]
        found = [
            (one['boxes'], one['scores'], one.get('labels', torch.zeros_like(one['scores'])))
            for one in output
            if isinstance(one, Mapping)
        ]
        if len(found) == images and all(
            scores.ndim == 1 and boxes.shape == (len(scores), 4) and labels.shape == scores.shape
            for boxes, scores, labels in found
        ):
            return found
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        pass
    raise UsageError(
        f'CropByDet: for {images} image(s) the network returned {type(given).__name__} '
        f'{tuple(getattr(given, "shape", ()))}. It must return a dict per image with boxes (M x 4) '
        'and scores (M), or a tuple of those with a leading batch dimension.'
    )
