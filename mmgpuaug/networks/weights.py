"""Loads a crop network's weights: safely, completely, or not at all."""

from __future__ import annotations

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import UsageError
from . import library

_WRAPPERS = ('state_dict', 'model_state_dict', 'model', 'net')
_TRAINING_ONLY = ('aux_classifier.', 'auxiliary_head.')


def load_weights(module: nn.Module, checkpoint: str) -> None:
    state = _read(checkpoint)
    for key in _WRAPPERS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise UsageError(f'checkpoint={checkpoint!r} holds {type(state).__name__}, not weights.')
    wanted = module.state_dict()
    state = {
        key: value
        for key, value in _unwrapped(state, wanted).items()
        if key in wanted or not key.startswith(_TRAINING_ONLY)
    }
    faults = {
        'missing': [k for k in wanted if k not in state and not k.endswith('num_batches_tracked')],
        'unexpected': [k for k in state if k not in wanted],
        'of another shape': [
            k for k in wanted if k in state and getattr(state[k], 'shape', ()) != wanted[k].shape
        ],
    }
    found = [f'{len(keys)} {fault} (such as {keys[0]!r})' for fault, keys in faults.items() if keys]
    if found:
        raise UsageError(
            f'checkpoint={checkpoint!r} does not fit {type(module).__name__}; its weights: '
            f'{", ".join(found)}. Check the file, and the arguments that the network is built with.'
        )
    module.load_state_dict(state, strict=False)


def _unwrapped(state: Mapping, wanted: Mapping) -> Mapping:
    """Without the prefixes that DDP, ``torch.compile`` or a training wrapper put on every key."""
    plain = {str(key).replace('_orig_mod.', ''): value for key, value in state.items()}
    while plain and wanted.keys().isdisjoint(plain):
        if len({key.partition('.')[0] for key in plain}) > 1 or '.' not in next(iter(plain)):
            return state
        plain = {key.partition('.')[2]: value for key, value in plain.items()}
    return plain


def _read(checkpoint: str) -> Any:
    library.current.allow_checkpoints()
    if '://' in checkpoint:
        try:
            return library.current.download_checkpoint(checkpoint)
        except pickle.UnpicklingError as error:
            raise _unreadable(checkpoint, error) from error
    path = Path(checkpoint).expanduser()
    if not path.is_file():
        raise UsageError(f'checkpoint={checkpoint!r} is no file (looked for {path.resolve()}).')
    try:
        if path.suffix == '.safetensors':
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location='cpu', weights_only=True)
    except Exception as error:
        raise _unreadable(checkpoint, error) from error


def _unreadable(checkpoint: str, error: Exception) -> UsageError:
    refused = re.search(r'GLOBAL (\S+)', str(error))
    cause = (
        f"It holds a {refused[1]}, which torch's safe loader refuses"
        if refused
        else 'It may be damaged, or hold a whole pickled model'
    )
    return UsageError(
        f'checkpoint={checkpoint!r} cannot be read as weights ({type(error).__name__}). {cause}: '
        'save the weights alone, with torch.save(model.state_dict(), path).'
    )
