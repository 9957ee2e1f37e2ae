"""The private names of torch that we need, and workarounds for its faults, with causes."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.context
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

collate_tensors = collate_tensor_fn  # what ``default_collate`` does with tensors


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give ``owner`` another ``name`` for the block, where upstream has no argument for it."""
    # A class's own entry, since reading a static method from it gives a plain function.
    before = vars(owner)[name] if name in vars(owner) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def drop_idle_worker_options(loader: dict) -> None:
    """Drop the options that need workers: train.py adds ``persistent_workers`` regardless."""
    if not loader.get('num_workers'):
        for key in ('persistent_workers', 'prefetch_factor', 'multiprocessing_context', 'timeout'):
            loader.pop(key, None)


def sampler_of(loader: DataLoader) -> Any:
    """What orders its samples. Given a batch sampler, a loader's own ``sampler`` is not used."""
    return getattr(loader.batch_sampler, 'sampler', loader.sampler)


def on_cuda_start(call: Callable[[Callable[[], None]], Any]) -> None:
    """In a worker, put ``call`` in place of CUDA's start-up, which every real use of CUDA calls.

    It is given that start-up.
    """
    torch.cuda._lazy_init = functools.partial(call, torch.cuda._lazy_init)


def write_count(tensor: torch.Tensor) -> int:
    """It goes up with every write to the tensor."""
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def teach_default_collate(kind: type, collate: Callable) -> None:
    """torch documents this table for new types, but exports it only from a private module."""
    default_collate_fn_map[kind] = collate


@contextlib.contextmanager
def collating_tensors_by(collate: Callable) -> Iterator[None]:
    """For the block, unless the user has put a function of their own in that table.

    torch goes by the type of a batch's first element, so an entry for a subclass is not enough.
    """
    is_free = default_collate_fn_map[torch.Tensor] is collate_tensor_fn
    if is_free:
        default_collate_fn_map[torch.Tensor] = collate
    try:
        yield
    finally:
        if is_free:
            default_collate_fn_map[torch.Tensor] = collate_tensor_fn


def show_worker_its_dataset(unwrap: Callable[[Any], Any]) -> None:
    """Users' code expects its own dataset from ``get_worker_info()``, not our wrapper of it."""
    info: Any = torch.utils.data.get_worker_info()
    object.__setattr__(info, 'dataset', unwrap(info.dataset))  # it is frozen


def stop_workers(iterator: Any) -> bool:
    """End the workers of a DataLoader's iterator now. Returns whether all have gone."""
    if hasattr(iterator, '_shutdown_workers'):
        iterator._shutdown_workers()
    return not any(worker.is_alive() for worker in getattr(iterator, '_workers', ()))


def reconfigure_loader(loader: DataLoader, **options: Any) -> None:
    """Set options, and restart the workers.

    DataLoader forbids setting some of them, only because an iterator may hold the old ones.
    """
    vars(loader).update(options, _iterator=None)


def kept_workers(loader: DataLoader) -> Any:
    """A loader's persistent workers. Hooks clear that place to restart them."""
    return loader._iterator


def keep_workers(loader: DataLoader, workers: Any) -> None:
    loader._iterator = workers


class KeptWorkers:
    """Base of what stands in a loader where torch's iterator does, which hooks may shut down."""

    def dismiss(self) -> None:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        self.dismiss()


def is_pickling_for_a_worker() -> bool:
    """Whether this pickle goes to a process that is being spawned. A deep copy's does not."""
    return multiprocessing.context.get_spawning_popen() is not None


def wrapped_datasets(dataset: Any) -> list[Any]:
    """Those right inside a wrapper. It may forward attribute lookups, so only its own count."""
    members = getattr(dataset, '__dict__', {})
    several = members.get('datasets')
    several = several if isinstance(several, list | tuple) else ()
    return [d for d in (*several, members.get('dataset'), members.get('_dataset')) if d is not None]


def forward_hooks(module: torch.nn.Module) -> list[Callable]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def split_untracked(flat: torch.Tensor, lengths: Sequence[int]) -> Sequence[torch.Tensor]:
    """Views that autograd does not track, which takes a third off their cost."""
    return flat.unsafe_split_with_sizes(lengths)
