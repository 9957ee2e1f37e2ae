"""Memory that a training process shares with its workers.

Each piece is a file made by ``memfd_create``. It has no name, so the system frees it when the last
process ends, however that happens. It takes no room in /dev/shm, of which Docker gives 64 MB, and
counts as the RAM of the cgroup whose process first touches it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from functools import cached_property
from multiprocessing import reduction
from typing import IO, Any

import xxhash

from ..compat import pytorch
from .cgroups import available_memory

# Many builds of Python, such as uv's, lack ``os.memfd_create``. glibc has had it since 2.27.
_LIBC: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == 'linux' else None
HAS_SHARED_FILES = hasattr(_LIBC, 'memfd_create')
MADV_POPULATE_WRITE = 23  # Linux 5.14 and later; Python has no name for it
_MFD_CLOEXEC = 1
_WORD = 16  # bytes in a key, and in a value
_EMPTY = bytes(2 * _WORD)
_MOST_PROBES = 64


class SharedFile:
    """It reaches workers that are forked or spawned. Any other pickle of it holds None."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.descriptor = file, file.fileno()

    @classmethod
    def empty(cls) -> SharedFile:
        """Raises OSError if the system refuses, as it does when descriptors have run out."""
        descriptor = _LIBC.memfd_create(b'mmgpuaug', _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(os.fdopen(descriptor, 'r+b', buffering=0))

    @classmethod
    def create(cls, reserved: int = 0) -> SharedFile | None:
        """None on a system that gives no such file, or has no room for the ``reserved`` bytes."""
        if not HAS_SHARED_FILES:
            return None
        try:
            file = cls.empty()
        except OSError:
            return None
        return file if not reserved or file.reserve(0, reserved) else None

    def reserve(self, offset: int, size: int, headroom: int = 0) -> bool:
        """Take the pages now, if that leaves ``headroom`` bytes of memory free.

        The system never refuses pages to such a file: past a limit it kills a process instead.
        """
        if available_memory() < size + headroom:
            return False
        try:
            os.posix_fallocate(self.descriptor, offset, size)
        except OSError:
            return False
        return True

    def map(self, offset: int, size: int) -> mmap.mmap:
        return mmap.mmap(self.descriptor, size, offset=offset)

    def __deepcopy__(self, memo: dict) -> SharedFile:
        return self

    def __reduce__(self) -> tuple:
        sent = reduction.DupFd(self.descriptor) if pytorch.is_pickling_for_a_worker() else None
        return _reopen, (sent,)


def _reopen(descriptor: Any) -> SharedFile | None:
    return descriptor and SharedFile(os.fdopen(descriptor.detach(), 'r+b', buffering=0))


class SharedTable:
    """Maps 16-byte hashes to 16-byte values, for any number of processes, with no lock.

    An entry holds its value, and a hash of its key and value together. So an entry that is half
    written, or that two writers have mixed, matches no key. The worst that a race or a lack of room
    can do is to lose an entry.
    """

    def __init__(self, entries: int) -> None:
        self._places = 2 * entries + _MOST_PROBES
        self._file = SharedFile.create(reserved=self.bytes_for(entries))

    @staticmethod
    def bytes_for(entries: int) -> int:
        return (2 * entries + _MOST_PROBES) * len(_EMPTY)

    @cached_property
    def _memory(self) -> mmap.mmap | None:
        return None if self._file is None else self._file.map(0, self._places * len(_EMPTY))

    def __getstate__(self) -> dict:
        return {key: value for key, value in vars(self).items() if key != '_memory'}

    def get(self, key: bytes) -> bytes | None:
        return self._find(key)[1]

    def put(self, key: bytes, value: bytes) -> None:
        start = self._find(key)[0]
        if start is not None and self._memory is not None:
            self._memory[start : start + len(_EMPTY)] = value + xxhash.xxh3_128_digest(key + value)

    def _find(self, key: bytes) -> tuple[int | None, bytes | None]:
        """Where the key's entry is or may go, and its value."""
        memory, home = self._memory, int.from_bytes(key[:8], 'little')
        for place in range(home, home + _MOST_PROBES) if memory is not None else ():
            start = place % self._places * len(_EMPTY)
            entry = memory[start : start + len(_EMPTY)]  # type: ignore[index]
            if entry == _EMPTY:
                return start, None
            if entry[_WORD:] == xxhash.xxh3_128_digest(key + entry[:_WORD]):
                return start, entry[:_WORD]
        return None, None
