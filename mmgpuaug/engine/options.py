"""The ``gpuaug`` key of a config."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook

from .. import log
from ..errors import UsageError, require_choice, suggest
from ..files import DEFAULT_MAX_PIXELS
from ..files.reader import READS_IN_FLIGHT
from ..guards import MemoryLogHook, ReserveMemoryHook, ValidationGuardHook, WorkerGuardHook
from ..kernels import KERNEL_SETS
from ..loader.arguments import DECODERS, cache_folder, cache_size
from ..preprocessor import OUTPUT_DTYPES
from .class_names import ClassNamesHook
from .network_digests import NetworkDigestHook

_GUARDS: dict[str, type[Hook]] = {
    'workers': WorkerGuardHook,
    'validation': ValidationGuardHook,
    'reserve': ReserveMemoryHook,
    'memory_log': MemoryLogHook,
    'match_classes': ClassNamesHook,
    'match_networks': NetworkDigestHook,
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
    decode: str = 'auto'
    cache: str | int = 'auto'
    cache_dir: str | os.PathLike | None = None
    reads_in_flight: int = READS_IN_FLIGHT
    on_bad_file: str = 'error'
    max_pixels: int = DEFAULT_MAX_PIXELS
    batch_alloc: Sequence[int] | None = None
    workers: bool | Mapping = True
    validation: bool | Mapping = True
    reserve: bool | Mapping = False
    memory_log: bool | Mapping = True
    match_classes: bool | Mapping = True
    match_networks: bool = True

    @classmethod
    def of(cls, cfg: Any) -> Options:
        """The checked options of a config."""
        given = cfg.get('gpuaug') or {}
        for key in (key for key in cfg if key != 'gpuaug' and _looks_like_our_key(key)):
            log.warn_once(f"the config has {key!r}, which is not read. Did you mean 'gpuaug'?")
        if not isinstance(given, Mapping):
            raise UsageError(f'gpuaug must be a dict of options, not {given!r}.')
        _check_keys('gpuaug', given, [field.name for field in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        choices: dict[str, Sequence] = dict(
            kernels=(None, *KERNEL_SETS),
            output_dtype=(None, *OUTPUT_DTYPES),
            decode=DECODERS,
            on_bad_file=('error', 'skip'),
            **dict.fromkeys(('offload', 'streaming_metrics', 'prefetch'), (True, False)),
            **dict.fromkeys(('mix_per_image', 'channels_last'), (None, True, False)),
        )
        for key, allowed in choices.items():
            require_choice(f'gpuaug.{key}', getattr(self, key), allowed)
        if not isinstance(self.max_pixels, int | float) or self.max_pixels < 1:
            raise UsageError(f'gpuaug.max_pixels={self.max_pixels!r} must be a positive number.')
        if type(self.reads_in_flight) is not int or self.reads_in_flight < 1:
            raise UsageError(
                f'gpuaug.reads_in_flight={self.reads_in_flight!r} must be a whole number above 0.'
            )
        shares = self.batch_alloc
        if shares is not None and not (
            isinstance(shares, list | tuple) and all(isinstance(n, int) and n > 0 for n in shares)
        ):
            raise UsageError(f'gpuaug.batch_alloc={shares!r} must list a batch size for each rank.')
        self.guards()
        self.cache_size()
        self.cache_folder()

    def cache_size(self) -> str | int:
        """``'auto'``, or the bytes that the image cache may take on one node."""
        return cache_size('gpuaug.cache', self.cache)

    def cache_folder(self) -> Path | None:
        """Where the image cache lies, if it is on disk."""
        return cache_folder('gpuaug.cache_dir', self.cache_dir)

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
    key = next((key for key in given if key not in known), None)
    if key is not None:
        hint = suggest(key, known) or f' Its options are {list(known)}.'
        raise UsageError(f'{where} has no option {key!r}.{hint}')
