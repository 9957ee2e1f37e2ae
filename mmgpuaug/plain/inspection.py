"""``loader.verify()`` and ``print(loader)``. Both try a few samples on a copy of the loader."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import BatchSampler, SequentialSampler, default_collate

from ..compat import pytorch
from ..errors import UsageError, VerificationError, type_name
from ..lazy.record import format_rows
from ..loader.datasets import fetches_batches
from ..plan import Key, global_seed
from ..plan.randomness import seed_globals
from ..tuning.choice import has_tickets
from ..tuning.probe import batch_size_of
from ..verification.comparison import Comparison
from ..verification.differences import ModelInput
from ..verification.fetched import HOST
from ..verification.report import Report, text_of
from ..verification.snapshots import Snapshots
from .stock import PlainStock, beside_the_images, is_image, snapshot_of
from .structure import leaves, mapped, members_of

if TYPE_CHECKING:
    from .loader import DataLoader

_TRIED_FOR_THE_TABLE = 8
_OUTLIERS = 0.1  # percent of the values at each end, which do not count towards their range


def describe(loader: DataLoader) -> str:
    """What was settled, and where each step ran in the last pass or, before any, in a trial."""
    _settle(loader)
    title = (
        f'mmgpuaug.DataLoader of {type_name(loader.dataset)} on {loader.device}: '
        f'batch_size={batch_size_of(loader)}, num_workers={loader.num_workers}'
    )
    lines = [title, *(f'{option}: {choice}.' for option, choice in sorted(loader.choices.items()))]
    if loader.findings.record.lines:
        rows = loader.rows()
    elif has_tickets(loader):
        trial = _trial(loader, _chosen(loader, _TRIED_FOR_THE_TABLE, 0)[:1], 0)
        with global_seed(0, loader.device):
            list(trial)
        rows = trial.rows()
    elif loader.batch_sampler is None:
        return '\n'.join([*lines, 'With batch_size=None, every step runs as in torch.'])
    else:
        return '\n'.join([*lines, 'Where each step runs is known after the first batch.'])
    return '\n'.join([*lines, format_rows(rows)])


def verify(loader: DataLoader, images: int, seed: int) -> None:
    """See ``DataLoader.verify``."""
    if not isinstance(images, int) or images < 1:
        raise UsageError(f'verify: images={images!r} must be a positive whole number.')
    if not has_tickets(loader):
        raise UsageError(
            'verify fetches each sample again by its index, so it needs a batch_size and a dataset '
            'that is no IterableDataset. Verify the transform on a dataset that has indices.'
        )
    _settle(loader)
    batches, report = _chosen(loader, images, seed), Report(loader.options.key)
    if fetches_batches(loader.dataset):  # which seeds, and so compares, a batch as one sample
        batches = [[index] for batch in batches for index in batch]
    trial = _trial(loader, batches, seed)
    pytorch.reconfigure_loader(trial, num_workers=loader.num_workers)
    mixes = loader.collate_fn is not default_collate
    comparison = _Comparison(trial, PlainStock(trial), report, batches, mixes=mixes, seed=seed)
    try:
        with global_seed(seed, loader.device):
            comparison.run()
    finally:
        trial.close()
    if not report.passes:
        raise VerificationError(f"The loader does not give torch's samples.\n{text_of([report])}")
    print(text_of([report]))


def _settle(loader: DataLoader) -> None:
    loader.settle_device()
    loader.tuner.settle()


def _chosen(loader: DataLoader, images: int, seed: int) -> list[list[Any]]:
    """The sampler's own first batches, from a copy. In order, all would be of one class."""
    batches: Any = loader.batch_sampler
    if isinstance(getattr(batches, 'sampler', batches), Iterator):  # a look would use it up
        dataset: Any = loader.dataset
        batches = BatchSampler(SequentialSampler(dataset), batch_size_of(loader), False)
    batches = copy.copy(batches)
    if hasattr(batches, 'sampler'):
        batches.sampler = copy.copy(batches.sampler)
    sampler = getattr(batches, 'sampler', batches)
    if isinstance(getattr(sampler, 'generator', None), torch.Generator):
        sampler.generator = torch.Generator(sampler.generator.device).manual_seed(seed)
    if type(sampler) is SequentialSampler and sampler is not batches:
        total = len(sampler)
        order = np.random.default_rng(seed).choice(total, min(total, images), replace=False)
        batches.sampler, batches.drop_last = order.tolist(), False
    with global_seed(seed, HOST):
        own = (list(one)[:images] for one in batches)
        first = next(own, [])
        return [first, *itertools.islice(own, (images - 1) // len(first))] if first else []


def _trial(loader: DataLoader, batches: list[list[Any]], seed: int) -> DataLoader:
    """It has no workers, shares the loader's caches and choices, and logs no table."""
    trial, collate = copy.copy(loader), loader.collate_fn
    pytorch.reconfigure_loader(
        trial,
        batch_sampler=batches,
        collate_fn=collate if collate is default_collate else _Seeded(collate, seed),
        worker_init_fn=loader.worker_init_fn,
        generator=torch.Generator().manual_seed(seed),
        num_workers=0,
        announce=lambda: None,
    )
    trial.cache, trial.choices = loader.cache, loader.choices
    trial.routing.device_kinds = loader.routing.device_kinds
    return trial


class _Seeded:
    """A collate function that draws, as Mixup does, then draws alike for both batches."""

    def __init__(self, collate: Callable, seed: int) -> None:
        self.collate, self.seed, self.__name__ = collate, seed, type_name(collate)

    def __call__(self, samples: list) -> Any:
        seed_globals(self.seed)
        return self.collate(samples)


@dataclass
class _Comparison(Comparison):
    seed: int = 0
    keeps_worker = False  # a pass then takes its seed from the generator, as with no worker

    def first_key(self, loader: DataLoader) -> Key:
        return loader.first_key()

    def second_loader(self) -> tuple[DataLoader, Snapshots]:
        first: Any = self.loader
        return _trial(first, self.batches, self.seed), Snapshots(1, snapshot_of)

    def model_inputs(self, batch: Any, key: Key, count: int) -> list[list[ModelInput]]:
        batch = mapped(_as_tensor, batch)
        return [_views(_part_of(batch, row, count)) for row in range(count)]


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, Image.Image) and leaf.mode in ('RGB', 'L'):
        return torch.from_numpy(np.atleast_3d(np.array(leaf))).permute(2, 0, 1)
    if isinstance(leaf, Image.Image):
        return np.array(leaf)
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


def _grey_level(images: torch.Tensor) -> float:
    """Nothing says how they were normalised, so their widest channel is taken for 255 levels."""
    if not images.is_floating_point():
        return 1.0
    channels = images.float().movedim(-3, 0).flatten(1).nan_to_num(0, 0, 0).numpy()
    low, high = np.percentile(channels, [_OUTLIERS, 100 - _OUTLIERS], axis=1)
    return min(float((high - low).max()) / 255, 1.0) or 1 / 255


def _part_of(value: Any, row: int, count: int) -> Any:
    """One sample's part of a batch. What cannot be told apart is part of every sample."""
    if isinstance(value, torch.Tensor):
        is_stack = value.shape[:1] == (count,) and type(value) is torch.Tensor
        return value[row] if is_stack and (value.ndim > 3 or not is_image(value)) else value
    members = members_of(value)
    if members is None:
        return value
    kinds = {(type(one), getattr(one, 'ndim', 0)) for one in members.values()}
    is_listed = isinstance(value, list | tuple) and len(value) == count and len(kinds) == 1
    if is_listed and kinds != {(torch.Tensor, 4)}:  # those are views
        return {'type': type(value).__name__, 'each': value[row]}
    parts = {key: _part_of(member, row, count) for key, member in members.items()}
    return {'type': type(value).__name__, **parts}


def _views(sample: Any) -> list[ModelInput]:
    """One for each image. A sample that has none is compared all the same."""
    images = list(filter(is_image, leaves(sample))) or [torch.zeros(1, 1, 1)]
    rest = beside_the_images(sample)
    return [ModelInput(one, rest, view, _grey_level(one)) for view, one in enumerate(images)]
