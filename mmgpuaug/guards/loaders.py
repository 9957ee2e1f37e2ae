"""Finds the dataloaders of a run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader

from ..compat import openmmlab
from ..loader import PHASES, Loader

_DEPTH = 4  # a loop of the user's may hold a list of loops, each with a dict of loaders


def loaders_of(runner: Any, phase: str | None = None) -> dict[str, DataLoader]:
    """The dataloaders that the built loops hold, by name: those of one phase, or of all."""
    found: dict[str, DataLoader] = {}
    for own_phase in [phase] if phase else PHASES:
        for loader in held_by_loop(runner, own_phase, DataLoader):
            name = loader.options.name if isinstance(loader, Loader) else own_phase
            if loader not in found.values():
                found[f'{name}.{len(found)}' if name in found else name] = loader
    return found


def our_loaders(runner: Any, phase: str | None = None) -> dict[str, Loader]:
    return {name: one for name, one in loaders_of(runner, phase).items() if isinstance(one, Loader)}


def held_by_loop(runner: Any, phase: str, kind: type) -> list[Any]:
    """The objects of one kind that a phase's loop holds, if that is built."""
    return list(dict.fromkeys(_held_by(openmmlab.built_loop(runner, phase), kind, _DEPTH)))


def _held_by(value: Any, kind: type, depth: int) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif depth and isinstance(value, BaseLoop | dict | list | tuple):
        members = vars(value) if isinstance(value, BaseLoop) else value
        for member in members.values() if isinstance(members, dict) else members:
            yield from _held_by(member, kind, depth - 1)
