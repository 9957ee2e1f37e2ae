"""What the cache in memory and the cache on disk have in common.

Either is two files. In one, records lie one after another, each a head and an array's bytes. The
other is the index. A writer takes a place under the lock, fills it without the lock, and only then
enters it in the index. Readers take no lock.
"""

from __future__ import annotations

import contextlib
import math
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..compat import pytorch
from ..files.shared import SharedFile
from .index import MOST_BYTES_A_KEY, Index

# The key, a checksum of the array, NumPy's letter for its type, its dimensions and their lengths.
_FIELDS = struct.Struct('<16sQcB2x3I')
HEAD = _FIELDS.size + 4  # the fields have a checksum of their own
_ALIGNMENT = 16
_DTYPES = {letter.encode(): np.dtype(letter) for letter in '?bBhHiIlLqQefd'}
_LARGEST = (1 << 31) - (1 << 16)  # Linux reads and writes no more in one call
_LOOK_EVERY = 16 << 20  # bytes of growth, at the memory or disk that is still free
_LOCK_SECONDS = 10
_FOR_NOTES = 200  # one part in so many of the limit takes no images
NOTE = HEAD + 256  # a record of up to this size says something about a file, and is no image


class Record(NamedTuple):
    """Where an array's bytes start, and what they are."""

    key: bytes
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]
    checksum: int


class ImageCache:
    """Arrays by 16-byte key, for any number of processes. No method raises, and any may miss.

    Args:
        limit: Its files grow to no more than so many bytes.

    Attributes:
        holds_all: Whether its loader's decoded set is expected to fit.
        asked_for: Whether the user gave a size or a folder.
    """

    holds_all, asked_for = True, False

    def __init__(self, records: SharedFile, index: SharedFile, limit: int) -> None:
        self.records, self._index_file, self.limit = records, index, limit
        self._refused: float = _LARGEST  # this process no longer tries to keep so many bytes

    @staticmethod
    def room_for(lengths: Any) -> Any:
        """What arrays of these many bytes each take of the limit, with their part of the index."""
        return _aligned(lengths + HEAD) + 2 * MOST_BYTES_A_KEY

    @staticmethod
    def limit_for(room: int) -> int:
        """The limit under which images that take this room all fit, beside what is kept back."""
        return room + room // (_FOR_NOTES - 1) + 4096

    @property
    def used(self) -> int:
        return self._end() + self._index.nbytes

    @property
    def for_this_run(self) -> ImageCache:
        """A cache in memory, for what other runs must not see."""
        raise NotImplementedError

    def __contains__(self, key: bytes) -> bool:
        """Whether it seems to be there. No pixels are read, so ``get`` may still miss."""
        try:
            return self._find(key) is not None
        except OSError:
            return False

    def get(self, key: bytes) -> np.ndarray | None:
        """The array, which must not be written."""
        try:
            record = self._find(key)
            return None if record is None else self._read(record)
        except OSError:
            return None

    def put(self, key: bytes, array: np.ndarray) -> None:
        """Keep a copy if there is room. Either way, the key's former array is forgotten."""
        former = self.get(key)
        if former is not None and _are_same(former, array):
            return
        own, is_plain = self._own_key(key), _DTYPES.get(array.dtype.char.encode()) == array.dtype
        try:
            offset = 0
            if is_plain and 1 <= array.ndim <= 3 and self.has_room(array.nbytes):
                with self._locked():
                    offset = self._take(_aligned(HEAD + array.nbytes))
                if offset:
                    self._write(offset, own, array)
                else:
                    self._refuse(array.nbytes)
            if offset or former is not None:
                with self._locked():
                    self._index.put(own, offset, self._is_there)
        except OSError as error:
            self._give_up(error)

    def get_bytes(self, key: bytes) -> bytes | None:
        array = self.get(key)
        return None if array is None else array.tobytes()

    def put_bytes(self, key: bytes, data: bytes) -> None:
        self.put(key, np.frombuffer(data, np.uint8))

    def has_room(self, nbytes: int) -> bool:
        """Whether an array of that size would now be kept. In a race it may be wrong."""
        return nbytes < self._refused

    def __deepcopy__(self, memo: dict) -> ImageCache:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its files reach a worker. Any other pickle of it holds None."""
        if pytorch.is_pickling_for_a_worker():
            return super().__reduce_ex__(protocol)
        return type(None), ()

    def _end(self) -> int:
        """The offset after the last record."""
        raise NotImplementedError

    def _take(self, size: int) -> int:
        """Under the lock: the offset of a place for a record, or 0."""
        raise NotImplementedError

    def _write(self, offset: int, key: bytes, array: np.ndarray) -> None:
        raise NotImplementedError

    def _read(self, record: Record) -> np.ndarray | None:
        raise NotImplementedError

    def _own_key(self, key: bytes) -> bytes:
        return key

    def _refuse(self, nbytes: int) -> None:
        """There was no place for so many bytes, and there will be none for as long as it runs."""
        self._refused = nbytes

    def _give_up(self, error: OSError) -> None:
        """This process writes no more. The next epoch's workers try again."""
        self._refused = 0

    @property
    def _index(self) -> Index:
        return Index(self._index_file.descriptor)

    def _top(self, size: int) -> int:
        """The offset that a record of this size may not pass.

        The index must have room to double, and notes must still be kept when images no longer are.
        """
        return (
            self.limit - 2 * self._index.nbytes - (self.limit // _FOR_NOTES if size > NOTE else 0)
        )

    def _find(self, key: bytes) -> Record | None:
        key = self._own_key(key)
        record = self._record_at(self._index.get(key))
        return record if record is not None and record.key == key else None

    def _is_there(self, start_of_key: bytes, offset: int) -> bool:
        record = self._record_at(offset)
        return record is not None and record.key.startswith(start_of_key)

    def _record_at(self, offset: int) -> Record | None:
        if not 0 < offset < 1 << 62:
            return None
        head = os.pread(self.records.descriptor, HEAD, offset)
        if head[_FIELDS.size :] != xxhash.xxh32_digest(head[: _FIELDS.size]):
            return None
        key, checksum, letter, dimensions, *shape = _FIELDS.unpack_from(head)
        if letter not in _DTYPES or math.prod(shape) >= _LARGEST:
            return None
        return Record(key, offset + HEAD, _DTYPES[letter], tuple(shape[:dimensions]), checksum)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The system lifts the lock if its holder is killed. A suspended one is not waited for."""
        descriptor, deadline = self._index_file.descriptor, time.monotonic() + _LOCK_SECONDS
        with _threads.lock:
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError('another process does not let go of its lock')
                time.sleep(0.0002)
            try:
                yield
            finally:
                fcntl.lockf(descriptor, fcntl.LOCK_UN)


def head_of(key: bytes, array: np.ndarray, checksum: int = 0) -> bytes:
    lengths = (*array.shape, 1, 1)[:3]
    fields = _FIELDS.pack(key, checksum, array.dtype.char.encode(), array.ndim, *lengths)
    return fields + xxhash.xxh32_digest(fields)


def is_time_to_look(end: int, size: int) -> bool:
    """Whether a file that grows so must first ask what is free, which is slow."""
    return end // _LOOK_EVERY != (end + size) // _LOOK_EVERY


def _aligned(length: Any) -> Any:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _are_same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


class _Threads:
    """A file's lock belongs to a whole process, so its threads need one of their own."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_threads = _Threads()
if sys.platform == 'linux':  # no other system has a cache
    import fcntl

    os.register_at_fork(after_in_child=_threads.__init__)  # type: ignore[misc]
