"""Who holds the memory, and the peak of each phase."""

from __future__ import annotations

import os
import time
from typing import Any

import psutil
import torch
from mmengine.registry import HOOKS

from .. import log
from ..cache import cached_bytes
from ..compat import openmmlab
from ..files.cgroups import available_memory
from .parts import device_of

_HOST_INTERVAL = 0.2  # seconds; reading the host's figure is a noticeable part of a short step


def memory_report(device: torch.device | str | None = None) -> str:
    """A table of who holds the host's memory and, for a CUDA device, the device's.

    Args:
        device: By default the current CUDA device, if this process has started CUDA.
    """
    if device is None:
        device = 'cuda' if torch.cuda.is_initialized() else 'cpu'
    process = psutil.Process()
    children = {child.pid: child for child in process.children(recursive=True)}
    rows: list[tuple[str, int | None]] = [
        ('host: this process', process.memory_info().rss),
        (f'host: its {len(children)} worker(s), private', sum(map(_private, children.values()))),
        ('host: the image cache', cached_bytes()[0]),
        ('host: free', available_memory()),
    ]
    notes: list[str] = []
    if torch.device(device).type == 'cuda':
        rows += _device_rows(torch.device(device), set(children), notes)
    cells = [(name, 'unknown' if size is None else log.amount(size)) for name, size in rows]
    return '\n'.join([log.table(('memory', 'size'), cells), *notes])


def _private(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().uss
    except psutil.Error:
        return 0


def _device_rows(
    device: torch.device, children: set[int], notes: list[str]
) -> list[tuple[str, int | None]]:
    tensors, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    free, total = torch.cuda.mem_get_info(device)
    rows: list[tuple[str, int | None]] = [
        ('tensors', tensors),
        ("torch's cache", reserved - tensors),
    ]
    usage = _usage_by_process(device, notes)
    own = usage.get(os.getpid())
    if own is None:
        rows.append(('outside torch, in this process or others', total - free - reserved))
        if usage:
            notes.append("The driver's process numbers are the host's, not this container's.")
    else:
        workers = {pid: size for pid, size in usage.items() if pid in children}
        rows.append(('this process outside torch (CUDA context, other libraries)', own - reserved))
        rows.append(('its workers', sum(workers.values())))
        rows.append(('other processes', sum(usage.values()) - own - sum(workers.values())))
        unlisted = max(total - free - sum(usage.values()), 0)
        rows.append(
            ('the driver, and processes that it does not list (other containers)', unlisted)
        )
        if workers:
            notes.append(
                f'Worker(s) {sorted(workers)} each hold a CUDA context: a transform uses the GPU. '
                'Wrap it in RunInPreprocessor.'
            )
    return [(f'{device}: {name}', size) for name, size in [*rows, ('free', free)]]


def _usage_by_process(device: torch.device, notes: list[str]) -> dict[int, int]:
    try:
        import pynvml
    except ImportError:
        notes.append('To tell processes apart, install nvidia-ml-py.')
        return {}
    try:
        pynvml.nvmlInit()
        try:  # by UUID, because CUDA_VISIBLE_DEVICES does not renumber NVML's devices
            uuid = torch.cuda.get_device_properties(device).uuid
            handle = pynvml.nvmlDeviceGetHandleByUUID(f'GPU-{uuid}')
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            return {one.pid: one.usedGpuMemory for one in running if one.usedGpuMemory is not None}
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        notes.append(f'NVML cannot tell processes apart: {error}.')
        return {}


@HOOKS.register_module()
class MemoryLogHook(openmmlab.AfterEachIter, openmmlab.AfterEachEpoch):
    """Logs the peak memory of each training epoch, validation and test."""

    priority = 'NORMAL'  # before LoggerHook, which resets torch's peak each time that it logs

    def __init__(self) -> None:
        self._host = self._device = 0
        self._read_at = 0.0

    def after_any_iter(self, runner: Any, batch_idx: int, outputs: Any, mode: str) -> None:
        if not self._host or time.monotonic() - self._read_at > _HOST_INTERVAL:
            self._host = max(self._host, psutil.Process().memory_info().rss)
            self._read_at = time.monotonic()
        if (device := device_of(runner)).type == 'cuda':
            self._device = max(self._device, torch.cuda.max_memory_allocated(device))

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        if not self._host:
            return
        peaks = {'host': self._host}
        if (device := device_of(runner)).type == 'cuda':
            peaks['device'] = self._device
            torch.cuda.reset_peak_memory_stats(device)
        runner.message_hub.update_info(f'peak_memory/{mode}', peaks)
        sizes = ', '.join(f'{log.amount(size)} on the {where}' for where, size in peaks.items())
        log.info(f'peak memory in {mode}: {sizes}.')
        self._host = self._device = 0
