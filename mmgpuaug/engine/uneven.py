"""Unequal shares of the global batch, for unequal GPUs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_dist_info
from mmengine.hooks import Hook

from ..errors import UsageError


class UnevenBatchSampler:
    """Cuts the order that one process would use into global batches, and takes this rank's share.

    No sample is repeated to fill the last batch. It is shared in proportion, and if it has fewer
    samples than there are ranks, it takes some from the batch before it.
    """

    def __init__(
        self, sampler: Any, batch_size: int, shares: Sequence[int], drop_last: bool = False
    ) -> None:
        self.rank, ranks = get_dist_info()
        if len(shares) != ranks:
            raise UsageError(
                f'gpuaug.batch_alloc={list(shares)} is for {len(shares)} ranks, and this run has '
                f'{ranks}. Give one share per rank, or start it with tools/dist_train.sh.'
            )
        if type(sampler) not in (DefaultSampler, InfiniteSampler):
            raise UsageError(
                'gpuaug.batch_alloc needs DefaultSampler or InfiniteSampler in train_dataloader, '
                f'not {type(sampler).__name__}.'
            )
        samples = len(sampler.dataset)
        vars(sampler).update(rank=0, world_size=1, num_samples=samples, total_size=samples)
        self.sampler, self.shares, self.batch_size = sampler, list(shares), shares[self.rank]
        self.endless = type(sampler) is InfiniteSampler
        self.totals = _global_batches(samples, sum(shares), ranks, drop_last)
        if not self.endless and (not self.totals or self.totals[0] < ranks):
            raise UsageError(f'{samples} samples are too few for gpuaug.batch_alloc={self.shares}.')

    def __len__(self) -> int:
        return max(len(self.totals), 1)

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        for step in itertools.count() if self.endless else range(len(self)):
            counts = self.counts(step)
            batch, start = list(itertools.islice(indices, sum(counts))), sum(counts[: self.rank])
            yield batch[start : start + counts[self.rank]]

    def counts(self, step: int) -> list[int]:
        """The samples that each rank takes of global batch ``step``; always one or more."""
        total = sum(self.shares) if self.endless else self.totals[step % len(self)]
        if total == sum(self.shares):
            return self.shares
        due, counts = (
            np.array(self.shares) * total / sum(self.shares),
            np.ones(len(self.shares), int),
        )
        while counts.sum() < total:
            counts[(due - counts).argmax()] += 1
        return counts.tolist()

    def loss_weight(self, step: int) -> float:
        """Makes DDP's mean over ranks of their mean losses the mean over the global batch."""
        counts = self.counts(step)
        return counts[self.rank] * len(counts) / sum(counts)


def _global_batches(samples: int, size: int, ranks: int, drop_last: bool) -> list[int]:
    totals, rest = [size] * (samples // size), 0 if drop_last else samples % size
    if 0 < rest < ranks and totals:
        both = totals.pop() + rest
        return totals + ([both - ranks, ranks] if both >= 2 * ranks else [both])
    return totals + [rest] * bool(rest)


class LossWeightHook(Hook):
    """Weights this rank's loss by its share. The logged loss stays the rank's plain mean."""

    def __init__(self) -> None:
        self.weight = 1.0

    def before_train(self, runner: Any) -> None:
        loader = getattr(runner.train_loop, 'dataloader', None)
        if not isinstance(getattr(loader, 'batch_sampler', None), UnevenBatchSampler):
            raise UsageError(
                'gpuaug.batch_alloc needs a training loop whose `dataloader` is built from '
                'train_dataloader as it is written, and that must be one dataloader. Remove it.'
            )
        wrapper = runner.optim_wrapper
        for one in wrapper.values() if hasattr(wrapper, 'optim_wrappers') else [wrapper]:
            scale = type(one).scale_loss.__get__(one)
            one.scale_loss = lambda loss, scale=scale: scale(loss) * self.weight

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.weight = runner.train_dataloader.batch_sampler.loss_weight(batch_idx)
