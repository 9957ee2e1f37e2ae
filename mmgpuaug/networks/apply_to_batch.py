"""Runs any function of a dense batch as a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from mmengine.registry import TRANSFORMS

from .. import log
from ..errors import UsageError
from ..structures import Plan, global_seed
from ..transforms import DeviceTransform
from . import factories


@TRANSFORMS.register_module()
class ApplyToBatch(DeviceTransform):
    """Call a function, such as a kornia module, on the images as one tensor.

    The function takes and returns N x C x H x W float32 from 0 to 1, and keeps the shape. Its
    draws from the global generators follow the batch's random key.

    Args:
        function: A callable, ``'package.module:function'``, or a config that builds a callable.
        to_rgb: Whether it is handed RGB instead of the pipeline's BGR.
        keeps_geometry: Promises that it moves no pixel. Without that, a batch with masks, boxes
            or keypoints is refused, since they could not follow.

    Example:
        >>> step = dict(type='ApplyToBatch',
        ...             function=dict(type='kornia.augmentation:RandomPlanckianJitter', p=0.5))
    """

    def __init__(
        self, function: Callable | str | Mapping, to_rgb: bool = True, keeps_geometry: bool = False
    ) -> None:
        if isinstance(function, str):
            function = factories.resolve(function)
        elif isinstance(function, Mapping):
            function = factories.build(function)
        if not callable(function):
            raise UsageError(f'ApplyToBatch: function={function!r} is not callable.')
        self.function, self.to_rgb, self.keeps_geometry = function, to_rgb, keeps_geometry
        self.name = f'ApplyToBatch({getattr(function, "__name__", type(function).__name__)})'
        self._range_checked = False

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if (plan.sizes[index] != plan.sizes[index[:1]]).any():
            raise UsageError(
                f'{self.name} needs images of one size. Put a resize or crop before it.'
            )
        targets = list(plan.planning.facts.target_keys)
        if targets and not self.keeps_geometry:
            raise UsageError(
                f'{targets} cannot follow the image through {self.name}. If it moves no '
                'pixel, say so with keeps_geometry=True.'
            )
        plan.call(index, partial(self._call, int(plan.rng.integers(1 << 32))))

    def _call(self, seed: int, pixels: torch.Tensor) -> torch.Tensor:
        batch = (pixels.flip(3) if self.to_rgb else pixels).permute(0, 3, 1, 2).contiguous() / 255
        if isinstance(self.function, torch.nn.Module):
            self.function.to(batch.device)
        with global_seed(seed, batch.device):
            result = self.function(batch)
        if getattr(result, 'shape', None) != batch.shape or not result.is_floating_point():
            found = (result.dtype, tuple(result.shape)) if torch.is_tensor(result) else type(result)
            raise UsageError(
                f'{self.name} returned {found}. It must return floats from 0 to 1 in the shape '
                f'that it was given, {tuple(batch.shape)}.'
            )
        if not self._range_checked:  # once, since the host must wait for the answer
            self._range_checked = True
            if ((result - 0.5).abs() > 1).float().mean() > 0.01:
                log.warn(
                    f'{self.name} returned values far outside 0 to 1, and they are clipped. To '
                    "normalise, use the data_preprocessor's mean and std."
                )
        pixels = (result * 255).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
        return pixels.flip(3) if self.to_rgb else pixels
