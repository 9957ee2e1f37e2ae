"""Label maps through the image cache. It keeps them as decoded, before any class is renumbered."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mmcv
import numpy as np

from ...compat.functions import with_globals
from ...files.backends import Address
from ...files.reader import File, entry_key
from ...lazy import current_run
from ...loader.ahead import LoadsFiles
from .backends import backend_of
from .loading import decoding_library


class LoadsLabelMap(LoadsFiles):
    """For the adapter of a ``LoadAnnotations``."""

    def files_of(self, info: dict) -> list[Address]:
        path = info.get('seg_map_path')
        return [_address(path, self.backend_args)] if path and self.reads_map() else []

    def reads_map(self) -> bool:
        return self.with_seg

    def label_map(self, path: Any) -> np.ndarray:
        """What stock decodes from that file, in a new array. An error is stock's."""
        return _decoded(
            _opened(path, self.backend_args), 'unchanged', backend=self.imdecode_backend
        )


def with_cached_maps(method: Callable) -> Callable:
    """A stock method that calls ``get`` and ``mmcv.imfrombytes``, now through the cache."""
    return with_globals(method, get=_opened, mmcv=SimpleNamespace(imfrombytes=_decoded))


def _address(path: Any, backend_args: dict | None) -> Address:
    return Address(backend_of(SimpleNamespace(backend_args=backend_args), str(path)), str(path))


def _opened(path: Any, backend_args: dict | None) -> File:
    return current_run().reader().open(_address(path, backend_args))


def _decoded(
    file: File, flag: str, channel_order: str = 'bgr', backend: str | None = None
) -> np.ndarray:
    read, way = current_run().read, (flag, channel_order, decoding_library(backend))
    cache = None if file.kept_as_bytes else read.cache
    if cache is not None:
        kept = cache.get(entry_key('map', file.digest, *way))
        read.use.update(images=1, hits=kept is not None)
        if kept is not None:
            return kept.copy()
    data, labels = file.data, None
    try:
        labels = mmcv.imfrombytes(data, *way)
    finally:
        if labels is None:
            file.forget()
    if cache is not None and labels is not None:
        # Its digest is asked for again, since reading the file may have shown that it has changed.
        cache.put(entry_key('map', file.digest, *way), labels)
    return labels
