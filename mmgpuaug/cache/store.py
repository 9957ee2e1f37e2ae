"""The store of images by key, and the room that a loader has for one."""

from __future__ import annotations

import os
import struct
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..files.shared import SharedFile, SharedTable, free_shared_memory
from ..plan.pixel import DTYPE_NAMES, MOST_CHANNELS

_ALIGNMENT = 64  # of an image's first byte. Its place in _KINDS is kept in the bits below.
_KINDS = [(dtype, channels + 1) for dtype in DTYPE_NAMES for channels in range(MOST_CHANNELS)]
_ENTRY = struct.Struct('<QII')  # offset and kind, height, width
_COUNT = struct.Struct('<Q')  # at the start of the file: the bytes that are taken
_KEYS_AN_IMAGE = 3  # the load step keeps each file's hash and shape in the index too
_alive: weakref.WeakSet[ImageCache] = weakref.WeakSet()


class ImageCache:
    """Images by 16-byte key. Nothing is ever evicted, since every epoch needs every image.

    Args:
        size: The most bytes that it may take. They are taken as they are needed.
        entries: The most images.
        headroom: It takes nothing while less shared memory than this would stay free.
    """

    def __init__(self, size: int, entries: int, headroom: int = 0) -> None:
        self.size, self.headroom = size + _ALIGNMENT, headroom
        self.index = SharedTable(_KEYS_AN_IMAGE * entries)
        self._file = SharedFile.create(reserved=_ALIGNMENT)
        if self._file is not None:
            os.ftruncate(self._file.descriptor, self.size)
        _alive.add(self)

    @staticmethod
    def bytes_for(pixels: int, entries: int) -> int:
        """What it takes in all to hold this many bytes of pixels."""
        return pixels + entries * _ALIGNMENT + SharedTable.bytes_for(_KEYS_AN_IMAGE * entries)

    @staticmethod
    def room_for(lengths: Any) -> Any:
        """What images of these many bytes each take of its ``size``."""
        return -(-lengths // _ALIGNMENT) * _ALIGNMENT

    @property
    def used(self) -> int:
        if self._file is None:
            return 0
        return _COUNT.unpack(os.pread(self._file.descriptor, _COUNT.size, 0))[0]

    @cached_property
    def _memory(self) -> np.ndarray:
        assert self._file is not None
        return np.frombuffer(self._file.map(0, self.size), np.uint8)

    def __getstate__(self) -> dict:
        return {key: value for key, value in vars(self).items() if key != '_memory'}

    def get(self, key: bytes) -> np.ndarray | None:
        """An H x W x C view, which must not be written."""
        entry = self.index.get(key)
        if entry is None:
            return None
        start, height, width = _ENTRY.unpack(entry)
        kind = start % _ALIGNMENT
        dtype, channels = _KINDS[kind]
        return np.ndarray((height, width, channels), dtype, self._memory, start - kind)

    def put(self, key: bytes, image: np.ndarray) -> None:
        """Keep a copy if there is room. Its entry appears only when all of it is written."""
        start = self._take(image.nbytes)
        if start is not None:
            np.ndarray(image.shape, image.dtype, self._memory, start)[...] = image
            kind = _KINDS.index((image.dtype, image.shape[2]))
            self.index.put(key, _ENTRY.pack(start + kind, *image.shape[:2]))

    def _take(self, size: int) -> int | None:
        file, size = self._file, self.room_for(size)
        if file is None or _ALIGNMENT + self.used + size > self.size:
            return None
        if free_shared_memory() < self.headroom + size:
            return None
        os.lockf(file.descriptor, os.F_LOCK, 0)  # the system lifts it if this process is killed
        try:
            used = self.used
            if _ALIGNMENT + used + size > self.size or not file.reserve(_ALIGNMENT + used, size):
                return None
            os.pwrite(file.descriptor, _COUNT.pack(used + size), 0)
            return _ALIGNMENT + used
        finally:
            os.lockf(file.descriptor, os.F_ULOCK, 0)


def cached_bytes() -> tuple[int, int]:
    """What this process's image caches hold, and what they may yet take."""
    caches = list(_alive)
    used = sum(cache.used for cache in caches)
    return used, sum(cache.size for cache in caches) - used


@dataclass
class CacheRoom:
    """The room that one loader has for an image cache, and the cache that is in it.

    Attributes:
        size: 0 if it has none.
        settled: Whether the guards have decided its size.
        use: Since the last report: the ``images`` that could have come from it, and the ``hits``.
    """

    size: int = 0
    entries: int = 0
    settled: bool = False
    cache: ImageCache | None = None
    use: Counter[str] = field(default_factory=Counter)
    _steps: object = None

    def open(self, steps: object, headroom: int) -> ImageCache | None:
        """The cache for these fixed steps. What other steps gave would only take its room."""
        if self.size and (self.cache is None or steps != self._steps):
            self.cache, self._steps = ImageCache(self.size, self.entries, headroom), steps
        return self.cache
