"""Runs any function or network of a dense batch as a step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .. import log
from ..errors import UsageError
from ..kernels import upload
from ..plan import Plan, global_seed
from ..plan.pixel import movable
from .network import FrozenNetwork, Function
from .step import NetworkStep


class ApplyToBatch(NetworkStep):
    """Call a function or a network, such as a kornia module or a denoiser, on the batch.

    It takes N x C x H x W float32 and returns images in the same convention, of any one size. Its
    draws from the global generators follow the batch's random key.

    Args:
        function: A callable, ``'package.module:function'``, or a config that builds a callable.
        to_rgb: Whether it is handed RGB instead of the pipeline's BGR, if there are three channels.
        keeps_geometry: Promises that it moves no pixel, though it may scale the whole image.
            Without that, a batch with masks, boxes or keypoints is refused.
        model: In place of ``function``, a network, named as for ``CropBySeg``.
        checkpoint, chunk_size, adapter, amp: As in ``CropBySeg``.
        mean, std: It gets ``(pixel - mean) / std``; by default that is 0 to 1 for uint8.
        frozen: Whether a module with parameters or running statistics stays in eval mode. Any
            other module is in train mode in training. No optimizer ever sees either.

    Example:
        >>> step = dict(type='ApplyToBatch',
        ...             function=dict(type='kornia.augmentation:RandomPlanckianJitter', p=0.5))
    """

    def __init__(
        self,
        function: Callable | str | Mapping | None = None,
        to_rgb: bool = True,
        keeps_geometry: bool = False,
        *,
        model: Any = None,
        checkpoint: str | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = 255,
        chunk_size: int | None = None,
        frozen: bool = True,
        adapter: Callable | str | None = None,
        amp: bool = False,
    ) -> None:
        if (function is None) == (model is None):
            raise UsageError('ApplyToBatch takes either function= or model=.')
        given = model if function is None else function
        super().__init__(given, checkpoint, mean, std, to_rgb, chunk_size, adapter, amp)
        if not (callable(self.model) or isinstance(self.model, str | Mapping)):
            raise UsageError(f'ApplyToBatch: function={given!r} is not callable.')
        self.keeps_geometry, self.frozen = keeps_geometry, frozen
        self.is_network = model is not None or checkpoint is not None
        self._range_checked = False

    @cached_property
    def network(self) -> FrozenNetwork:
        network = FrozenNetwork.shared(self.model, self.checkpoint, not self.is_network)
        function = _unwrapped(network.module)
        self.name = f'ApplyToBatch({getattr(function, "__name__", type(function).__name__)})'
        return network

    @property
    def function(self) -> Callable:
        return _unwrapped(self.network.module)

    def arguments(self) -> dict[str, Any]:
        shown = super().arguments()
        del shown['function' if self.is_network else 'model']
        return shown

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        self.load()
        if (plan.sizes[index] != plan.sizes[index[:1]]).any():
            raise UsageError(
                f'{self.name} needs images of one size. Put a resize or crop before it.'
            )
        targets = [*plan.target_keys, *["MaskBySeg's channel"] * plan.pixel.masks]
        if targets and not self.keeps_geometry:
            raise UsageError(
                f'{targets} cannot follow the image through {self.name}. If it moves no '
                'pixel, say so with keeps_geometry=True.'
            )
        self.require_channels(plan.channels)
        if not len(index):
            return
        # It runs now, since the size of its result is known only then.
        pixels = plan.planning.pixels.stacked(plan, index)
        training = plan.planning.training and not (self.frozen and self.network.has_weights)
        with global_seed(int(plan.rng.integers(1 << 32)), pixels.device):
            parts = self.in_chunks(
                len(index), pixels.device, lambda rows: self._call(pixels[rows], training)
            )
        if len({part.shape[1:] for part in parts}) > 1:
            raise UsageError(
                f'{self.name} returned several sizes for one batch: '
                f'{sorted({tuple(part.shape[1:3]) for part in parts})}. Make it return one size, '
                f'or set chunk_size={len(index)}.'
            )
        result = torch.cat(list(map(movable, parts))) if len(parts) > 1 else parts[0]
        if result.shape != pixels.shape:
            plan.scale(index, result.shape[1:3])
        plan.call(index, lambda _: result.view(pixels.dtype))

    def _chunk(self, device: torch.device) -> int:
        """An augmentation may draw for the batch as a whole, so it gets all of it."""
        return (
            super()._chunk(device) if self.chunk_size or self.network.has_weights else sys.maxsize
        )

    def _call(self, pixels: torch.Tensor, training: bool) -> torch.Tensor:
        normal = np.array(np.broadcast_arrays(self.mean, self.std), np.float32)[..., None, None]
        mean, std = upload(normal, pixels.device)
        to_rgb, dtype = self.to_rgb and pixels.shape[3] == 3, pixels.dtype
        pixels = movable(pixels).flip(3).view(dtype) if to_rgb else pixels
        batch = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        result = self.call((batch - mean) / std, training)
        wanted = self.network.batch_size or len(batch), batch.shape[1]
        if not (
            torch.is_tensor(result)
            and result.is_floating_point()
            and result.ndim == 4
            and result.shape[:2] == wanted
        ):
            found = (result.dtype, tuple(result.shape)) if torch.is_tensor(result) else type(result)
            raise UsageError(
                f'{self.name} returned {found}. It must return floats in the shape {wanted[0]} x '
                f'{wanted[1]} x H x W. adapter= takes a function that turns any other output into '
                'that.'
            )
        result = result[: len(batch)].float() * std + mean
        result = (result.flip(1) if to_rgb else result).permute(0, 2, 3, 1)
        if dtype.is_floating_point:
            return result
        top = 256**dtype.itemsize - 1
        if not self._range_checked:  # once, since the host must wait for the answer
            self._range_checked = True
            if ((result - top / 2).abs() > top).float().mean() > 0.01:
                log.warn(
                    f'{self.name} returned values far outside 0 to 1, or the range that mean and '
                    "std give, and they are clipped. To normalise the model's input, use the "
                    "data_preprocessor's mean and std."
                )
        return result.round().clamp(0, top).to(dtype)


def _unwrapped(module: torch.nn.Module) -> Callable:
    return module.forward if isinstance(module, Function) else module
