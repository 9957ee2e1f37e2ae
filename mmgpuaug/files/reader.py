"""Reads a batch's files, several at once if they are far away, and none that the cache can spare.

All that the cache keeps of a file is found by a hash of the file's bytes. So a hit is right if that
hash is, and this module alone decides when it may be taken from a record and not from the bytes:

- A local file is always read. An edit through a memory map leaves its times as they were.
- A file on a network file system is known by its size and times. Some are read all the same, and
  once one of those differs, no times on that file system are believed again.
- A server's file is taken to stay as it is for one run, if the user has asked for a cache.
"""

from __future__ import annotations

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, Protocol, TypeVar

import xxhash

from .. import log
from .backends import Address, Reach, Stamp, stamp_of

T = TypeVar('T')
READS_IN_FLIGHT = 16
_CHECK_EVERY = 64  # of the files that are known by their times, one in so many is read
_STRAY_MISSES = 2  # in a batch. After more, the cache is not likely to have the other files either


class Store(Protocol):
    """What the image cache offers for files. Any ``get_bytes`` may miss.

    Attributes:
        holds_all: Whether the loader's decoded images are expected to fit.
        asked_for: Whether the user has given it a size or a folder.
    """

    holds_all: bool
    asked_for: bool

    @property
    def for_this_run(self) -> Store:
        """The part of it that no other run can see."""

    def has_room(self, nbytes: int) -> bool:
        """Whether it would now keep an entry of that size."""

    def get_bytes(self, key: bytes) -> bytes | None: ...

    def put_bytes(self, key: bytes, data: bytes) -> None: ...


def entry_key(*parts: object) -> bytes:
    """A key for the cache. The parts must have a ``repr`` that is their whole value."""
    return xxhash.xxh3_128_digest(repr(parts).encode())


class File:
    """One use of a file. It is read when its bytes are asked for, or its hash if that is not known.

    Attributes:
        stamp: If it is known by its times, those.
        record: If its hash may be recorded, where and under which key.
        recorded: The hash that was found there.
        believed: Whether that hash stands for the file, which has not been read.
        kept_as_bytes: Whether the cache keeps its bytes, and so not its pixels.
        content: Its bytes, once they are here.
    """

    def __init__(self, address: Address, reader: Reader) -> None:
        self.address, self._reader = address, reader
        self.stamp: Stamp | None = None
        self.record: tuple[Store, bytes] | None = None
        self.recorded: bytes | None = None
        self.believed = self.kept_as_bytes = False
        self.content: bytes | None = None

    @property
    def data(self) -> bytes:
        """Its bytes. An error is the backend's own."""
        if self.content is None:
            self._reader.read(self)
        assert self.content is not None
        return self.content

    @property
    def digest(self) -> bytes:
        """The hash of its bytes."""
        return self.recorded if self.believed and self.recorded else self._hash

    @cached_property
    def _hash(self) -> bytes:
        return xxhash.xxh3_128_digest(self.data)

    def forget(self) -> None:
        """Have it read anew next time. What cannot be decoded may have been damaged on its way."""
        self._reader.drop(self)
        if self.record is not None:
            self.record[0].put_bytes(self.record[1], b'')


