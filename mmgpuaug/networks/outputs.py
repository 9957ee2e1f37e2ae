"""Reads the outputs of segmentation networks and detectors, in the forms that libraries give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import UsageError

_KEYS = ('boxes', 'scores', 'labels')
_ADAPTER = 'adapter= takes a function that turns any other output into that.'
Detections = list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]


def logits_of(output: Any, images: int, view: tuple[int, int], step: str) -> torch.Tensor:
    """N x K x h x w, from a network that was shown ``images`` images of the size ``view``."""
    logits = output
    if isinstance(output, Mapping):
        masks = output.get('masks_queries_logits', output.get('pred_masks'))
        classes = output.get('class_queries_logits', output.get('logits'))
        if masks is not None and classes is not None:
            logits = _from_queries(classes, masks)
        elif 'pred_boxes' in output:
            raise UsageError(f'{step}: the network is a detector. Use CropByDet.')
        else:
            logits = output.get('out', output.get('logits'))
    elif isinstance(output, list | tuple) and output:  # with auxiliary heads
        logits = output[0]
    if isinstance(logits, torch.Tensor) and logits.ndim == 3:
        logits = logits.unsqueeze(1)
    if (
        not isinstance(logits, torch.Tensor)
        or logits.ndim != 4
        or len(logits) != images
        or not logits.is_floating_point()
        or logits.shape[1:3] == view != logits.shape[2:]  # channels last
    ):
        found = (logits.dtype, tuple(logits.shape)) if torch.is_tensor(logits) else type(output)
        raise UsageError(
            f'{step}: for {images} image(s) the network returned {found}. It must return float '
            'logits, N x 1 x h x w or N x K x h x w, alone, first in a tuple, or under the key '
            f"'out'. {_ADAPTER}"
        )
    return logits


def _from_queries(classes: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """MaskFormer's and DETR's queries each have a mask, and a last class that means none."""
    weights = classes.float().softmax(dim=2)[..., :-1]
    scores = torch.einsum('nqk,nqhw->nkhw', weights, masks.float().sigmoid())
    return scores.logit(eps=1e-6) if scores.shape[1] == 1 else scores


def is_detr(output: Any) -> bool:
    return isinstance(output, Mapping) and 'pred_boxes' in output and 'logits' in output


def detr_detections(output: Any, network: nn.Module) -> Detections:
    """Each query with each class. Boxes are centre and size, from 0 to 1."""
    logits, configs = output['logits'].float(), (vars(m).get('config') for m in network.modules())
    labels = next(filter(None, (getattr(one, 'num_labels', None) for one in configs)), None)
    if labels is None:
        raise UsageError(
            "CropByDet: the network's output is like DETR's, but it has no transformers config to "
            'say whether its last class means "no object". Give adapter= a function that returns '
            'a dict of boxes, scores and labels.'
        )
    if logits.shape[2] > labels:  # each query is its best class, as in DETR
        scores, classes = logits.softmax(dim=2)[..., :-1].max(dim=2)
        return list(zip(output['pred_boxes'], scores, classes, strict=True))
    classes = torch.arange(logits.shape[2], device=logits.device).repeat(logits.shape[1])
    boxes = output['pred_boxes'].repeat_interleave(logits.shape[2], dim=1)
    return [(box, one.sigmoid().flatten(), classes) for box, one in zip(boxes, logits, strict=True)]


def detections(output: Any, images: int) -> Detections:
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
        f'and scores (M), or a tuple of those with a leading batch dimension. {_ADAPTER}'
    )
