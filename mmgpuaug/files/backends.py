"""Where a file's bytes come from, and what can be known of them without reading it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import cache, lru_cache
from typing import NamedTuple

_MOUNTS = '/proc/self/mountinfo'
# Any other file system counts as local, which is the safe side: its files are always read.
_NETWORK_TYPES = frozenset([
    'afs', 'beegfs', 'ceph', 'cifs', 'glusterfs', 'gpfs', 'lustre', 'nfs', 'nfs4', 'panfs', 'smb3',
    'wekafs', 'fuse.alluxio-fuse', 'fuse.ceph-fuse', 'fuse.daos', 'fuse.gcsfuse', 'fuse.glusterfs',
    'fuse.juicefs', 'fuse.ossfs', 'fuse.rclone', 'fuse.s3fs', 'fuse.sshfs',
])  # fmt: skip
# A file's times are coarse, so a second edit within this long may leave them as they were.
_SETTLED_NS = 3 * 10**9


class Reach(Enum):
    """What a backend does with a path."""

    FILE_SYSTEM = auto()  # it reads the file of that name, which may be on a network file system
    SERVER = auto()  # it asks a server, which tells us nothing but the bytes
    UNKNOWN = auto()  # it may do anything, so it is always asked


class Backend(NamedTuple):
    """A way to read files.

    Attributes:
        get: Gives a path's bytes, or raises the error that the user's library would.
        name: Differs between two backends that may give other bytes for one path.
        thread_safe: Whether several threads may call ``get`` at once.
    """

    get: Callable[[str], bytes]
    name: str
    reach: Reach
    thread_safe: bool


class Address(NamedTuple):
    """A file, and how it is read."""

    backend: Backend
    path: str

    @property
    def is_distant(self) -> bool:
        """Whether reading it means waiting for another machine."""
        if self.backend.reach is Reach.FILE_SYSTEM:
            return _is_on_a_network(''.join(self.path.rpartition(os.sep)[:2]))
        return self.backend.reach is Reach.SERVER


class Stamp(NamedTuple):
    """What an ordinary edit of a file on a network file system changes, and where that is."""

    mount: str
    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def read_file(path: str) -> bytes:
    """With no buffer, which would cost three calls of the system."""
    with open(path, 'rb', buffering=0) as file:
        return file.read()


def stamp_of(path: str) -> Stamp | None:
    """None unless the file is on a network file system, and has been left alone for a while."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # NFS renews a file's times when it is opened
        try:
            file = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):  # reading it will say why
        return None
    mount = _network_mount(file.st_dev)  # a link may lead from a network folder to a local file
    if mount is None or time.time_ns() - file.st_ctime_ns < _SETTLED_NS:
        return None
    times = file.st_mtime_ns, file.st_ctime_ns
    return Stamp(mount, os.path.abspath(path), file.st_ino, file.st_size, *times)


@lru_cache(maxsize=4096)
def _is_on_a_network(folder: str) -> bool:
    try:
        return _network_mount(os.stat(folder or '.').st_dev) is not None
    except (OSError, ValueError):
        return False


@cache
def _network_mount(device: int) -> str | None:
    """Where a device is mounted, if it is a network file system. Only Linux has the table."""
    try:
        with open(_MOUNTS, errors='replace') as table:
            mounts = [line.split() for line in table]
    except OSError:
        return None
    wanted = f'{os.major(device)}:{os.minor(device)}'
    for _, _, number, _, folder, *rest in mounts:
        if number == wanted and rest[rest.index('-') + 1] in _NETWORK_TYPES:
            return folder
    return None
