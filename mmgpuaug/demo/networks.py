"""The demo's networks."""

from __future__ import annotations

import torch
from mmengine.registry import MODELS
from torch import nn

from ..cropnet.model import BinarySegmentor, SmallUNet, conv_block


@MODELS.register_module()
class DemoUNet(SmallUNet):
    """A ``SmallUNet`` that is smaller still."""

    def __init__(self, width: int = 8, depth: int = 4) -> None:
        super().__init__(width, depth)


@MODELS.register_module()
class DemoSegmentor(BinarySegmentor):
    """``BinarySegmentor``, under the name that stored configs have."""


@MODELS.register_module()
class DemoBackbone(nn.Sequential):
    """Four strided convolutions, ending in 32 channels."""

    def __init__(self) -> None:
        widths = (3, 8), (8, 16), (16, 32), (32, 32)
        super().__init__(*(conv_block(before, after, 2) for before, after in widths))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor]:
        return (super().forward(images),)
