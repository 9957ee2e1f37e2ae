"""The ``gpuaug`` key of a config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mmengine.hooks import Hook

from ..errors import UsageError, require_choice, suggest
from ..files import DEFAULT_MAX_PIXELS
from ..guards import MemoryLogHook, ReserveMemoryHook, ValidationGuardHook, WorkerGuardHook
from ..kernels import KERNEL_SETS
from ..preprocessor import OUTPUT_DTYPES

_GUARDS: dict[str, type[Hook]] = {
    'workers': WorkerGuardHook,
    'validation': ValidationGuardHook,
    'reserve': ReserveMemoryHook,
    'memory_log': MemoryLogHook,
}
_OF_PREPROCESSOR = ('kernels', 'mix_per_image', 'channels_last', 'output_dtype')


@dataclass(frozen=True)
class Options:
    """Every option of the runner; docs/options.md describes them.

    None leaves the preprocessor's own setting. A guard is True, False or its hook's arguments.
    """

    offload: bool = True
    kernels: str | None = None
    mix_per_image: bool | None = None
    channels_last: bool | None = None
    output_dtype: str | None = None
    streaming_metrics: bool = True
    prefetch: bool = True
    decode: str = 'worker'
    on_bad_file: str = 'error'
    max_pixels: int = DEFAULT_MAX_PIXELS
    batch_alloc: Sequence[int] | None = None
    workers: bool | Mapping = True
    validation: bool | Mapping = True
    reserve: bool | Mapping = False
    memory_log: bool | Mapping = True

    @classmethod
    def of(cls, cfg: Any) -> Options:
        """The checked options of a config."""
        given = cfg.get('gpuaug') or {}
        for key in (key for key in cfg if key != 'gpuaug' and _looks_like_our_key(key)):
            raise UsageError(f"The config has {key!r}, which nothing reads. Did you mean 'gpuaug'?")
        if not isinstance(given, Mapping):
            raise UsageError(f'gpuaug must be a dict of options, not {given!r}.')
        _check_keys('gpuaug', given, [field.name for field in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        choices: dict[str, Sequence] = dict(
            kernels=(None, *KERNEL_SETS),
            output_dtype=(None, *OUTPUT_DTYPES),
            decode=('worker', 'device'),
            on_bad_file=('error', 'skip'),
            **dict.fromkeys(('offload', 'streaming_metrics', 'prefetch'), (True, False)),
            **dict.fromkeys(('mix_per_image', 'channels_last'), (None, True, False)),
        )
        for key, allowed in choices.items():
            require_choice(f'gpuaug.{key}', getattr(self, key), allowed)
        if not isinstance(self.max_pixels, int | float) or self.max_pixels < 1:
            raise UsageError(f'gpuaug.max_pixels={self.max_pixels!r} must be a positive number.')
        shares = self.batch_alloc
        if shares is not None and not (
            isinstance(shares, list | tuple) and all(isinstance(n, int) and n > 0 for n in shares)
        ):
            raise UsageError(f'gpuaug.batch_alloc={shares!r} must list a batch size for each rank.')
        self.guards()

    def guards(self) -> list[Hook]:
        """New hooks for the guards that are on."""
        hooks = []
        for key, hook in _GUARDS.items():
            value = getattr(self, key)
            if isinstance(value, Mapping):
                _check_keys(f'gpuaug.{key}', value, list(inspect.signature(hook).parameters))
                hooks.append(hook(**value))
            elif value is True:
                hooks.append(hook())
            elif value not in (False, None):
                raise UsageError(
                    f'gpuaug.{key}={value!r} must be True, False or a dict of options.'
                )
        return hooks

    def of_preprocessor(self) -> dict[str, Any]:
        """The options that are arguments of GpuDataPreprocessor, where they are set."""
        return {k: getattr(self, k) for k in _OF_PREPROCESSOR if getattr(self, k) is not None}


def _looks_like_our_key(key: str) -> bool:
    return key.lower().replace('_', '') in ('gpuaug', 'gpuaugs', 'gpuaugcfg')


def _check_keys(where: str, given: Mapping, known: Sequence[str]) -> None:
    for key in (key for key in given if key not in known):
        hint = suggest(key, known) or f' Its options are {list(known)}.'
        raise UsageError(f'{where} has no option {key!r}.{hint}')
