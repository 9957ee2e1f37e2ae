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
_LONG, _CHOSEN = 256, 32  # in a container of more items than the first, so many stand for all
_SCALARS = (float, int, str)
_CONTAINERS = (list, tuple, set, collections.deque)
_OPAQUE = (types.ModuleType, types.FunctionType, type, torch.Tensor, np.ndarray)


def some_indices(dataset: Sized, count: int) -> list[int]:
    length = len(dataset)
    return np.random.default_rng(0).choice(length, min(count, length), replace=False).tolist()


def parts(value: Any, depth: int = 6) -> Iterator[tuple[Any, float]]:
    """``value`` and each object that it holds in containers and attributes, once.

    Of a long container, such as COCO's annotations, only a few items are looked at. So each object
    comes with the number of objects that it stands for.
    """
    seen, level = {id(value)}, [(value, 1.0)]
    for _ in range(depth + 1):
        yield from level
        found = {}
        for holder, count in level:
            inside = list(members(holder))
            chosen = inside[:: len(inside) // _CHOSEN] if len(inside) > _LONG else inside
            found.update({id(one): (one, count * len(inside) / len(chosen)) for one in chosen})
        level = [part for key, part in found.items() if key not in seen]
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
            total += sum(count * min(sys.getsizeof(part), _PAGE) for part, count in parts(records))
    return int(total)
