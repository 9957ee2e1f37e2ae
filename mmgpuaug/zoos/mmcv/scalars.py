"""NumPy's functions for one value, with the same results and draws, sooner.

On a single number, NumPy's checks cost more than all of a step's ops.
"""

from __future__ import annotations

import bisect
import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

_NAMES = frozenset({str, type(None)})
_NUMBERS = (int, float)


def choice(options: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    """NumPy keeps the stream of its global generator the same in every release."""
    if type(options) is type(p) is list and size is None and _NAMES.issuperset(map(type, options)):
        array, bounds = _checked(tuple(options), tuple(p))
        return array[bisect.bisect_right(bounds, np.random.random_sample())]
    few = type(size) is int and 0 < size <= 4 and replace and p is None
    if few and type(options) is np.ndarray and options.ndim == 1:
        return options[[np.random.randint(len(options)) for _ in range(size)]]
    return np.random.choice(options, size, replace, p)


def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    are_numbers = size is None and isinstance(low, _NUMBERS) and isinstance(high, _NUMBERS)
    if are_numbers and math.isfinite(span := float(high) - float(low)):
        return float(low) + span * np.random.random_sample()
    return np.random.uniform(low, high, size)


def clip(value: Any, *bounds: Any, **options: Any) -> Any:
    if type(value) is float and len(bounds) == 2 and not options:
        low, high = bounds
        if type(low) in _NUMBERS and type(high) in _NUMBERS:
            return np.float64(min(max(value, low), high))
    return np.clip(value, *bounds, **options)


@functools.lru_cache(64)
def _checked(options: tuple, p: tuple) -> tuple[np.ndarray, list[float]]:
    np.random.RandomState(0).choice(options, p=p)  # raises NumPy's own errors
    bounds = np.cumsum(p, dtype=np.float64)
    return np.array(options), (bounds / bounds[-1]).tolist()


QUICK_NAMES = frozenset({'choice', 'uniform', 'clip'})
_RANDOM = SimpleNamespace(**{**vars(np.random), 'choice': choice, 'uniform': uniform})
QUICK_NUMPY = SimpleNamespace(**{**vars(np), 'random': _RANDOM, 'clip': clip})
