"""Our files in ``gpuaug.cache_dir``."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..files.shared import SharedFile

FORMAT = 1
_SHARE_OF_DISK = 2  # cache='auto' takes at most one part in so many
_NAMES = ('records', 'index')


@dataclass(frozen=True)
class Folder:
    """We write only in a folder of our own inside the user's, so that may hold anything else."""

    cache_dir: Path

    @property
    def path(self) -> Path:
        """Each format and each user has one, and never opens another's."""
        return self.cache_dir / f'mmgpuaug-v{FORMAT}-{os.geteuid()}'

    @property
    def held(self) -> int:
        """The bytes of its files."""
        total = 0
        for name in _NAMES:
            with contextlib.suppress(OSError):
                total += (self.path / name).lstat().st_size
        return total

    def room(self, asked: str | int) -> int:
        """What it may grow to, given ``'auto'`` or a number of bytes. It need not exist."""
        free = self.held
        for nearest in (self.path, *self.path.parents):
            with contextlib.suppress(OSError):
                free += shutil.disk_usage(nearest).free
                break
        return free // _SHARE_OF_DISK if isinstance(asked, str) else min(asked, free)

    def open(self) -> tuple[SharedFile, SharedFile, OSError | None]:
        """Its two files, which are made if need be, and the cause if they can only be read."""
        if not os.path.lexists(self.path):
            self.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
        with self._entered() as folder:
            try:
                records, index = (_open(folder, name, os.O_RDWR | os.O_CREAT) for name in _NAMES)
                return records, index, None
            except OSError as error:
                with contextlib.suppress(OSError):
                    records, index = (_open(folder, name, os.O_RDONLY) for name in _NAMES)
                    return records, index, error
                raise

    def clear(self) -> None:
        """Delete its files. A run that has them open goes on with them until it ends."""
        with contextlib.suppress(FileNotFoundError), self._entered() as folder:
            for name in _NAMES:
                with contextlib.suppress(FileNotFoundError):
                    if _is_our_file(os.stat(name, dir_fd=folder, follow_symlinks=False)):
                        os.unlink(name, dir_fd=folder)
            if not os.listdir(folder):
                self.path.rmdir()

    @contextlib.contextmanager
    def _entered(self) -> Iterator[int]:
        """Its descriptor. Whoever else could write there could choose what a model is shown."""
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid():
                raise OSError(errno.EPERM, f'{self.path.name} belongs to another user')
            if status.st_mode & 0o077:
                raise OSError(errno.EPERM, f'{self.path.name} is open to others; chmod 700 it')
            yield folder
        finally:
            os.close(folder)


def _open(folder: int, name: str, flags: int) -> SharedFile:
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
    if not _is_our_file(os.fstat(descriptor)):
        os.close(descriptor)
        raise OSError(errno.EPERM, f'its {name!r} is not a file that mmgpuaug wrote')
    return SharedFile(os.fdopen(descriptor, 'rb', buffering=0))


def _is_our_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
