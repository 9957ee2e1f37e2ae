"""Takes a resumed, iteration-based run to its place in the data, without loading anything.

Stock loads every earlier batch and throws it away. Our draws follow from the iteration, so only
the sampler has to be moved on.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..compat import pytorch
from ..loader import Loader

# Samplers whose order follows from the seed and the epoch alone, and whose length is exact.
_STATELESS = {
    ('mmengine', 'DefaultSampler'),
    ('torch', 'BatchSampler'),
    ('mmdet', 'AspectRatioBatchSampler'),
}


def place_after(loader: Loader, iterations: int) -> tuple[int, Iterator]:
    """The number of the pass that the loop has come to, and the rest of that pass's indices."""
    sampler: Any = loader.batch_sampler
    order = pytorch.sampler_of(loader)
    epoch, left = 0, iterations
    if _is_stateless(sampler) and _is_stateless(sampler.sampler) and len(sampler):
        epoch, left = divmod(iterations, len(sampler))
    while True:
        if epoch and hasattr(order, 'set_epoch'):  # as the loop does between passes
            order.set_epoch(epoch)
        batches = iter(sampler)
        passed = sum(1 for _ in islice(batches, left))
        if passed in (left, 0):  # the loop itself fails on a sampler that is empty
            return epoch, batches
        epoch, left = epoch + 1, left - passed


def _is_stateless(sampler: Any) -> bool:
    return (type(sampler).__module__.partition('.')[0], type(sampler).__name__) in _STATELESS
