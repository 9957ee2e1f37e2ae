"""Takes a resumed, iteration-based run to its place in the data, without loading anything.

Stock loads every earlier batch and throws it away. Our draws follow from the iteration, so only
the sampler has to be moved on.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace
from typing import Any

from ..compat import pytorch
from ..loader import Loader

_BY_ASPECT_RATIO = 'mmdet', 'AspectRatioBatchSampler'


def place_after(loader: Loader, iterations: int) -> tuple[int, Iterator]:
    """The number of the pass that the loop has come to, and the rest of that pass's indices."""
    batches: Any = loader.batch_sampler
    sampler = pytorch.sampler_of(loader)
    epoch, left = 0, iterations
    if _has_even_passes(batches) and len(batches):
        epoch, left = divmod(iterations, len(batches))
    by_size = _kind(batches) == _BY_ASPECT_RATIO
    with pytorch.replaced(batches, 'sampler', _WithSizes(sampler)) if by_size else nullcontext():
        while True:
            if epoch and hasattr(sampler, 'set_epoch'):  # as the loop does between passes
                sampler.set_epoch(epoch)
            rest = iter(batches)
            passed = sum(1 for _ in islice(rest, left))
            if passed in (left, 0):  # the loop itself fails on a sampler that is empty
                return epoch, rest
            epoch, left = epoch + 1, left - passed


def _kind(sampler: Any) -> tuple[str, str]:
    """Its library and the name of its class, for which mmdet need not be imported."""
    return type(sampler).__module__.partition('.')[0], type(sampler).__name__


def _has_even_passes(batches: Any) -> bool:
    """Whether each pass has ``len(batches)`` batches, which follow from its number and the seed."""
    if _kind(batches) == _BY_ASPECT_RATIO:
        is_even = not batches.drop_last  # with that, it drops a full batch in some passes
    else:
        is_even = _kind(batches) == ('torch', 'BatchSampler')
    return is_even and _kind(batches.sampler) == ('mmengine', 'DefaultSampler')


class _WithSizes:
    """Stands for the sampler inside mmdet's ``AspectRatioBatchSampler`` while batches are skipped.

    That asks the sampler's dataset for a whole record, polygons and all, each time that it sees an
    index. Here each image's size is read once.
    """

    def __init__(self, sampler: Any) -> None:
        @functools.cache
        def size_of(index: int) -> dict[str, Any]:
            record = sampler.dataset.get_data_info(index)
            return dict(width=record['width'], height=record['height'])

        self._sampler, self.dataset = sampler, SimpleNamespace(get_data_info=size_of)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sampler)
