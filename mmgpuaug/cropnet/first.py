"""A small UNet, the model that trains it, and a small classifier backbone."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn

IGNORE = 255


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


@MODELS.register_module()
class DemoUNet(nn.Module):
    """A plain nn.Module that maps N x 3 x H x W to N x 1 x H x W logits."""

    def __init__(self, width: int = 8, depth: int = 4) -> None:
        super().__init__()
        widths = [width * min(2**level, 4) for level in range(depth)]
        self.down = nn.ModuleList(
            nn.Sequential(_block(before, after, 2), _block(after, after))
            for before, after in zip([3, *widths], widths, strict=False)
        )
        self.up = nn.ModuleList(
            _block(deep + skip, skip) for skip, deep in itertools.pairwise(widths)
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


@MODELS.register_module()
class DemoSegmentor(BaseModel):
    """Trains a one-channel network on ``gt_seg_map``: 0, 1, or 255 where there is no image."""

    def __init__(self, network: dict, data_preprocessor: dict | None = None) -> None:
        super().__init__(data_preprocessor)
        self.network = MODELS.build(network)

    def forward(self, inputs: torch.Tensor, data_samples: Any = None, mode: str = 'tensor') -> Any:
        logits = self.network(inputs)[:, 0]
        if mode == 'tensor':
            return logits
        if mode == 'predict':
            for sample, mask in zip(data_samples, logits > 0, strict=True):
                sample.pred_seg_map = mask
            return data_samples
        labels = torch.stack([sample.gt_seg_map for sample in data_samples])
        known, truth = (labels != IGNORE).float(), (labels == 1).float()
        entropy = F.binary_cross_entropy_with_logits(logits, truth, known)
        guess = logits.sigmoid() * known
        dice = (2 * (guess * truth).sum() + 1) / (guess.sum() + truth.sum() + 1)
        return {'loss_entropy': entropy, 'loss_dice': 1 - dice}


@MODELS.register_module()
class DemoBackbone(nn.Sequential):
    """Four strided convolutions, ending in 32 channels."""

    def __init__(self) -> None:
        super().__init__(_block(3, 8, 2), _block(8, 16, 2), _block(16, 32, 2), _block(32, 32, 2))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor]:
        return (super().forward(images),)
