"""The frames of one sample, which stock stacks."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .values import LazyList


class LazyFrames(LazyList):
    """LazyTensors of one shape. Read, it is stock's T x C x H x W tensor."""

    def make(self) -> Any:
        return torch.stack(super().make())

    def __deepcopy__(self, memo: dict) -> Any:
        if self.made is not None:
            return self.made.clone()
        return LazyFrames(copy.deepcopy(self.items, memo))
