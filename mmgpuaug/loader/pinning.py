"""Registers shared memory with CUDA, so that it uploads as pinned memory does."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

_PORTABLE = 1  # cudaHostRegisterPortable
_TRIED = 4096  # bytes at each end


def register(memory: np.ndarray, device: torch.device, check: bool) -> str:
    """Pin ``memory``. Returns what went wrong, if anything; it is then not pinned.

    Args:
        check: Also write to it, and see that the device reads that back.
    """

    def attempt() -> str:
        code = int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE))
        if code:
            return f'cudaHostRegister gave error {code}'
        try:
            problem = (
                '' if not check or _round_trip(memory, device) else 'an upload came back wrong'
            )
        except RuntimeError as error:
            problem = str(error).partition('\n')[0]
        if problem:
            torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
        return problem

    return _on_own_thread(attempt, device)


def unregister(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


def _round_trip(memory: np.ndarray, device: torch.device) -> bool:
    ends = [torch.from_numpy(end) for end in (memory[:_TRIED], memory[-_TRIED:])]
    for end in ends:
        end.copy_(torch.arange(len(end)) % 251)
    return all(torch.equal(end.to(device, non_blocking=True).cpu(), end) for end in ends)


def _on_own_thread(work: Callable[[], Any], device: torch.device) -> Any:
    """CUDA keeps a failed call's error for its thread, where the next launch would raise it."""
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        return thread.submit(work).result()
