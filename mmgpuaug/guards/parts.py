"""Finds the parts of a run: its model, preprocessor and device, and its dataloaders."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from mmengine.model import is_model_wrapper
from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader

from ..compat import openmmlab
from ..loader import PHASES, Loader

_DEPTH = 4  # a loop of the user's may hold a list of loops, each with a dict of loaders


def model_of(runner: Any) -> Any:
    """The model inside DDP and test-time augmentation."""
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return model.module if hasattr(model, 'merge_preds') else model


def preprocessor_of(runner: Any) -> Any:
    """None for a model that has none."""
    return getattr(model_of(runner), 'data_preprocessor', None)


def preprocessor_networks(runner: Any) -> list[Any]:
    """The network steps that the explicit form has put in the preprocessor's own pipelines."""
    return list(getattr(preprocessor_of(runner), 'networks', ()))


def device_of(runner: Any) -> torch.device:
    device = torch.device(getattr(preprocessor_of(runner), 'device', 'cpu'))
    if device.type == 'cuda' and device.index is None:  # to another thread, that would mean GPU 0
        return torch.device('cuda', torch.cuda.current_device())
    return device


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
