"""Values that are made when they are first read, and the dict that makes them.

No stand-in for an array survives OpenCV or ``torch.from_numpy``. So code that we do not know never
meets one: it gets a LazyDict, which gives it the real thing.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Lazy:
    """A value that is not made yet. Once made it is kept, so shallow copies of a dict share it."""

    made: Any = None

    def make(self) -> Any:
        raise NotImplementedError

    def value(self) -> Any:
        if self.made is None:
            self.made = self.make()
        return self.made

    def __deepcopy__(self, memo: dict) -> Any:
        return copy.copy(self) if self.made is None else copy.deepcopy(self.made, memo)


class LazyList(Lazy):
    """A list of which some items may be lazy, such as the views of an image."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def make(self) -> list:
        return list(map(real, self.items))

    def __deepcopy__(self, memo: dict) -> Any:
        if self.made is not None:
            return copy.deepcopy(self.made, memo)
        return LazyList(copy.deepcopy(self.items, memo))


def real(value: Any) -> Any:
    """The value, made now if it is lazy."""
    return value.value() if isinstance(value, Lazy) else value


def peek(results: dict, key: Any) -> Any:
    """The value under ``key``, or None. One that nobody has read stays lazy."""
    value = dict.get(results, key)
    return value.made if isinstance(value, Lazy) and value.made is not None else value


def unguarded(results: dict) -> dict:
    """A plain dict of the same items, lazy ones included. It is for our own code alone."""
    return {
        key: value.made if isinstance(value, Lazy) and value.made is not None else value
        for key, value in dict.items(results)
    }


class LazyDict(dict):
    """A dict that makes a lazy value for whoever reads it. Copying it makes nothing.

    Attributes:
        read: If it is set, it collects the keys that are read, from copies too.
    """

    read: set | None = None

    def __getitem__(self, key: Any) -> Any:
        if self.read is not None:
            self.read.add(key)
        value = dict.__getitem__(self, key)
        if isinstance(value, Lazy):
            value = self[key] = value.value()
        return value

    def __iter__(self) -> Iterator:
        # Only then do ``**`` and ``dict()`` read a dict through its ``__getitem__``.
        return dict.__iter__(self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if self.read is not None:
            self.read.add(key)
        return real(dict.pop(self, key, *default))

    def popitem(self) -> tuple:
        key, value = dict.popitem(self)
        return key, real(value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        dict.setdefault(self, key, default)
        return self[key]

    def items(self) -> Any:
        return dict.items(self._made())

    def values(self) -> Any:
        return dict.values(self._made())

    def copy(self) -> LazyDict:
        copied = type(self)(dict.items(self))
        vars(copied).update(vars(self))
        return copied

    __copy__ = copy

    def __deepcopy__(self, memo: dict) -> LazyDict:
        copied = memo[id(self)] = self.copy()
        for key, value in dict.items(self):
            kind = type(value)  # most are numbers, text and sizes, which need no copy
            if not (kind in _SCALARS or (kind is tuple and _SCALARS.issuperset(map(type, value)))):
                copied[key] = copy.deepcopy(value, memo)
        return copied

    def __or__(self, other: Any) -> LazyDict:
        joined = self.copy()
        joined.update(other)
        return joined

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and dict(self) == dict(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)

    def _made(self) -> LazyDict:
        for key in self:
            self[key]
        return self
