"""A small UNet, the model that trains a one-channel segmentation network, and its metric."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import METRICS, MODELS
from torch import nn

from ..errors import UsageError
from ..networks import factories
from ..networks.outputs import logits_of
from ..registry import offered

IGNORE = 255


def conv_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


@offered(MODELS)
class SmallUNet(nn.Module):
    """A UNet that maps N x 3 x H x W to N x 1 x H x W logits.

    Args:
        width: The channels of its first level.
        depth: How many times it halves the image.
    """

    def __init__(self, width: int = 12, depth: int = 5) -> None:
        super().__init__()
        widths = [width * min(2**level, 4) for level in range(depth)]
        self.down = nn.ModuleList(
            nn.Sequential(conv_block(before, after, 2), conv_block(after, after))
            for before, after in zip([3, *widths], widths, strict=False)
        )
        self.up = nn.ModuleList(
            conv_block(deep + skip, skip) for skip, deep in itertools.pairwise(widths)
        )
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        levels = [images]
        for block in self.down:
            levels.append(block(levels[-1]))
        features = levels.pop()
        for block in self.up[::-1]:
            skip = levels.pop()
            features = block(torch.cat([F.interpolate(features, skip.shape[2:]), skip], dim=1))
        return F.interpolate(self.head(features), images.shape[2:], mode='bilinear')


@offered(MODELS)
class BinarySegmentor(BaseModel):
    """Trains a network on ``gt_seg_map``, with cross-entropy and Dice. 255 is ignored.

    Args:
        network: As ``CropBySeg`` takes it: a config, or ``'file.py:factory'``. It must have one
            output channel.
    """

    def __init__(self, network: dict | str, data_preprocessor: dict | None = None) -> None:
        super().__init__(data_preprocessor)
        self.network = factories.build(dict(type=network) if isinstance(network, str) else network)
        self.network.register_forward_hook(_at_full_size)

    def forward(self, inputs: torch.Tensor, data_samples: Any = None, mode: str = 'tensor') -> Any:
        logits = self.network(inputs)[:, 0]
        if mode == 'tensor':
            return logits
        if mode == 'predict':
            for sample, mask in zip(data_samples, logits > 0, strict=True):
                sample.pred_seg_map = mask
            return data_samples
        labels = torch.stack([sample.gt_seg_map for sample in data_samples])
        known, truth = (one.float() for one in _known_and_marked(labels))
        entropy = F.binary_cross_entropy_with_logits(logits, truth, known)
        guess = logits.sigmoid() * known
        dice = (2 * (guess * truth).sum() + 1) / (guess.sum() + truth.sum() + 1)
        return {'loss_entropy': entropy, 'loss_dice': 1 - dice}


def _known_and_marked(labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As for a crop network, the foreground is any class but 0."""
    known = labels != IGNORE
    return known, known & (labels != 0)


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
    """The mean overlap of ``pred_seg_map`` with ``gt_seg_map``, in percent.

    An image in which nothing is marked and nothing is found does not count.
    """

    default_prefix = 'mask'

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            known, truth = _known_and_marked(sample['gt_seg_map'])
            guess = sample['pred_seg_map'] & known
            both, either = int((truth & guess).sum()), int((truth | guess).sum())
            self.results.append(both / either if either else None)

    def compute_metrics(self, results: list) -> dict:
        overlaps = [one for one in results if one is not None]
        return {'IoU': 100 * float(np.mean(overlaps or 0))}
