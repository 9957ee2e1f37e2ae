"""The cache on disk. It outlives the run, so it trusts nothing that it reads, and must forget.

The file of records is divided into blocks, and starts with the time at which each was last used. A
full cache overwrites only blocks that nobody has used since this run began. So the entries of other
data sets, and of files or steps that were edited, give way. A set that is too large does not push
out its own entries, which every epoch needs again, and two runs do not keep evicting each other.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import time
from bisect import bisect_left, bisect_right

import numpy as np
import xxhash

from ..files.shared import SharedFile
from .folder import Folder
from .store import HEAD, NOTE, ImageCache, Record, head_of, is_time_to_look
from .versions import pixel_versions

_NUMBER = struct.Struct('<Q')
# Where the file has: when the latest run began; where overwriting goes on; the blocks' times.
_LATEST_RUN, _HAND, _TIMES = 0, 8, 16
_BLOCKS = 4094
_LINE = 200
_FIRST = _TIMES + _BLOCKS * _NUMBER.size  # the offset of the first record


def _block_edges() -> list[int]:
    """A block is 64 KiB, or a 256th of all before it, so that one small table serves any size."""
    edges = [_FIRST]
    for _ in range(_BLOCKS):
        edges.append(edges[-1] + max(64 << 10, edges[-1] >> 12 << 4))
    return edges


_EDGES = _block_edges()


class DiskCache(ImageCache):
    """It gives checked copies. It maps nothing, so a file that is cut short cannot kill a reader.

    Args:
        began: When this run did, in nanoseconds.
        in_memory: The cache for what must end with the run.

    Raises:
        OSError: If the folder can neither be written nor read.
    """

    def __init__(self, folder: Folder, limit: int, began: int, in_memory: ImageCache) -> None:
        records, index, read_only = folder.open()
        super().__init__(records, index, min(limit, _EDGES[-1]))
        self.folder, self._began, self._in_memory = folder, began, in_memory
        self._versions = pixel_versions()
        self._state = SharedFile.create()  # a byte for is_full, and then the problem
        try:
            if read_only is not None:
                raise read_only
            if not began <= self._number(_LATEST_RUN) <= time.time_ns():
                self._set_number(_LATEST_RUN, began)
        except OSError as error:
            self._give_up(error)

    @property
    def for_this_run(self) -> ImageCache:
        return self._in_memory

    @property
    def problem(self) -> str:
        """Why this process, or one of its workers, has stopped writing."""
        text = os.pread(self._state.descriptor, _LINE, 1) if self._state else b''
        return text.decode(errors='replace').strip()

    @property
    def is_full(self) -> bool:
        """Whether this process, or one of its workers, has found no place for an image."""
        return self._state is not None and os.pread(self._state.descriptor, 1, 0) == b'1'

    def _own_key(self, key: bytes) -> bytes:
        return xxhash.xxh3_128_digest(key + self._versions)

    def _give_up(self, error: OSError) -> None:
        super()._give_up(error)
        self._tell(f'{error.strerror or error}'.encode().ljust(_LINE), 1)

    def _refuse(self, nbytes: int) -> None:
        super()._refuse(nbytes)
        self._tell(b'1', 0)

    def _tell(self, state: bytes, at: int) -> None:
        if self._state is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._state.descriptor, state, at)

    def _end(self) -> int:
        return max(os.lseek(self.records.descriptor, 0, os.SEEK_END), _FIRST)

    def _take(self, size: int) -> int:
        end, top = self._end(), self._top(size)
        offset = end if end + size <= top else self._unused_place(size, top)
        if offset and offset + size > end:
            if end == _FIRST or is_time_to_look(end, size):
                self._require_free_disk(size)
            os.ftruncate(self.records.descriptor, offset + size)
        if offset:
            self._mark_used(offset, size)
        return offset

    def _require_free_disk(self, size: int) -> None:
        """Checkpoints may go to the same disk, so it is never filled to the brim."""
        disk = os.fstatvfs(self.records.descriptor)
        if disk.f_bavail * disk.f_frsize - size < min(disk.f_blocks * disk.f_frsize // 20, 2 << 30):
            raise OSError(errno.ENOSPC, 'The disk is nearly full')

    def _unused_place(self, size: int, top: int) -> int:
        """Where the last overwriting ended, or else the place that is unused for longest."""
        table = os.pread(self.records.descriptor, _FIRST - _TIMES, _TIMES)
        times = np.frombuffer(table.ljust(_FIRST - _TIMES, b'\0'), '<u8')
        in_use = (times >= self._began) & (times <= time.time_ns())
        offset = self._number(_HAND)  # the rest of its block is free already
        ahead = slice(bisect_left(_EDGES, offset), bisect_left(_EDGES, offset + size))
        if not _FIRST < offset <= top - size or in_use[ahead].any():
            starts = np.array(_EDGES[: bisect_right(_EDGES, top - size)], np.int64)
            before = np.concatenate([[0], in_use.cumsum()])
            stops = np.searchsorted(_EDGES, starts + size)
            free = np.flatnonzero(before[stops] == before[: len(starts)])
            if not len(free):
                return 0
            offset = _EDGES[free[times[free].argmin()]]
        self._set_number(_HAND, offset + size)
        return offset

    def _mark_used(self, offset: int, size: int) -> None:
        """A block's time is written only once for each run that begins."""
        first, stop = bisect_right(_EDGES, offset) - 1, bisect_left(_EDGES, offset + size)
        at, length = _TIMES + first * _NUMBER.size, (stop - first) * _NUMBER.size
        times = os.pread(self.records.descriptor, length, at).ljust(length, b'\0')
        since, now = max(self._number(_LATEST_RUN), self._began), time.time_ns()
        if not all(since <= used <= now for (used,) in _NUMBER.iter_unpack(times)):
            os.pwrite(self.records.descriptor, _NUMBER.pack(now) * (stop - first), at)

    def _write(self, offset: int, key: bytes, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        head = head_of(key, array, xxhash.xxh3_64_intdigest(data))
        if os.pwritev(self.records.descriptor, [head, data], offset) < HEAD + len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _read(self, record: Record) -> np.ndarray | None:
        array = np.empty(record.shape, record.dtype)
        data = array.reshape(-1).view(np.uint8).data
        count = os.preadv(self.records.descriptor, [data], record.start)
        if count < len(data) or xxhash.xxh3_64_intdigest(data) != record.checksum:
            return None
        if HEAD + len(data) > NOTE:  # a note must not keep the unused images round it
            with contextlib.suppress(OSError):  # a read-only folder still serves
                self._mark_used(record.start - HEAD, HEAD + len(data))
        return array

    def _number(self, at: int) -> int:
        return int.from_bytes(os.pread(self.records.descriptor, _NUMBER.size, at), 'little')

    def _set_number(self, at: int, number: int) -> None:
        os.pwrite(self.records.descriptor, _NUMBER.pack(number), at)
