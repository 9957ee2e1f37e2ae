"""``np.random.choice`` with the same draws, sooner. Its checks cost more than a step's ops."""

from __future__ import annotations

import bisect
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

_NAMES = frozenset({str, type(None)})


def choice(options: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    """NumPy keeps the stream of its global generator the same in every release."""
    if type(options) is type(p) is list and size is None and _NAMES.issuperset(map(type, options)):
        array, bounds = _checked(tuple(options), tuple(p))
        return array[bisect.bisect_right(bounds, np.random.random_sample())]
    few = type(size) is int and 0 < size <= 4 and replace and p is None
    if few and type(options) is np.ndarray and options.ndim == 1:
        return options[[np.random.randint(len(options)) for _ in range(size)]]
    return np.random.choice(options, size, replace, p)


@functools.lru_cache(64)
def _checked(options: tuple, p: tuple) -> tuple[np.ndarray, list[float]]:
    np.random.RandomState(0).choice(options, p=p)  # raises NumPy's own errors
    bounds = np.cumsum(p, dtype=np.float64)
    return np.array(options), (bounds / bounds[-1]).tolist()


QUICK_NUMPY = SimpleNamespace(
    **{**vars(np), 'random': SimpleNamespace(**{**vars(np.random), 'choice': choice})}
)
