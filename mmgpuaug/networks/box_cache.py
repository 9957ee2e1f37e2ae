"""Remembers the box that a network found in each image, in memory and optionally in a file.

The file (format 1) is a NumPy ``.npz`` with ``version``, ``keys`` (N x 16 uint8) and ``boxes``
(N x 4 int32: x0, y0, x1, y1, all 0 for "nothing found"). A key hashes the image together with the
network and every setting that can change its box, so an entry cannot go stale and one file can
serve several networks. The zip format's checksums reveal damage.
"""

from __future__ import annotations

import os
import weakref
from pathlib import Path

import numpy as np
from filelock import FileLock

from .. import log
from ..errors import UsageError

FORMAT_VERSION = 1
MAX_ENTRIES = 2_000_000  # about 300 MiB; later boxes are not kept, since every epoch needs all
_caches: weakref.WeakValueDictionary[object, BoxCache] = weakref.WeakValueDictionary()


class BoxCache:
    """Maps 16-byte keys to boxes."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._boxes: dict[bytes, bytes] = {}
        self._unshared: dict[bytes, bytes] = {}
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
        return len(self._boxes)

    def __deepcopy__(self, memo: dict) -> BoxCache:
        return self

    def get(self, key: bytes) -> np.ndarray | None:
        box = self._boxes.get(key)
        return None if box is None else np.frombuffer(box, dtype='<i4')

    def put(self, key: bytes, box: np.ndarray) -> None:
        if len(self._boxes) < MAX_ENTRIES:
            self._boxes[key] = self._unshared[key] = box.astype('<i4').tobytes()
            self._unsaved = True
        else:
            log.warn_once(
                f'the box cache is full at {MAX_ENTRIES:,} images; the rest are not kept.'
            )

    def take_new(self) -> dict[bytes, bytes]:
        """The entries found here since the last call, for the other ranks."""
        new, self._unshared = self._unshared, {}
        return new

    def merge(self, entries: dict[bytes, bytes]) -> None:
        for key, box in entries.items():
            if len(self._boxes) < MAX_ENTRIES or key in self._boxes:
                self._boxes[key] = box
                self._unsaved = True

    def save(self) -> None:
        """Add this process's boxes to the file. A reader sees the old file or the new one."""
        if self.path is None or not self._unsaved:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f'{self.path}.lock'):
                on_disk = self._read(self.path) if self.path.exists() else {}
                self._write(self.path, {**on_disk, **self._boxes})
            self._unsaved = False
        except OSError as error:
            log.warn_once(f'cannot write the box cache {self.path} ({error}); it stays in memory.')

    @staticmethod
    def _write(path: Path, entries: dict[bytes, bytes]) -> None:
        keys = np.frombuffer(b''.join(entries), dtype=np.uint8).reshape(-1, 16)
        boxes = np.frombuffer(b''.join(entries.values()), dtype='<i4').reshape(-1, 4)
        draft = path.with_name(f'{path.name}.{os.getpid()}.draft')
        for leftover in path.parent.iterdir():  # of a writer that was killed; we hold the lock
            if leftover.name.startswith(f'{path.name}.') and leftover.suffix == '.draft':
                leftover.unlink(missing_ok=True)
        with draft.open('wb') as file:
            np.savez(file, version=FORMAT_VERSION, keys=keys, boxes=boxes)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)

    @staticmethod
    def _read(path: Path) -> dict[bytes, bytes]:
        if path.is_dir():
            raise UsageError(f"cache='{path}' is a folder. Name a file, such as 'boxes.npz'.")
        try:
            with path.open('rb') as file, np.load(file) as content:
                version = int(content['version'])
                if version == FORMAT_VERSION:
                    keys = content['keys'].view('V16').ravel().tolist()
                    return dict(
                        zip(keys, content['boxes'].view('V16').ravel().tolist(), strict=True)
                    )
        except PermissionError as error:
            raise UsageError(f'The box cache {path} may not be read; check its owner.') from error
        except Exception as error:  # a damaged zip fails in many ways
            _set_aside(path, error)
            return {}
        raise UsageError(
            f'The box cache {path} has format {version}, and this release reads format '
            f'{FORMAT_VERSION}. Upgrade mmgpuaug, or name another file.'
        )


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
