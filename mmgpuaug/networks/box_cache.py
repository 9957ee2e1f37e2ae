"""Remembers the box that a network found in each image, in memory and optionally in a file.

No hash of a network can take in all that it depends on. So the boxes that a file holds for one are
not relied on until it has given the first few of them again.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from .. import log
from ..errors import UsageError
from ..files.shared import SharedTable
from . import box_file
from .box_file import BOX_BYTES, NO_OWNER, Entries

MAX_ENTRIES = 2_000_000  # about 600 MiB
CHECKS = 8
_caches: weakref.WeakValueDictionary[object, BoxCache] = weakref.WeakValueDictionary()


@dataclass
class Check:
    """How many more of some stored boxes the network must give again."""

    left: int = CHECKS
    failed: bool = False
    on_end: Callable[[bool], None] | None = None

    def passes(self, boxes: int) -> None:
        self.left -= boxes
        if not self.left and self.on_end:
            self.on_end(True)

    def fail(self) -> None:
        self.left, self.failed = 0, True
        if self.on_end:
            self.on_end(False)


class BoxCache:
    """Maps 16-byte keys to boxes, each four int32. An owner is a network with its settings."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._boxes: Entries = (path and box_file.read(path)) or ({}, {})
        self._unshared: Entries = {}, {}
        self._unsaved: Entries = {}, {}
        self._checks: dict[bytes, Check] = {}  # its keys are the owners that this process uses
        self._old_checks: dict[bytes, Check] = {}
        self._fresh: set[bytes] = set()  # the keys that need no check, while their owner has one
        self._stale: set[bytes] = set()  # the owners whose boxes are to leave the file
        self._full = False
        self._mirrors: weakref.WeakSet[SharedTable] = weakref.WeakSet()
        self._mirror: SharedTable | None = None
        self._readers: dict[object, int] = {}

    @classmethod
    def shared(cls, owner: object, path: str | None = None) -> BoxCache:
        """The process's one cache for this file or, without a file, for this ``owner``."""
        file = None if path is None else Path(path).expanduser().resolve()
        cache = _caches.get(file or owner)
        if cache is None:
            cache = _caches[file or owner] = cls(file)
        return cache

    def __len__(self) -> int:
        return max(map(len, self._boxes))

    def __deepcopy__(self, memo: dict) -> BoxCache:
        return self

    def check(self, owner: bytes) -> Check:
        """The check of the boxes that the file has for ``owner``, which is in use from now on."""
        if owner not in self._checks:
            stored = self.has_boxes_of(owner)
            end = partial(BoxCache._end_check, weakref.proxy(self), owner)
            self._checks[owner] = Check(CHECKS * stored, on_end=end)
        return self._checks[owner]

    def old_check(self, owner: bytes) -> Check:
        """The check of an older release's boxes. They stay if it fails: they may be another's."""
        return self._old_checks.setdefault(owner, Check())

    def has_boxes_of(self, owner: bytes) -> bool:
        return any(value.endswith(owner) for boxes in self._boxes for value in boxes.values())

    def get(self, key: bytes | None, by_file: bool = False, owner: bytes = b'') -> bytes | None:
        value = self._boxes[by_file].get(key or b'')
        return value[:BOX_BYTES] if value and value.endswith(owner) else None

    def sure(self, key: bytes | None, by_file: bool = False) -> bytes | None:
        """A box that needs no check."""
        value = self._boxes[by_file].get(key or b'', b'')
        check = self._checks.get(value[BOX_BYTES:])
        return value[:BOX_BYTES] if check and (not check.left or key in self._fresh) else None

    def put(self, key: bytes, box: bytes, by_file: bool = False, owner: bytes = NO_OWNER) -> None:
        if self._add(key, box + owner, by_file):
            self._unshared[by_file][key] = box + owner
        else:
            log.warn_once(
                f'the box cache is full at {MAX_ENTRIES:,} images; the rest are not kept.'
            )

    def mirror(self, reader: object, images: int) -> SharedTable:
        """The sure boxes of files, for workers to read. It gets later ones while it is held.

        It has room for the ``images`` of every ``reader`` so far, and for edits of them all.
        """
        if self._mirror is None or self._readers.get(reader, 0) < images:
            self._readers[reader] = images
            room = len(self._boxes[1]) + 2 * sum(self._readers.values())
            self._mirror = SharedTable(min(room, MAX_ENTRIES))
            self._mirrors.add(self._mirror)
            self._fill([self._mirror])
        return self._mirror

    def take_new(self) -> Entries:
        """The entries found here since the last call, for the other ranks."""
        new, self._unshared = self._unshared, ({}, {})
        return new

    def merge(self, entries: Entries) -> None:
        for by_file, found in zip((False, True), entries, strict=True):
            for key, value in found.items():
                self._add(key, value, by_file)

    def catch_up(self) -> None:
        """Take from the file what other ranks have found since, with the networks in use here."""
        owners = {owner for owner, check in self._checks.items() if not check.failed}
        stored = (self.path and box_file.read(self.path)) or ({}, {})
        pixels, files = (
            {
                key: value
                for key, value in found.items()
                if key not in known and value[BOX_BYTES:] in owners
            }
            for found, known in zip(stored, self._boxes, strict=True)
        )
        self.merge((pixels, files))

    def save(self, must: bool = False) -> None:
        """Add this process's boxes to the file. A failure is an error only if it ``must``."""
        if self.path is None or not (any(self._unsaved) or self._stale):
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f'{self.path}.lock'):
                merged = box_file.read(self.path) or (dict(self._boxes[0]), dict(self._boxes[1]))
                for boxes, new in zip(merged, self._unsaved, strict=True):
                    _remove(boxes, [k for k, v in boxes.items() if v[BOX_BYTES:] in self._stale])
                    boxes.update(new)
                    _make_room(boxes, self._checks, len(boxes) - MAX_ENTRIES)
                    _remove(boxes, list(itertools.islice(boxes, MAX_ENTRIES, None)))
                box_file.write(self.path, merged)
            self._unsaved, self._stale = ({}, {}), set()
        except OSError as error:
            problem = f'cannot write the box cache {self.path} ({error.strerror or error})'
            if must:
                raise UsageError(f'{problem}. Free some room, or name another file.') from error
            log.warn_once(f'{problem}; it stays in memory.')

    def _add(self, key: bytes, value: bytes, by_file: bool) -> bool:
        boxes, check = self._boxes[by_file], self.check(value[BOX_BYTES:])
        if len(boxes) >= MAX_ENTRIES and key not in boxes:
            if not self._full:
                _make_room(boxes, self._checks, 1 + MAX_ENTRIES // 10)
            if len(boxes) >= MAX_ENTRIES:
                self._full = True
                return False
        boxes[key] = self._unsaved[by_file][key] = value
        if check.left:
            self._fresh.add(key)
        for table in self._mirrors if by_file else ():
            table.put(key, value[:BOX_BYTES])
        return True

    def _end_check(self, owner: bytes, passed: bool) -> None:
        if passed:
            self._fill(self._mirrors)
            return
        self._stale.add(owner)
        for boxes in self._boxes:
            stale = (key for key, value in boxes.items() if value.endswith(owner))
            _remove(boxes, [key for key in stale if key not in self._fresh])

    def _fill(self, tables: Collection[SharedTable]) -> None:
        for table, key in itertools.product(tables, self._boxes[1]):
            if box := self.sure(key, by_file=True):
                table.put(key, box)


def _make_room(boxes: dict[bytes, bytes], in_use: Collection[bytes], count: int) -> None:
    """Remove the oldest boxes of other networks. Every epoch needs all of those in use."""
    others = (key for key, value in boxes.items() if value[BOX_BYTES:] not in in_use)
    _remove(boxes, list(itertools.islice(others, max(count, 0))))


def _remove(boxes: dict[bytes, bytes], keys: list[bytes]) -> None:
    for key in keys:
        del boxes[key]
