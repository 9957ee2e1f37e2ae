"""Walks a sample or a batch, whatever its structure."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch.nn.utils.rnn import PackedSequence

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with ``change`` applied to each leaf but its strings and numbers.

    It goes into mappings, lists, tuples, dataclasses and namespaces. It never writes to one, which
    may be the dataset's own, and copies only those in which something changes.
    """
    if type(value) in _ATOMS:
        return value
    members = members_of(value)
    if members is None:
        return change(value)
    changed = {key: new for key, old in members.items() if (new := mapped(change, old)) is not old}
    return _with(value, members, changed) if changed else value


def leaves(value: Any) -> list[Any]:
    """What :func:`mapped` would change."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, value)
    return found


def members_of(value: Any) -> Mapping | None:
    """By their keys, places or names. None for a leaf."""
    if isinstance(value, PackedSequence):  # a tuple, of which a part must stay on the host
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name, None) for name in names}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _with(value: Any, members: Mapping, changed: dict) -> Any:
    """A container of the same type as ``value``, in which some members are others."""
    if isinstance(value, tuple):
        return getattr(value, '_make', type(value))({**members, **changed}.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**members, **changed})  # type: ignore[call-arg]
    clone = copy.copy(value)
    for key, member in changed.items():
        if isinstance(clone, list | MutableMapping):
            clone[key] = member
        else:
            object.__setattr__(clone, key, member)  # a dataclass may be frozen
    return clone
