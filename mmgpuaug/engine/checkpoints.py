"""What we add to a checkpoint, and what is wrong with one that cannot be read or does not fit."""

from __future__ import annotations

import errno
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..compat import openmmlab, pytorch
from ..errors import UsageError, printable
from ..kernels.memory import is_out_of_memory


def our_meta(checkpoint: Mapping) -> dict:
    """Our part of a checkpoint's ``meta``. It holds plain values, so that stock can load it."""
    return (checkpoint.get('meta') or {}).setdefault('mmgpuaug', {})


def add_to_dataset_meta(checkpoint: dict, entries: Mapping) -> None:
    """If it has a ``dataset_meta``. That may be the dataset's own dict, which is left as it is."""
    meta = checkpoint['meta']
    if isinstance(meta.get('dataset_meta'), Mapping):
        meta['dataset_meta'] = {**meta['dataset_meta'], **entries}


def has_resumed(runner: Any) -> bool:
    """Whether a training that is about to begin goes on from an earlier one."""
    return runner.iter > 0


def read_with(read: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
    """Call mmengine's ``read``. An error that is not the file's fault stays as it is."""
    openmmlab.allow_mmengine_checkpoints()
    try:
        return read(filename, *args, **kwargs)
    except FileNotFoundError as error:
        raise UsageError(
            f'The checkpoint {printable(filename)} is no file. Check load_from or --resume.'
        ) from error
    except (pickle.UnpicklingError, EOFError, KeyError, OSError, RuntimeError) as error:
        of_the_system = isinstance(error, OSError) and error.errno != errno.EINVAL
        if of_the_system or is_out_of_memory(error) or 'cuda' in str(error).lower():
            raise
        raise UsageError(
            f'{printable(filename)} cannot be read as a checkpoint: it is damaged, is another kind '
            f"of file, or holds objects that torch's safe loading refuses. torch said: {error}"
        ) from error


class Weights:
    """Notices whether anything is loaded into a model from now on."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._before = model, self._state(model)

    def are_untouched_by(self, checkpoint: dict) -> bool:
        """A layer that loads itself through ``.data`` leaves no trace, so the names count too."""
        stored = checkpoint.get('state_dict', checkpoint)
        names = {name.removeprefix('module.') for name in stored if isinstance(name, str)}
        own = (name.removeprefix('module.') for name, _ in self._model.named_parameters())
        return (
            bool(self._before)
            and self._before == self._state(self._model)
            and names.isdisjoint(own)
        )

    @staticmethod
    def _state(model: nn.Module) -> list[tuple[int, int]]:
        return [(id(weight), pytorch.write_count(weight)) for weight in model.parameters()]
