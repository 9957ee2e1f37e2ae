"""Remembers the box that a network found in each image, in memory and optionally in a file.

The file (format 1) is a NumPy ``.npz`` with ``version``, ``keys`` (N x 16 uint8) and ``boxes``
(N x 4 int32: x0, y0, x1, y1, all 0 for "nothing found"). A key hashes the image's pixels together
with the network and every setting that can change its box, so an entry cannot go stale and one file
can serve several networks. ``file_keys`` and ``file_boxes``, if it has them, are the same boxes
under a hash of the image's file, which needs no decoding. The zip format's checksums reveal damage.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from .. import log
from ..errors import UsageError
from ..files.shared import SharedTable

FORMAT_VERSION = 1
MAX_ENTRIES = 2_000_000  # about 600 MiB; later boxes are not kept, since every epoch needs all
_caches: weakref.WeakValueDictionary[object, BoxCache] = weakref.WeakValueDictionary()
_ARRAYS = (('keys', 'boxes'), ('file_keys', 'file_boxes'))
# Boxes by the keys of pixels, and by the keys of files.
Entries = tuple[dict[bytes, bytes], dict[bytes, bytes]]


class BoxCache:
    """Maps 16-byte keys to boxes."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._boxes: Entries = {}, {}
        self._unshared: Entries = {}, {}
        self._mirrors: weakref.WeakSet[SharedTable] = weakref.WeakSet()
        self._mirror: SharedTable | None = None
        self._readers: dict[object, int] = {}
        if path is not None and path.exists():
            self.merge(self._read(path))
        self._unsaved = False

    @classmethod
    def shared(cls, owner: object, path: str | None = None) -> BoxCache:
        """The process's one cache for this file or, without a file, for this ``owner``."""
        file = None if path is None else Path(path).expanduser().resolve()
        cache = _caches.get(file or owner)
        if cache is None:
            cache = _caches[file or owner] = cls(file)
        return cache

    def __len__(self) -> int:
        return len(self._boxes[0])

    def __deepcopy__(self, memo: dict) -> BoxCache:
        return self

    def get(self, key: bytes, by_file: bool = False) -> bytes | None:
        """A box, as four int32."""
        return self._boxes[by_file].get(key)

    def put(self, key: bytes, box: bytes, by_file: bool = False) -> None:
        if self._add(key, box, by_file):
            self._unshared[by_file][key] = box
        else:
            log.warn_once(
                f'the box cache is full at {MAX_ENTRIES:,} images; the rest are not kept.'
            )

    def mirror(self, reader: object, images: int) -> SharedTable:
        """The boxes of files, for workers to read. It gets later ones for as long as it is held.

        It has room for the ``images`` of every ``reader`` so far, and for edits of them all.
        """
        if self._mirror is None or self._readers.get(reader, 0) < images:
            self._readers[reader] = images
            room = len(self._boxes[1]) + 2 * sum(self._readers.values())
            self._mirror = SharedTable(min(room, MAX_ENTRIES))
            for key, box in self._boxes[1].items():
                self._mirror.put(key, box)
            self._mirrors.add(self._mirror)
        return self._mirror

    def take_new(self) -> Entries:
        """The entries found here since the last call, for the other ranks."""
        new, self._unshared = self._unshared, ({}, {})
        return new

    def merge(self, entries: Entries) -> None:
        for by_file, found in zip((False, True), entries, strict=True):
            for key, box in found.items():
                self._add(key, box, by_file)

    def _add(self, key: bytes, box: bytes, by_file: bool) -> bool:
        boxes = self._boxes[by_file]
        if len(boxes) >= MAX_ENTRIES and key not in boxes:
            return False
        boxes[key], self._unsaved = box, True
        for table in self._mirrors if by_file else ():
            table.put(key, box)
        return True

    def save(self) -> None:
        """Add this process's boxes to the file. A reader sees the old file or the new one."""
        if self.path is None or not self._unsaved:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f'{self.path}.lock'):
                on_disk = self._read(self.path) if self.path.exists() else ({}, {})
                self._write(
                    self.path, [{**a, **b} for a, b in zip(on_disk, self._boxes, strict=True)]
                )
            self._unsaved = False
        except OSError as error:
            log.warn_once(f'cannot write the box cache {self.path} ({error}); it stays in memory.')

    @staticmethod
    def _write(path: Path, entries: Sequence[dict[bytes, bytes]]) -> None:
        arrays: dict[str, Any] = {}
        for (keys, boxes), found in zip(_ARRAYS, entries, strict=True):
            arrays[keys] = np.frombuffer(b''.join(found), dtype=np.uint8).reshape(-1, 16)
            arrays[boxes] = np.frombuffer(b''.join(found.values()), dtype='<i4').reshape(-1, 4)
        draft = path.with_name(f'{path.name}.{os.getpid()}.draft')
        for leftover in path.parent.iterdir():  # of a writer that was killed; we hold the lock
            if leftover.name.startswith(f'{path.name}.') and leftover.suffix == '.draft':
                leftover.unlink(missing_ok=True)
        with draft.open('wb') as file:
            np.savez(file, version=FORMAT_VERSION, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)

    @staticmethod
    def _read(path: Path) -> Entries:
        if path.is_dir():
            raise UsageError(f"cache='{path}' is a folder. Name a file, such as 'boxes.npz'.")
        try:
            with path.open('rb') as file, np.load(file) as content:
                version = int(content['version'])
                if version == FORMAT_VERSION:
                    by_file = _entries(content, *_ARRAYS[1]) if _ARRAYS[1][0] in content else {}
                    return _entries(content, *_ARRAYS[0]), by_file
        except PermissionError as error:
            raise UsageError(f'The box cache {path} may not be read; check its owner.') from error
        except Exception as error:  # a damaged zip fails in many ways
            _set_aside(path, error)
            return {}, {}
        raise UsageError(
            f'The box cache {path} has format {version}, and this release reads format '
            f'{FORMAT_VERSION}. Upgrade mmgpuaug, or name another file.'
        )


def _entries(content: Any, keys: str, boxes: str) -> dict[bytes, bytes]:
    columns = (content[name].view('V16').ravel().tolist() for name in (keys, boxes))
    return dict(zip(*columns, strict=True))


def _set_aside(path: Path, error: Exception) -> None:
    names = (path.with_name(f'{path.name}.damaged{n or ""}') for n in range(1000))
    aside = next(name for name in names if not name.exists())
    try:
        path.rename(aside)
    except OSError:  # another rank was first, or the folder is read-only
        aside = path
    log.warn(
        f'the box cache {path} is damaged ({type(error).__name__}) and will be rebuilt. The old '
        f'file is kept as {aside}.'
    )
