"""Data samples as columns, an array or a list for each field, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmpretrain.structures import DataSample, MultiTaskDataSample

from ..compat import openmmlab, pytorch
from ..kernels import upload
from ..loader.fetch import send_as_bytes


class _Vectors(NamedTuple):
    """One-dimensional tensors of one dtype, end to end."""

    flat: np.ndarray
    lengths: list[int]

    def values(self) -> Sequence[torch.Tensor]:
        return pytorch.split_untracked(torch.from_numpy(self.flat), self.lengths)


class _Stacked(NamedTuple):
    """Arrays or tensors of one shape and dtype."""

    array: np.ndarray
    tensors: bool

    def values(self) -> Sequence[Any]:
        return torch.from_numpy(self.array).unbind() if self.tensors else list(self.array)


class Columns(NamedTuple):
    """Samples of one class that have the same fields. It unpickles as a few objects."""

    cls: type
    length: int
    fields: dict[str, Any]
    metainfo: dict[str, Any]

    def values(self) -> list:
        """The samples."""
        fields, metainfo = (
            {key: from_columns(column) for key, column in group.items()}
            for group in (self.fields, self.metainfo)
        )
        return openmmlab.new_samples(self.cls, fields, metainfo, self.length)


class _NoColumnError(Exception):
    """Tensors that fit no column. Left in a list, each would travel as a file of its own."""


def to_columns(samples: list) -> Columns | list:
    """Unlike samples stay a list."""
    first = samples[0]
    if type(first) not in (DataSample, MultiTaskDataSample):
        return samples
    states, names = [vars(sample) for sample in samples], openmmlab.field_names(first)
    alike = all(type(s) is type(first) and openmmlab.field_names(s) == names for s in samples)
    if not alike or any(len(state) != len(names[0]) + len(names[1]) + 2 for state in states):
        return samples
    try:
        fields, metainfo = (
            {key: _column([state[key] for state in states]) for key in states[0] if key in group}
            for group in names
        )
    except _NoColumnError:
        return samples
    return Columns(type(first), len(samples), fields, metainfo)


def for_sending(samples: list) -> Any:
    """Columns if they can be, and else one string of bytes."""
    columns = to_columns(samples)
    return send_as_bytes(samples) if isinstance(columns, list) else columns


def from_columns(column: Any) -> Any:
    return column if isinstance(column, list) else column.values()


def _column(values: list) -> Any:
    first, kinds = values[0], set(map(type, values))
    if kinds == {DataSample}:
        return to_columns(values)
    if kinds == {np.ndarray} and first.ndim and len({(v.shape, v.dtype) for v in values}) == 1:
        return _Stacked(np.stack(values), tensors=False)
    if not any(issubclass(kind, torch.Tensor) for kind in kinds):
        return values
    if kinds == {torch.Tensor} and len({(v.ndim, v.dtype) for v in values}) == 1:
        try:
            if first.ndim == 1:
                return _Vectors(torch.cat(values).numpy(), [len(value) for value in values])
            return _Stacked(torch.stack(values).numpy(), tensors=True)
        except (RuntimeError, TypeError):  # unequal shapes, or what NumPy cannot hold
            pass
    raise _NoColumnError


def on_device(samples: Sequence[Any], device: torch.device) -> list | None:
    """What each sample's ``to`` gives, in one upload a field. None if they are not all alike."""
    names = openmmlab.field_names(samples[0])
    if not all(type(one) is DataSample and openmmlab.field_names(one) == names for one in samples):
        return None
    states = list(map(vars, samples))
    fields, metainfo = ({key: [one[key] for one in states] for key in group} for group in names)
    for key, values in fields.items():
        if {type(value) for value in values} != {torch.Tensor}:
            fields[key] = [value.to(device) if hasattr(value, 'to') else value for value in values]
        elif any(value.device != device for value in values):
            if len({(value.shape, value.dtype, value.device) for value in values}) > 1:
                return None
            fields[key] = list(upload(torch.stack(values), device).unbind())
    return openmmlab.new_samples(DataSample, fields, metainfo, len(samples))


def set_columns(
    samples: Sequence[Any], fields: Mapping[str, Sequence], metainfo: Mapping[str, Sequence]
) -> None:
    """Give sample ``i`` item ``i`` of every column, as ``set_field`` would but much sooner."""
    states = [vars(sample) for sample in samples]
    for key, column in (*fields.items(), *metainfo.items()):
        for state, value in zip(states, column, strict=True):
            state[key] = value
    new_fields, new_metainfo = set(fields), set(metainfo) - openmmlab.field_names(samples[0])[0]
    for field_names, meta_names in map(openmmlab.field_names, samples):
        field_names |= new_fields
        meta_names |= new_metainfo
