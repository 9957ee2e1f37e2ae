"""Cuts a collated batch, and brings a batch's results to the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement

from ..errors import UsageError, describe
from ..kernels.memory import as_bytes
from ..lazy.values import LazyList, peek, unguarded
from ..loader import Batch, PackedBatch, sending
from ..loader.batch import Suspended, SuspendedPart
from ..loader.head import PackedSamples
from ..loader.pipeline import paused_of

_COLUMNS = (list, tuple, torch.Tensor, np.ndarray, PackedBatch)


def _holds_views(value: Any) -> bool:
    """Whether a batch's items are test-time views, each a batch of its own."""
    samples = value.get('data_samples') if isinstance(value, Mapping) else None
    return bool(samples) and isinstance(samples[0], list | tuple)  # type: ignore[index]


def _samples_of(batch: Any) -> Any:
    """The batch's data samples or, if it has none, its first column."""
    if not isinstance(batch, Mapping):
        column = batch[0]
    else:
        column = batch.get('data_samples') or next(iter(batch.values()))
    if isinstance(column, Mapping):  # such as inputs of several kinds
        return _samples_of(column)
    return column[0] if _holds_views(batch) else column


def still_paused(batch: Any) -> Suspended | None:
    """What a batch waits for, if its samples can go on a part at a time."""
    inputs = peek(batch, 'inputs') if isinstance(batch, Batch) else None
    can_be_cut = isinstance(inputs, SuspendedPart) and inputs.suspended.can_be_cut
    return inputs.suspended if can_be_cut else None  # type: ignore[union-attr]


def length_of(batch: Any) -> int:
    """Its number of samples, or 0 for a batch of the user's own that cannot be cut."""
    if (paused := still_paused(batch)) is not None:
        return len(paused.samples)
    if isinstance(batch, Batch):
        if isinstance(packed := peek(batch, 'data_samples'), PackedSamples):
            return len(packed)
        batch = batch.unmade()  # an error of a paused sample is no sign of an odd batch
    try:
        return len(_samples_of(batch)) if isinstance(batch, Mapping | list | tuple) else 0
    except (IndexError, KeyError, RuntimeError, StopIteration, TypeError, ValueError):
        return 0


def name_of(batch: Any, row: int) -> str:
    """Names one of its samples in a message."""
    if (paused := still_paused(batch)) is None:
        sample = _samples_of(batch)[row]
    else:
        content, images = paused.samples[row]
        sent = sending.loads(content, [None] * images)  # type: ignore[list-item]
        waiting = paused_of(sent)
        sample = sent.get('data_samples') if waiting is None else sending.loads(waiting.rest)
    return describe(sample) if hasattr(sample, 'get') else f'item {row} of a batch'


def paused_copy(batch: Batch, piece: Suspended) -> Batch:
    """The batch with ``piece`` in the place of what it waits for."""
    own = batch.copy()
    for key, value in unguarded(batch).items():
        if isinstance(value, SuspendedPart):
            own[key] = SuspendedPart(piece, value.key)
    return own  # type: ignore[return-value]


def part(batch: Any, start: int, stop: int) -> Any:
    """Samples ``start`` to ``stop`` of a collated batch. Those that have paused stay so."""
    total = length_of(batch)

    def cut(column: Any) -> Any:
        if isinstance(column, PackedBatch):
            return column.part(start, stop)
        if isinstance(column, Mapping):
            return {key: cut(value) for key, value in column.items()}
        if not isinstance(column, _COLUMNS) or getattr(column, 'ndim', 1) == 0:
            return column
        if len(column) == total:
            return column[start:stop]
        if isinstance(column, list | tuple) and all(isinstance(one, _COLUMNS) for one in column):
            return list(map(cut, column))  # they are views, each with all the samples
        raise UsageError(
            'A batch does not fit in memory, and cannot be split, since one of its values has '
            f'{len(column)} items and another has {total}. Lower batch_size.'
        )

    if isinstance(batch, Batch):
        if (paused := still_paused(batch)) is not None:
            own = Batch(cut(unguarded(paused_copy(batch, paused.part(start, stop)))))
        else:
            own = Batch(part(batch.unmade(), start, stop))
            inputs = peek(own, 'inputs')
            if isinstance(inputs, list) and any(isinstance(one, PackedBatch) for one in inputs):
                own['inputs'] = LazyList(inputs)
        own.key = batch.key
        return own
    if _holds_views(batch):
        return {key: [cut(view) for view in views] for key, views in batch.items()}
    return cut(batch) if isinstance(batch, Mapping) else [cut(column) for column in batch]


def _on_device(element: Any) -> Iterator[tuple[BaseDataElement, str, torch.Tensor]]:
    if isinstance(element, BaseDataElement):
        for key, value in element.items():
            if isinstance(value, torch.Tensor):
                if value.device.type != 'cpu':
                    yield element, key, value
            else:
                yield from _on_device(value)


def to_host(outputs: list) -> None:
    """Move the tensors of data samples to the host in one copy. Stock makes two per sample."""
    # Widest first, so that each tensor starts at a multiple of its item size.
    found = sorted((x for one in outputs for x in _on_device(one)), key=lambda x: -x[2].itemsize)
    if not found:
        return
    flat = [as_bytes(tensor) for _, _, tensor in found]
    pieces = torch.cat(flat).cpu().split([len(piece) for piece in flat])
    for (element, key, tensor), piece in zip(found, pieces, strict=True):
        # A copy each: a metric that kept one view would keep, and pickle, the whole batch.
        setattr(element, key, piece.view(tensor.dtype).view(tensor.shape).clone())
