"""Holds device memory against neighbours on a shared GPU."""

from __future__ import annotations

import time
from typing import Any

import torch
from mmengine.registry import HOOKS

from .. import log
from ..compat import openmmlab
from ..errors import UsageError
from .memory import memory_report
from .parts import device_of

MIB = 1 << 20
_LEAST_FREE = 100 * MIB
_CHECK_INTERVAL = 0.5  # seconds


@HOOKS.register_module()
class ReserveMemoryHook(openmmlab.AfterEachIter, openmmlab.AfterEachEpoch):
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
        self._taken = 0  # what it had when the hold was last restored
        self._retries = 0  # how many of its requests had failed by then
        self._checked_at, self._warned = 0.0, False

    def before_run(self, runner: Any) -> None:
        device = device_of(runner)
        if device.type != 'cuda':
            log.info(f'gpuaug.reserve does nothing on {device}.')
            return
        if self.held:
            return
        free = torch.cuda.mem_get_info(device)[0]
        if free < _LEAST_FREE:
            log.warn(
                f'only {log.amount(free)} is free on {device}, so nothing is reserved. Choose '
                f'another GPU with CUDA_VISIBLE_DEVICES.\n{memory_report(device)}'
            )
            return
        if torch.cuda.memory_stats(device).get('max_split_size', 0) > 0:
            log.warn(
                'nothing is reserved: under max_split_size_mb, torch gives no tensor a part of a '
                'large block. Remove that from PYTORCH_CUDA_ALLOC_CONF, or remove gpuaug.reserve.'
            )
            return
        before = torch.cuda.memory_reserved(device)
        self.held = before + max(int(free * self.fraction) - self.headroom, 0)
        self._take(device)
        log.info(
            f'reserved {log.amount(torch.cuda.memory_reserved(device) - before)} of the '
            f'{log.amount(free)} free on {device}; gpuaug.reserve sets the fraction and headroom.'
        )

    def after_any_iter(self, runner: Any, batch_idx: int, outputs: Any, mode: str) -> None:
        """Notice a lost hold. When a request fails, torch gives up its cache and tries again.

        That happens to the prefetched batches, whose stream cannot use this one's memory. With
        ``expandable_segments`` it also frees the unused pages between live tensors.
        """
        if not self.held or time.monotonic() < self._checked_at + _CHECK_INTERVAL:
            return
        device, self._checked_at = device_of(runner), time.monotonic()
        lost = self._taken - torch.cuda.memory_reserved(device)
        if lost < _LEAST_FREE:
            return
        cause = 'something called torch.cuda.empty_cache(). It is taken again after each epoch'
        if _retries(device) > self._retries:
            more = max(self.headroom, _LEAST_FREE)
            self.held, self.headroom = max(self.held - more, 1), self.headroom + more
            self._take(device)
            cause = (
                'the prefetched batches or a library needed more than the headroom. It is taken '
                'again with twice that, as often as needed; gpuaug.reserve.headroom sets the start'
            )
        if not self._warned:
            self._warned = True
            log.warn(f'{log.amount(lost)} of the memory reserved on {device} was let go: {cause}.')

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        if self.held:
            self._take(device_of(runner))

    def _take(self, device: torch.device) -> None:
        """Restore the hold, as far as the memory is still free, as one block in the cache."""
        if torch.cuda.memory_reserved(device) < self.held - 2 * MIB:
            torch.cuda.empty_cache()  # or the cache would serve the request, and nothing be gained
            free = torch.cuda.mem_get_info(device)[0] - self.headroom
            missing = min(self.held - torch.cuda.memory_reserved(device), free)
            try:
                torch.empty(max(missing, 0), dtype=torch.uint8, device=device)
                torch.cuda.reset_peak_memory_stats(device)  # the hold is no tensor of the run's
            except torch.OutOfMemoryError:
                log.warn(
                    f'could not reserve {log.amount(missing)} on {device}: a neighbour took it.'
                )
        self._taken = min(torch.cuda.memory_reserved(device), self.held)
        self._retries = _retries(device)


def _retries(device: torch.device) -> int:
    return torch.cuda.memory_stats(device).get('num_alloc_retries', 0)
