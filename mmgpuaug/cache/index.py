"""A hash table in a file, which says where a key's record lies.

It is read with ``pread`` and never loaded, so opening it costs nothing, and no process grows with
it. It is only a hint: whoever follows it checks the record that it leads to. So the worst that a
race, a kill or damage can do is to lose an entry.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Callable

_SLOT = struct.Struct('<8sQ')  # the start of a key, and its record's offset
_EMPTY = bytes(_SLOT.size)
_BUCKET = 64 * _SLOT.size
_COPIED_AT_ONCE = 1 << 20
# The table doubles when one bucket is full, which leaves it at least a quarter full.
MOST_BYTES_A_KEY = 4 * _SLOT.size


class Index:
    """Any number of processes may read it while one writes.

    The file is a row of buckets. Their number is the largest power of two that its size allows, so
    there is no header to be torn.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @property
    def nbytes(self) -> int:
        buckets = os.lseek(self._descriptor, 0, os.SEEK_END) // _BUCKET
        return _BUCKET << max(buckets.bit_length() - 1, 0)

    def get(self, key: bytes) -> int:
        """The offset of the key's record, or 0."""
        bucket = self._read(_home(key, self.nbytes))
        at = bucket.find(key[:8])
        return 0 if at % _SLOT.size else _SLOT.unpack_from(bucket, at)[1]

    def put(self, key: bytes, offset: int, is_there: Callable[[bytes, int], bool]) -> None:
        """The caller must hold the store's lock.

        Args:
            is_there: Whether a record whose key starts so still lies at an offset.
        """
        while True:
            size = self.nbytes
            home = _home(key, size)
            bucket = self._read(home)
            at = bucket.find(key[:8])
            if at % _SLOT.size:
                at = bucket.find(_EMPTY)  # which may start in the zeros of the slot before
            if at >= 0:
                at += -at % _SLOT.size
                os.pwrite(self._descriptor, _SLOT.pack(key[:8], offset), home + at)
                return
            kept = [slot for slot in _SLOT.iter_unpack(bucket) if _home(slot[0], size) == home]
            if len(kept) * _SLOT.size == _BUCKET:
                kept = [slot for slot in kept if is_there(*slot)]
            if len(kept) * _SLOT.size == _BUCKET:
                self._double(size)
            else:
                slots = b''.join(_SLOT.pack(*slot) for slot in kept)
                os.pwrite(self._descriptor, slots.ljust(_BUCKET, b'\0'), home)

    def _read(self, start: int) -> bytes:
        return os.pread(self._descriptor, _BUCKET, start).ljust(_BUCKET, b'\0')

    def _double(self, size: int) -> None:
        """Append a copy of the table, in which each key finds its slot at either of its homes.

        The copy counts only once it is whole. A bucket drops its twin's keys when it next fills.
        """
        for start in range(0, size, _COPIED_AT_ONCE):
            part = os.pread(self._descriptor, min(_COPIED_AT_ONCE, size), start)
            if os.pwrite(self._descriptor, part, size + start) < len(part):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _home(key: bytes, size: int) -> int:
    return int.from_bytes(key[:8], 'little') * _BUCKET % size
