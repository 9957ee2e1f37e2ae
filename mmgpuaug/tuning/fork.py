"""Hazards of forked workers: networks in transforms, CUDA, and the parent's heap."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import pytorch
from ..errors import CudaInWorkerError, type_name
from ..files.tensors import keep_tensors_out_of_shm
from ..lazy import adapter_for, steps_in, unpaused_in
from ..loader import Loader
from ..loader.cuda_use import users_steps
from ..loader.datasets import is_trusted, steps_of
from ..networks.network import FrozenNetwork
from ..plan.randomness import seed_globals
from . import ranks
from .sizes import members

_MOST_MEMBERS = 100  # of one container, that are searched for a network
WORKING_CONFIG = """\
    custom_imports = dict(imports=['mmgpuaug'])
    runner_type = 'GpuAugRunner'
    # in the pipeline, round that step
    dict(type='RunInPreprocessor', transforms=[dict(type='MyStep')])"""


def is_in_config(loader: Any) -> bool:
    """Whether a config has made it, so that messages name the config's keys."""
    return not isinstance(loader, Loader) or loader.options.in_config


def worker_steps(loader: Any) -> list[Any]:
    """The transforms that a loader's workers run, but for those that only hold others."""
    away = [*loader.pausing_steps(), *loader.cuda_steps()] if isinstance(loader, Loader) else []
    theirs = set(map(id, steps_in(away)))
    own = (step for step in steps_of(loader.dataset) if id(step) not in theirs)
    return [step for step in own if len(list(steps_in([step]))) == 1]


def holds_no_state(dataset: Any) -> bool:
    """Whether a restarted worker loses nothing. Another's generator would repeat its draws."""
    adapters = map(adapter_for, unpaused_in(steps_of(dataset)))
    return is_trusted(dataset) and all(one and not one.keeps_state for one in adapters)


def held_network(value: Any, depth: int = 4) -> nn.Module | None:
    """A network that ``value`` holds. torchvision's and kornia's transforms are not networks."""
    kind = type(value)
    if issubclass(kind, FrozenNetwork):
        return value.module
    if issubclass(kind, nn.Module):
        library = kind.__module__.startswith(('torchvision.transforms', 'kornia.'))
        return None if library and next(value.parameters(), None) is None else value
    if depth == 0:
        return None
    inside = [value.__self__] if kind is types.MethodType else members(value)
    found = (held_network(one, depth - 1) for one in itertools.islice(inside, _MOST_MEMBERS))
    return next((network for network in found if network is not None), None)


@dataclass
class WorkerInit:
    """Runs in each new worker, round the loader's own ``worker_init_fn``.

    Attributes:
        reseed: For workers that were meant to persist. mmengine gives a restarted worker the seed
            that it had before, which would repeat its draws every epoch.
        avoids_shm: For batches that /dev/shm has no room for.
        in_config: See ``LoaderOptions``.
    """

    original: Callable[[int], None] | None
    reseed: bool = False
    avoids_shm: bool = False
    in_config: bool = True

    def __call__(self, worker_id: int) -> None:
        # A collection writes to every object that it visits, and so copies the parent's pages.
        gc.freeze()
        if _was_forked():
            pytorch.on_cuda_start(partial(_explain_cuda, self.in_config))
        if self.original is not None:
            self.original(worker_id)
        if self.avoids_shm:
            torch.multiprocessing.set_sharing_strategy('file_descriptor')
            keep_tensors_out_of_shm()
        worker = torch.utils.data.get_worker_info()
        if self.reseed and worker is not None:
            seed_globals(worker.seed + (ranks.rank() << 16))


def _was_forked() -> bool:
    """A process has the class of its context, or a plain one that takes the default method."""
    kind = type(multiprocessing.current_process()).__name__
    by_default = kind == 'Process' and multiprocessing.get_start_method() == 'fork'
    return kind == 'ForkProcess' or by_default


def _explain_cuda(in_config: bool, start: Callable[[], None]) -> None:
    try:
        start()
    except (RuntimeError, AssertionError) as error:
        dataset = getattr(torch.utils.data.get_worker_info(), 'dataset', None)
        steps = [step for step in steps_of(dataset) if step in users_steps(step)]
        names = ' or '.join(dict.fromkeys(map(type_name, steps)))
        culprit = f'The transform {names}, or the dataset,' if names else 'The dataset'
        mend = (
            f'Move that work to the training process with this config:\n{WORKING_CONFIG}'
            if in_config
            else "Set multiprocessing_context='spawn', or num_workers=0."
        )
        raise CudaInWorkerError(
            f'{culprit} uses CUDA in a forked dataloader worker, where CUDA cannot start. {mend}'
        ) from error
