"""The models, dataset and hook that the benchmarks' configs name."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmpretrain.datasets import CIFAR10
from mmpretrain.models import BaseSelfSupervisor
from mmpretrain.registry import DATASETS, HOOKS, MODELS
from torch import nn


@MODELS.register_module()
class TinyBackbone(nn.Conv2d):
    """One sparse convolution to 32 channels, so that the data path is most of a step."""

    def __init__(self) -> None:
        super().__init__(3, 32, kernel_size=4, stride=16)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor]:  # type: ignore[override]
        return (super().forward(images).relu(),)


@MODELS.register_module()
class TinyViews(BaseSelfSupervisor):
    """A TinyBackbone on every view."""

    def __init__(self, data_preprocessor: dict | None = None) -> None:
        super().__init__(TinyBackbone(), data_preprocessor=data_preprocessor)

    def loss(self, inputs: list[torch.Tensor], data_samples: Any) -> dict[str, torch.Tensor]:
        return dict(loss=torch.stack([self.backbone(view)[0].mean() for view in inputs]).var())


@MODELS.register_module()
class IdleBackbone(nn.Module):
    """Gives the images back."""

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor]:
        return (images,)


@DATASETS.register_module()
class SmallArrays(CIFAR10):
    """2048 images of 8 x 8 noise, held in memory as CIFAR's are."""

    def load_data_list(self) -> list[dict]:
        images = np.random.default_rng(0).integers(256, size=(2048, 8, 8, 3), dtype=np.uint8)
        return [dict(img=image, gt_label=i % 10) for i, image in enumerate(images)]


@HOOKS.register_module()
class ChannelsLastHook(Hook):
    """Gives the model's weights that memory format, and so its convolutions."""

    def before_run(self, runner: Any) -> None:
        runner.model.to(memory_format=torch.channels_last)
