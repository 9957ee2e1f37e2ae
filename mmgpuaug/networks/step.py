"""What every step with a network shares: naming, loading, freezing and calling it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from .. import log
from ..errors import UsageError
from ..kernels.memory import may_be_out_of_memory
from ..transforms import DeviceTransform
from . import factories
from .network import FrozenNetwork

T = TypeVar('T')
_DEFAULT_CHUNK = {'cuda': 32, 'cpu': 2}


class NetworkStep(DeviceTransform):
    """See ``CropBySeg`` for the arguments."""

    is_network = keeps_state = True

    def __init__(
        self,
        model: Any,
        checkpoint: str | None,
        mean: float | Sequence[float] | None,
        std: float | Sequence[float] | None,
        to_rgb: bool,
        chunk_size: int | None,
        adapter: Callable | str | None,
        amp: bool,
    ) -> None:
        self.name = name = type(self).__name__
        if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
            raise UsageError(f'{name}: chunk_size={chunk_size!r} must be a positive whole number.')
        if factories.is_config(model):
            if mean is not None or np.array(std).tolist() not in (None, 255):  # those are defaults
                raise UsageError(
                    f'{name}: model={os.fspath(model)!r} is a config, whose data_preprocessor '
                    'normalises the images. Remove mean and std.'
                )
            std, to_rgb = None, False
        self.mean = np.ravel(0.0 if mean is None else mean).astype(np.float64)
        self.std = np.ravel(1.0 if std is None else std).astype(np.float64)
        counts = {len(self.mean), len(self.std)} - {1}
        if len(counts) > 1 or 0 in counts or not self.std.all():
            raise UsageError(
                f'{name}: mean and std take one number, or one for each channel, and std no zero.'
            )
        if not (adapter is None or callable(adapter) or factories.is_reference(adapter)):
            raise UsageError(f"{name}: adapter={adapter!r} must be a function, or 'file.py:name'.")
        self.model = os.fspath(model) if isinstance(model, os.PathLike) else model
        self.checkpoint = None if checkpoint is None else os.fspath(checkpoint)
        self.to_rgb, self.chunk_size, self.adapter, self.amp = to_rgb, chunk_size, adapter, amp

    @cached_property
    def network(self) -> FrozenNetwork:
        return FrozenNetwork.shared(self.model, self.checkpoint)

    @cached_property
    def adapt(self) -> Callable | None:
        """The function that ``adapter`` names."""
        return factories.resolve(self.adapter) if isinstance(self.adapter, str) else self.adapter

    def load(self) -> None:
        """Load what it needs now, so that a fault shows early."""
        _ = self.network, self.adapt

    def prepare(self, loader: str, images: int, built: Any) -> None:
        self.load()

    def call(self, batch: torch.Tensor, training: bool = False) -> Any:
        """The network's adapted output. A network of a fixed batch size gets blanks after these."""
        missing = (self.network.batch_size or 0) - len(batch)
        if missing > 0:
            batch = torch.cat([batch, batch.new_zeros(missing, *batch.shape[1:])])
        output = self.network(batch, self.amp, training)
        return output if self.adapt is None else self.adapt(output)

    def in_chunks(self, count: int, device: torch.device, work: Callable[[slice], T]) -> list[T]:
        """Call ``work`` on ``count`` images, a few at a time, and on fewer if memory runs out."""
        parts, start = [], 0
        while start < count:
            chunk = min(self.network.batch_size or self._chunk(device), count - start)
            try:
                parts.append(work(slice(start, start + chunk)))
                start += chunk
            except Exception as error:
                if not may_be_out_of_memory(error) or chunk == 1 or self.network.batch_size:
                    raise
                self.chunk_size = chunk // 2
                log.warn(
                    f'{self.name} ran out of memory on {chunk} images at a time, and now takes '
                    f'{self.chunk_size}. chunk_size sets that number.'
                )
        return parts

    def _chunk(self, device: torch.device) -> int:
        return self.chunk_size or _DEFAULT_CHUNK.get(device.type, 8)

    def require_channels(self, channels: int) -> None:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise UsageError(
                f'{self.name}: the images have {channels} channel(s), so give one mean and std, or '
                'one for each channel.'
            )

    def __getstate__(self) -> dict:
        # A copy, such as a spawned worker's, finds the process's own network again.
        return {k: v for k, v in vars(self).items() if k not in ('network', 'adapt')}

    def __deepcopy__(self, memo: dict) -> NetworkStep:
        return self

    def arguments(self) -> dict[str, Any]:
        model = type(self.model).__name__ if isinstance(self.model, torch.nn.Module) else self.model
        return {**super().arguments(), 'model': model}
