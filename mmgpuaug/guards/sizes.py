"""Estimates the memory that Python objects hold."""

from __future__ import annotations

import collections
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..loader import leaf_datasets
from .survey import some_indices

_PAGE = 4096
_RECORDS = 32  # that stand for a dataset's


def parts(value: Any, depth: int = 6) -> Iterator[Any]:
    """``value``, and each object that it holds in containers and attributes, once."""
    seen, level = {id(value)}, [value]
    for _ in range(depth + 1):
        yield from level
        found = {id(member): member for one in level for member in _members(one)}
        level = [member for key, member in found.items() if key not in seen]
        seen.update(found)


def _members(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | collections.deque):
        return value
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    if is_code or isinstance(value, torch.Tensor | np.ndarray):
        return ()
    return getattr(value, '__dict__', {}).values()


def unserialised_bytes(dataset: Any) -> int:
    """What a worker ends up copying of records that are Python objects (``serialize_data=False``).

    Reading an object changes its reference count, and so copies the page that it starts on.
    """
    total = 0.0
    for leaf in leaf_datasets(dataset):
        records = vars(leaf).get('data_list')
        if isinstance(records, list) and records:
            sample = [records[index] for index in some_indices(records, _RECORDS)]
            size = sum(min(sys.getsizeof(part), _PAGE) for part in parts(sample))
            total += size * len(records) / len(sample)
    return int(total)
