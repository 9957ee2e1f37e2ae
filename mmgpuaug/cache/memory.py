"""The cache in memory. It ends with the run, so it forgets nothing and needs no checksums."""

from __future__ import annotations

import errno
import mmap
import os
from functools import cached_property

import numpy as np

from ..files.cgroups import available_memory
from ..files.shared import MADV_POPULATE_WRITE, SharedFile
from .store import HEAD, ImageCache, Record, head_of, is_time_to_look

_FIRST = 16  # the offset of the first record. Before it is the count of the bytes that are taken.


class Memory:
    """The two files of a cache in memory, which loaders and ranks may share."""

    def __init__(self, records: SharedFile, index: SharedFile) -> None:
        self.records, self.index = records, index
        self.size = os.fstat(records.descriptor).st_size

    @classmethod
    def create(cls, size: int) -> Memory | None:
        """Its pages are taken as they are needed. None on a system that has no such files."""
        records, index = SharedFile.create(), SharedFile.create()
        if records is None or index is None:
            return None
        import resource  # which Windows lacks

        # Many clusters set `ulimit -f`, and that holds for a file in memory too.
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        size = size if most == resource.RLIM_INFINITY else min(size, most)
        os.ftruncate(records.descriptor, max(size, _FIRST))
        return cls(records, index)

    @cached_property
    def mapped(self) -> mmap.mmap:
        return self.records.map(0, self.size)

    def __reduce__(self) -> tuple:
        return Memory, (self.records, self.index)


class MemoryCache(ImageCache):
    """It gives views of the shared memory.

    Args:
        headroom: It takes nothing while less memory than this would stay free.
    """

    def __init__(self, memory: Memory, limit: int, headroom: int = 0) -> None:
        super().__init__(memory.records, memory.index, min(limit, memory.size))
        self.memory, self._headroom = memory, headroom

    @property
    def for_this_run(self) -> MemoryCache:
        return self

    def has_room(self, nbytes: int) -> bool:
        size = HEAD + nbytes
        return super().has_room(nbytes) and self._end() + size <= self._top(size)

    def _end(self) -> int:
        return max(int.from_bytes(os.pread(self.records.descriptor, 8, 0), 'little'), _FIRST)

    def _take(self, size: int) -> int:
        end = self._end()
        if end + size > self._top(size):
            return 0
        # The system never refuses pages to such a file: past a limit it kills a process instead.
        looks = end == _FIRST or is_time_to_look(end, size)
        if looks and available_memory() < size + self._headroom:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        os.pwrite(self.records.descriptor, (end + size).to_bytes(8, 'little'), 0)
        return end

    def _write(self, offset: int, key: bytes, array: np.ndarray) -> None:
        """Through the mapping, since a file lets only one process at a time call ``write``."""
        mapped, page = self.memory.mapped, offset - offset % mmap.PAGESIZE
        try:  # one call is quicker than a fault for each page, and fails without a bus error
            mapped.madvise(MADV_POPULATE_WRITE, page, offset - page + HEAD + array.nbytes)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Linux before 5.14
                raise
        np.ndarray(array.shape, array.dtype, mapped, offset + HEAD)[...] = array
        mapped[offset : offset + HEAD] = head_of(key, array)

    def _read(self, record: Record) -> np.ndarray:
        return np.ndarray(record.shape, record.dtype, self.memory.mapped, record.start)
