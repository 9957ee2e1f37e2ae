"""Tensors that pass between processes and take no room in /dev/shm."""

from __future__ import annotations

import os

import torch

from ..compat import workers
from .shared import HAS_SHARED_FILES, SharedFile


def shared_bytes(size: int) -> torch.Tensor:
    """Zeros that a forked or spawned worker shares, and that leave a worker with no copy."""
    if not (HAS_SHARED_FILES and size):
        return torch.zeros(size, dtype=torch.uint8).share_memory_()
    return torch.empty(0, dtype=torch.uint8).set_(_new_storage(size))


def keep_tensors_out_of_shm() -> None:
    """In a worker: from now on, the tensors that it collates and sends lie in shared files."""
    if HAS_SHARED_FILES:
        workers.share_storages_from(_new_storage)


def _new_storage(size: int) -> torch.UntypedStorage:
    if not size:  # an empty file cannot be mapped
        return torch.UntypedStorage()
    file = SharedFile.empty()
    os.ftruncate(file.descriptor, size)
    return workers.storage_over(file.descriptor, size)
