"""torch's private names for what a dataloader worker is, and for how its tensors leave it."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import torch
from torch.multiprocessing import reductions
from torch.utils.data._utils import worker


def become_a_worker(dataset: Any) -> None:
    """Let ``get_worker_info()`` say that this process is the only worker of ``dataset``."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    seed = torch.initial_seed()
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)


def shares_by_descriptor() -> bool:
    """Whether a shared tensor is an open file. Under ``'file_system'`` it is a name."""
    return torch.multiprocessing.get_sharing_strategy() == 'file_descriptor'


def storage_over(descriptor: int, size: int) -> torch.UntypedStorage:
    """A file's bytes as shared memory of torch's, which keeps a descriptor of its own."""
    storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]
    storage.is_outside_shm = True
    return storage


def share_storages_from(new: Callable[[int], torch.UntypedStorage]) -> None:
    """In a worker, let ``new`` give the memory that torch would take in /dev/shm.

    torch takes it in ``default_collate``, and when a queue pickles a tensor.
    """

    def reduce_storage(storage: Any) -> tuple:
        private = storage.device.type == 'cpu' and storage.nbytes() and not storage.is_shared()
        if private and shares_by_descriptor():
            storage = new(storage.nbytes()).copy_(storage)
        if not hasattr(storage, 'is_outside_shm'):
            return reductions.reduce_storage(storage)
        descriptor = reduction.DupFd(storage._get_shared_fd())
        return reductions.rebuild_storage_fd, (type(storage), descriptor, storage.nbytes())

    torch.UntypedStorage._new_using_fd_cpu = staticmethod(new)  # type: ignore[assignment]
    reduction.register(torch.UntypedStorage, reduce_storage)
    reduction.register(torch.Tensor, _reduce_tensor)


def _reduce_tensor(tensor: torch.Tensor) -> tuple:
    """A row of a dataset's large tensor goes alone, or each batch would copy all the rows."""
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    if plain and not tensor.is_shared() and tensor.nbytes < tensor.untyped_storage().nbytes():
        tensor = tensor.clone()
    return reductions.reduce_tensor(tensor)
