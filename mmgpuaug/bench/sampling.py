"""Samplers that make a run of any length from a dataset of any size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from mmengine.registry import DATA_SAMPLERS, FUNCTIONS
from torch.utils.data import BatchSampler, Sampler


@DATA_SAMPLERS.register_module()
class BenchSampler(Sampler):
    """Gives a fixed choice of samples once in epoch 0, and over and over in later epochs.

    Args:
        dataset: If it is smaller than ``samples``, the choice repeats it.
        samples: How many to choose.
        length: The length of a later epoch; by default, ``samples``.
        seed: The Runner passes one. It is ignored, so that every route gets the same samples.
    """

    def __init__(
        self, dataset: Sized, samples: int, length: int | None = None, seed: int | None = None
    ) -> None:
        order = np.random.default_rng(0).permutation(len(dataset))
        self.chosen: list[int] = np.resize(order, samples).tolist()
        self.length, self.epoch = length or samples, 0

    def __iter__(self) -> Iterator[int]:
        count = self.length if self.epoch else len(self.chosen)
        return itertools.islice(itertools.cycle(self.chosen), count)

    def __len__(self) -> int:
        return self.length

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


@DATA_SAMPLERS.register_module()
class BenchEmptyBatches(BatchSampler):
    """Turns a loop as often as its sampler's batches would, and loads nothing."""

    def __iter__(self) -> Iterator[list[int]]:
        return ([] for _ in super().__iter__())


@FUNCTIONS.register_module()
def bench_empty_collate(samples: list) -> dict:
    return {}


def batches_of(batch_size: int, count: int) -> dict[str, Any]:
    """The changes that make a dataloader give the same ``count`` batches on every pass."""
    sampler = dict(type='BenchSampler', samples=batch_size * count)
    return dict(batch_size=batch_size, sampler=sampler, batch_sampler=None, pin_memory=False)
