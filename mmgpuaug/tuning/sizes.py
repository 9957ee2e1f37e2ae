"""Looks into the user's objects without running their code, and estimates their memory.

To list a mapping of theirs, or to ask a proxy for an attribute, may open a file or a connection.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import types
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch

from ..loader import leaf_datasets

_PAGE = 4096
_RECORDS = 32  # that stand for a dataset's
_SCALARS = (float, int, str)
_CONTAINERS = (list, tuple, set, collections.deque)
_OPAQUE = (types.ModuleType, types.FunctionType, type, torch.Tensor, np.ndarray)


def some_indices(dataset: Sized, count: int) -> list[int]:
    length = len(dataset)
    return np.random.default_rng(0).choice(length, min(count, length), replace=False).tolist()


def parts(value: Any, depth: int = 6) -> Iterator[Any]:
    """``value``, and each object that it holds in containers and attributes, once."""
    seen, level = {id(value)}, [value]
    for _ in range(depth + 1):
        yield from level
        found = {id(member): member for one in level for member in members(one)}
        level = [member for key, member in found.items() if key not in seen]
        seen.update(found)


def members(value: Any) -> Iterable[Any]:
    """The items of a built-in container, or the attributes of any other object."""
    kind = type(value)  # ``isinstance`` would ask a proxy for its ``__class__``
    if kind in _SCALARS:  # most of a large record, so they are passed over first
        return ()
    if issubclass(kind, dict):
        return dict.values(value)
    for container in _CONTAINERS:
        if issubclass(kind, container):
            return container.__iter__(value)
    if not issubclass(kind, _OPAQUE):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(value, '__dict__').values()
    return ()


def unserialised_bytes(dataset: Any) -> int:
    """What a worker ends up copying of records that are Python objects (``serialize_data=False``).

    Reading an object changes its reference count, and so copies the page that it starts on.
    """
    total = 0.0
    for leaf in leaf_datasets(dataset):
        records = vars(leaf).get('data_list')
        if type(records) is list and records:
            sample = [records[index] for index in some_indices(records, _RECORDS)]
            size = sum(min(sys.getsizeof(part), _PAGE) for part in parts(sample))
            total += size * len(records) / len(sample)
    return int(total)