class Reader:
    """Opens the files of one batch. Only a backend's reads run in threads, and never the cache.

    Args:
        use: Counts the distant files that are ``fetched``. Those whose bytes the cache keeps also
            count among its ``images`` and ``hits``.
        in_flight: How many reads may be under way at once.
        check_within: Of the first so many files that are known by their times, one is read.
    """

    def __init__(
        self,
        store: Store | None = None,
        use: Counter[str] | None = None,
        in_flight: int = 1,
        check_within: int = _CHECK_EVERY,
    ) -> None:
        self.store, self._use = store, Counter() if use is None else use
        self._in_flight, self._check_within = in_flight, check_within
        self._ahead: dict[Address, File] = {}
        self._misses = self._failures = 0

    def open(self, address: Address) -> File:
        """The file, which may have been read ahead."""
        if not address.is_distant:
            return File(address, self)
        file = self._ahead.get(address) or self._recalled(address, self._stamp(address))
        if file.kept_as_bytes:
            self._use.update(images=1, hits=file.believed)
        return file

    def read_ahead(self, addresses: Iterable[Address]) -> None:
        """Read those that are distant and that the cache does not know, several at a time.

        It raises nothing. A file that fails is read again when its sample asks for it, alone, as it
        would have been. So the error comes from that sample, and none comes from our haste.
        """
        new = [one for one in dict.fromkeys(addresses) if one not in self._ahead]
        new = [one for one in new if one.backend.thread_safe and one.is_distant]
        stamped = [one for one in new if self._has_times(one)]
        stamps = dict(zip(stamped, self._together(self._stamp, stamped), strict=True))
        files = [self._recalled(address, stamps.get(address)) for address in new]
        self._ahead.update(zip(new, files, strict=True))
        self._read_together([file for file in files if not file.believed])

    def read(self, file: File) -> None:
        """Give the file its content now."""
        self._misses += file.believed
        if file.believed and self._misses > _STRAY_MISSES:
            self._read_together([one for one in self._ahead.values() if one.believed])
        if file.content is None:
            self._take(file, _get(file))

    def keeps_bytes_of(self, address: Address) -> bool:
        """Whether the cache keeps this file's bytes, as it does where the pixels do not fit."""
        store = self.store
        if store is None or store.holds_all or not address.is_distant:
            return False
        return store.asked_for or address.backend.reach is Reach.FILE_SYSTEM

    def drop(self, file: File) -> None:
        self._ahead.pop(file.address, None)

    def close(self) -> None:
        """Free the bytes that no sample has taken."""
        self._ahead.clear()

    def _has_times(self, address: Address) -> bool:
        return address.backend.reach is Reach.FILE_SYSTEM and self.store is not None

    def _stamp(self, address: Address) -> Stamp | None:
        return stamp_of(address.path) if self._has_times(address) else None

    def _recalled(self, address: Address, stamp: Stamp | None) -> File:
        """A distant file, with what the cache knows of it."""
        file, store = File(address, self), self.store
        if store is None:
            return file
        if address.backend.reach is Reach.SERVER and store.asked_for:
            file.record = store.for_this_run, entry_key('url', address.backend.name, address.path)
        elif stamp is not None and not store.get_bytes(_doubt(stamp)):
            file.stamp, file.record = stamp, (store, entry_key('stamp', *stamp))
        else:
            return file
        file.recorded = file.record[0].get_bytes(file.record[1])
        file.kept_as_bytes = self.keeps_bytes_of(address)
        if file.recorded and not (stamp and self._is_time_to_check()):
            if file.kept_as_bytes:
                file.content = store.get_bytes(entry_key('file', file.recorded))
            file.believed = file.content is not None or not file.kept_as_bytes
        return file

    @cached_property
    def _until_a_check(self) -> int:
        """It is drawn from the system's generator, which leaves the samples' draws alone."""
        return secrets.randbelow(min(self._check_within, _CHECK_EVERY))

    def _is_time_to_check(self) -> bool:
        is_time = self._until_a_check == 0
        self._until_a_check = (self._until_a_check - 1) % _CHECK_EVERY
        return is_time

    def _read_together(self, files: Sequence[File]) -> None:
        unread = [file for file in files if file.content is None]
        for file, data in zip(unread, self._together(self._try_to_get, unread), strict=True):
            if data is not None:
                self._take(file, data)

    def _try_to_get(self, file: File) -> bytes | None:
        if self._failures >= self._in_flight:  # the server is down, or wants fewer requests
            return None
        try:
            return _get(file)
        except Exception:
            self._failures += 1
            return None

    def _together(self, call: Callable[[Any], T], items: Sequence[Any]) -> list[T | None]:
        try:
            return list(_threads(os.getpid(), self._in_flight).map(call, items))
        except RuntimeError:  # the system allows no more threads, so each file waits for its sample
            return [None] * len(items)

    def _take(self, file: File, data: bytes) -> None:
        """The file has been read, so the cache learns what it holds."""
        file.content, file.believed = data, False
        if file.address.is_distant:
            self._use['fetched'] += 1
        store = self.store
        if file.record is None or store is None or not (file.recorded or store.has_room(len(data))):
            return
        if file.digest != file.recorded:
            file.record[0].put_bytes(file.record[1], file.digest)
            # If its times have changed meanwhile, that was an ordinary edit.
            if file.recorded and file.stamp and stamp_of(file.address.path) == file.stamp:
                self._doubt_times(store, file.stamp)
        if file.kept_as_bytes:
            store.put_bytes(entry_key('file', file.digest), data)

    def _doubt_times(self, store: Store, stamp: Stamp) -> None:
        for file in self._ahead.values():
            if file.believed and file.stamp:
                file.believed, file.content = False, None
        if not store.get_bytes(_doubt(stamp)):
            store.put_bytes(_doubt(stamp), b'doubted')
            log.warn(
                f'{stamp.path} has changed, though its size and times have not, so earlier batches '
                f'may have had its old pixels. From now on every file under {stamp.mount} is read '
                'each time, until the cache is cleared.'
            )


def _get(file: File) -> bytes:
    return bytes(file.address.backend.get(file.address.path))


def _doubt(stamp: Stamp) -> bytes:
    """The key of the record that says that a file system's times have misled us."""
    return entry_key('doubt', stamp.mount)


@cache
def _threads(process: int, count: int) -> ThreadPoolExecutor:
    """They last, since a backend may keep a connection for each. A forked child has its own."""
    return ThreadPoolExecutor(count, thread_name_prefix='mmgpuaug-read')
