"""The model that trains a one-channel segmentation network, and its metric."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import METRICS, MODELS

from ..errors import UsageError
from ..networks import factories
from ..networks.outputs import logits_of
from ..registry import offered
from .first import IGNORE, DemoSegmentor, DemoUNet


@offered(MODELS)
class SmallUNet(DemoUNet):
    """A UNet that maps N x 3 x H x W to N x 1 x H x W logits.

    Args:
        width: The channels of its first level.
        depth: How many times it halves the image.
    """

    def __init__(self, width: int = 12, depth: int = 5) -> None:
        super().__init__(width, depth)


@offered(MODELS)
class BinarySegmentor(DemoSegmentor):
    """Trains a network on ``gt_seg_map``, with cross-entropy and Dice. 255 is ignored.

    Args:
        network: As ``CropBySeg`` takes it: a config, or ``'file.py:factory'``. It must have one
            output channel.
    """

    def __init__(self, network: dict | str, data_preprocessor: dict | None = None) -> None:
        BaseModel.__init__(self, data_preprocessor)
        self.network = factories.build(dict(type=network) if isinstance(network, str) else network)
        self.network.register_forward_hook(_at_full_size)


def _at_full_size(_: Any, inputs: tuple[torch.Tensor], output: Any) -> torch.Tensor:
    images, _, height, width = inputs[0].shape
    logits = logits_of(output, images, (height, width), 'BinarySegmentor')
    if logits.shape[1] != 1:
        raise UsageError(
            f'BinarySegmentor: the network has {logits.shape[1]} output channels. Give it one.'
        )
    if logits.shape[2:] == (height, width):
        return logits
    return F.interpolate(logits, (height, width), mode='bilinear')


@offered(METRICS)
class MaskIoU(BaseMetric):
    """The mean overlap of ``pred_seg_map`` with ``gt_seg_map``, in percent."""

    default_prefix = 'mask'

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            truth = sample['gt_seg_map'] == 1
            guess = sample['pred_seg_map'] & (sample['gt_seg_map'] != IGNORE)
            self.results.append(float((truth & guess).sum() / (truth | guess).sum().clamp(min=1)))

    def compute_metrics(self, results: list) -> dict:
        return {'IoU': 100 * float(np.mean(results))}
