"""Hazards of forked workers: networks in transforms, CUDA, and the parent's heap."""

from __future__ import annotations

import gc
import inspect
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mmcv
import torch
from mmengine.dist import get_rank
from mmengine.runner import set_random_seed
from mmpretrain.datasets import PackInputs
from torch import nn

from .. import compat
from ..errors import CudaInWorkerError
from ..feed import FeedLoader, pipelines_of
from ..feed.cuda_use import users_steps
from ..feed.pipeline import is_trusted
from ..files import LoadImageFromFile
from ..networks.network import FrozenNetwork
from ..transforms import TWINS

WORKING_CONFIG = """\
    custom_imports = dict(imports=['mmgpuaug'])
    runner_type = 'GpuAugRunner'
    # in the pipeline, round that step
    dict(type='RunInPreprocessor', transforms=[dict(type='MyStep')])"""


def worker_steps(loader: Any) -> Iterator[Any]:
    """Every transform that a loader's workers run, with those inside containers."""
    ours = isinstance(loader, FeedLoader)
    return _walk(loader.worker_steps() if ours else pipelines_of(loader.dataset))


def _walk(step: Any) -> Iterator[Any]:
    inner = getattr(step, 'subroutines', None) or getattr(step, 'transforms', None)
    if isinstance(step, list | tuple):
        for item in step:
            yield from _walk(item)
    elif inner is not None and not isinstance(step, nn.Module):
        yield from _walk(inner)
    else:
        yield step


def holds_no_state(dataset: Any) -> bool:
    """Whether a restarted worker loses nothing. Another's generator would repeat its draws."""
    known = (*TWINS, *TWINS.values(), LoadImageFromFile, mmcv.LoadImageFromFile, PackInputs)
    return is_trusted(dataset) and all(type(s) in known for s in _walk(pipelines_of(dataset)))


def step_name(step: Any) -> str:
    return getattr(step, '__name__', type(step).__name__)


def held_network(value: Any, depth: int = 4) -> nn.Module | None:
    """A network that ``value`` holds. torchvision's and kornia's transforms are not networks."""
    if isinstance(value, FrozenNetwork):
        return value.module
    if isinstance(value, nn.Module):
        library = type(value).__module__.startswith(('torchvision.transforms', 'kornia.'))
        return None if library and next(value.parameters(), None) is None else value
    if depth == 0 or inspect.ismodule(value) or inspect.isclass(value):
        return None
    if isinstance(value, Mapping):
        members = list(value.values())
    elif isinstance(value, list | tuple):
        members = list(value)
    else:
        members = [*getattr(value, '__dict__', {}).values(), getattr(value, '__self__', None)]
    found = (held_network(member, depth - 1) for member in members[:100] if member is not None)
    return next((network for network in found if network is not None), None)


@dataclass
class WorkerInit:
    """Runs in each new worker, round the loader's own ``worker_init_fn``.

    Attributes:
        reseed: For workers that were meant to persist. mmengine gives a restarted worker the seed
            that it had before, which would repeat its draws every epoch.
    """

    original: Callable[[int], None] | None
    reseed: bool = False

    def __call__(self, worker_id: int) -> None:
        # A collection writes to every object that it visits, and so copies the parent's pages.
        gc.freeze()
        if type(multiprocessing.current_process()).__name__ == 'ForkProcess' or (
            type(multiprocessing.current_process()).__name__ == 'Process'
            and multiprocessing.get_start_method() == 'fork'
        ):
            compat.on_cuda_start(_explain_cuda)
        if self.original is not None:
            self.original(worker_id)
        worker = torch.utils.data.get_worker_info()
        if self.reseed and worker is not None:
            set_random_seed((worker.seed + (get_rank() << 16)) % (1 << 32))


def _explain_cuda(start: Callable[[], None]) -> None:
    try:
        start()
    except (RuntimeError, AssertionError) as error:
        dataset = getattr(torch.utils.data.get_worker_info(), 'dataset', None)
        steps = [step for step in _walk(pipelines_of(dataset)) if users_steps(step)]
        names = ' or '.join(dict.fromkeys(map(step_name, steps)))
        culprit = f'The transform {names}, or the dataset,' if names else 'The dataset'
        raise CudaInWorkerError(
            f'{culprit} uses CUDA in a forked dataloader worker, where CUDA cannot start. Move '
            f'that work to the training process with this config:\n{WORKING_CONFIG}'
        ) from error
