"""Holds device memory against neighbours on a shared GPU."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from .. import log
from ..errors import UsageError
from .memory import device_of, memory_report

MIB = 1 << 20
_LEAST_FREE = 100 * MIB


@HOOKS.register_module()
class ReserveMemoryHook(Hook):
    """Takes device memory into torch's cache, where this run's tensors can use it and others can't.

    Args:
        fraction: Of the memory that is free on this rank's device at the start.
        headroom: MiB taken off that, for what allocates outside torch's main pool: cuDNN, NCCL,
            nvJPEG, and the prefetched batches.

    Example:
        >>> custom_hooks = [dict(type='ReserveMemoryHook', fraction=0.9)]
    """

    priority = 'ABOVE_NORMAL'

    def __init__(self, fraction: float = 1.0, headroom: float = 700) -> None:
        if not 0 < fraction <= 1 or headroom < 0:
            raise UsageError(
                f'gpuaug.reserve: fraction={fraction} must be above 0 and at most 1, and '
                f'headroom={headroom} is in MiB and cannot be negative.'
            )
        self.fraction, self.headroom = fraction, int(headroom * MIB)
        self.held = 0  # what torch's allocator should have, tensors included

    def before_run(self, runner: Any) -> None:
        device = device_of(runner)
        if device.type != 'cuda':
            log.info(f'gpuaug.reserve does nothing on {device}.')
            return
        if self.held:
            return
        free = torch.cuda.mem_get_info(device)[0]
        if free < _LEAST_FREE:
            raise UsageError(
                f'Only {log.amount(free)} is free on {device}, which is too little to reserve. '
                f'Choose another GPU with CUDA_VISIBLE_DEVICES.\n{memory_report(device)}'
            )
        before = torch.cuda.memory_reserved(device)
        self.held = before + max(int(free * self.fraction) - self.headroom, 0)
        self._take(device)
        log.info(
            f'reserved {log.amount(torch.cuda.memory_reserved(device) - before)} of the '
            f'{log.amount(free)} free on {device}; gpuaug.reserve sets the fraction and headroom.'
        )

    def _after_epoch(self, runner: Any, mode: str = 'train') -> None:
        # The allocator itself gives up its cache before it reports that it is out of memory.
        if self.held:
            self._take(device_of(runner))

    def _take(self, device: torch.device) -> None:
        """Restore the hold, as far as the memory is still free, as one block in the cache."""
        if torch.cuda.memory_reserved(device) >= self.held - 2 * MIB:
            return
        torch.cuda.empty_cache()  # or the cache would serve the request, and nothing be gained
        free = torch.cuda.mem_get_info(device)[0] - self.headroom
        missing = min(self.held - torch.cuda.memory_reserved(device), free)
        try:
            torch.empty(max(missing, 0), dtype=torch.uint8, device=device)
            torch.cuda.reset_peak_memory_stats(device)  # the hold is no tensor of the run's
        except torch.OutOfMemoryError:
            log.warn(f'could not reserve {log.amount(missing)} on {device}: a neighbour took it.')
