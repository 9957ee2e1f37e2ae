"""The buffer in which a worker hands a batch to the main process."""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch

_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later; older kernels refuse it, which does no harm
_libc = ctypes.CDLL(None) if sys.platform == 'linux' else None


def shared_buffer(size: int) -> torch.Tensor:
    """Shared bytes, as ``default_collate`` makes them, with their pages mapped in one call."""
    data = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
    if _libc is not None:
        slack = data.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(data.data_ptr() - slack), ctypes.c_size_t(size + slack)
        _libc.madvise(start, length, _MADV_POPULATE_WRITE)
    return data
