"""Divides a node's cache between the loaders of a run, and opens it for each."""

from __future__ import annotations

import re
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field

from .. import log
from ..errors import printable
from .disk import DiskCache
from .folder import Folder
from .memory import Memory, MemoryCache
from .ranks import memory_named
from .store import ImageCache

_ADDRESS = re.compile(r' at 0x[0-9a-f]+')  # in a repr, where it differs from rank to rank
_opened: weakref.WeakSet[CacheRoom] = weakref.WeakSet()


@dataclass(eq=False)
class NodeCache:
    """The cache that all loaders of a run share with the other ranks of its node.

    Attributes:
        memory, disk: The most bytes in each. With a folder, memory holds only what must end with
            the run, or everything if the folder fails.
        name: What the node's ranks know the run by. Empty if there are no others.
        ranks: How many there are on the node.
        asked_for: See ``ImageCache``.
        option: What messages call the setting that names the folder.
    """

    memory: int
    folder: Folder | None = None
    disk: int = 0
    name: str = ''
    ranks: int = 1
    asked_for: bool = False
    option: str = 'gpuaug.cache_dir'
    _rooms: weakref.WeakSet[CacheRoom] = field(default_factory=weakref.WeakSet)
    _began: int = field(default_factory=time.time_ns)
    _has_warned: bool = False

    @property
    def size(self) -> int:
        return self.disk if self.folder else self.memory

    def divide(self, rooms: list[CacheRoom]) -> None:
        """Give these rooms their sizes, by their needs and their numbers of images.

        A need is an estimate, so all that is spare is handed out too. If there is too little, a set
        that takes at most half is still served whole, as validation's often is.
        """
        self._rooms = weakref.WeakSet(rooms)
        left, images = self.size, sum(room.entries for room in rooms)
        needed = sum(room.need for room in rooms)
        for room in sorted(rooms, key=lambda room: (room.is_guess, room.need)):
            if needed <= left:
                room.size = room.need + (left - needed) * room.entries // images
            elif 2 * room.need <= left and not room.is_guess:
                room.size = room.need
            else:
                room.size = left * room.entries // images
            room.node = self
            left, images, needed = left - room.size, images - room.entries, needed - room.need

    def open(self, room: CacheRoom, headroom: int) -> ImageCache | None:
        others = [other for other in self._rooms if other is not room]
        cache: ImageCache | None = self._in_memory(room, others, headroom)
        if cache is not None and self.folder is not None:
            # The smaller sets come later in an epoch, and must find their room still there.
            kept = sum(min(other.size, other.need) for other in others if other.size < room.size)
            try:
                cache = DiskCache(self.folder, self.disk - kept, self._began, cache)
            except OSError as error:
                self.warn(f'cannot be used ({error.strerror}), so this run caches in memory')
        if cache is not None:
            cache.holds_all = room.keeps_pixels and (room.is_guess or room.need <= cache.limit)
            cache.asked_for = self.asked_for
        return cache

    def warn(self, problem: str) -> None:
        """A run has one warning about its folder."""
        if self.folder is not None and not self._has_warned:
            self._has_warned = True
            log.warn(f'{self.option} {printable(self.folder.cache_dir)} {problem}.')

    def _in_memory(
        self, room: CacheRoom, others: list[CacheRoom], headroom: int
    ) -> MemoryCache | None:
        """Loaders share their memory if their fixed steps are the same, as their entries then are.

        Memory is never overwritten, since readers hold views of it. A loader whose steps are edited
        moves to another, and the first is freed when no loader is left in it.
        """
        opened = {other: other.in_memory for other in others if other.in_memory is not None}
        alike = [other for other in opened if other.steps == room.steps]
        if alike:
            memory: Memory | None = opened[alike[0]].memory
        elif self.name:
            memory = memory_named(f'{self.name} {room.steps}', self.memory)
        else:
            memory = Memory.create(self.memory)
        if memory is None:
            return None
        rest = {one.memory: one.used for one in opened.values() if one.memory is not memory}
        share = self.memory * sum(one.size for one in (room, *alike)) // max(self.size, 1)
        limit = min(share, self.memory - sum(rest.values()))
        return MemoryCache(memory, limit, headroom * self.ranks)


@dataclass(eq=False)
class CacheRoom:
    """One loader's part of its node's cache.

    Attributes:
        size: Its bytes, for all the node's ranks together. 0 if it has none.
        entries: How many images those ranks read.
        need: About what they take.
        is_guess: Whether that is only the size of whole images, of which crops will be kept.
        keeps_pixels: False if the device decodes, so that only files' bytes are worth keeping.
        settled: Whether the guards have decided its size.
        steps: The fixed steps for which ``cache`` was opened.
        use: Since the last report: the ``images`` that could have come from it, and the ``hits``.
        asked: ``'auto'``, or the bytes that a loader of plain PyTorch's was given for it.
    """

    size: int = 0
    entries: int = 0
    need: int = 0
    is_guess: bool = False
    keeps_pixels: bool = True
    settled: bool = False
    node: NodeCache | None = None
    cache: ImageCache | None = None
    steps: str = ''
    use: Counter[str] = field(default_factory=Counter)
    asked: str | int = 0

    @property
    def share(self) -> float:
        """The part of its set that it is expected to hold decoded."""
        if not self.keeps_pixels:
            return 0.0
        return min(self.size / self.need, 1.0) if self.need else float(self.size > 0)

    @property
    def holds_all(self) -> bool:
        return self.share == 1

    @property
    def in_memory(self) -> MemoryCache | None:
        cache = None if self.cache is None else self.cache.for_this_run
        return cache if isinstance(cache, MemoryCache) else None

    def open(self, steps: object, headroom: int) -> ImageCache | None:
        """The cache for these fixed steps. What other steps gave would only take its room.

        Args:
            headroom: The memory that the cache must leave free for this rank.
        """
        text = _ADDRESS.sub('', repr(steps))
        if self.size and (self.cache is None or text != self.steps):
            self.node, self.steps = self.node or NodeCache(self.size), text
            self.cache = self.node.open(self, headroom)
            _opened.add(self)
        return self.cache


def cached_bytes() -> tuple[int, int]:
    """What this process's image caches hold in memory, and what they are likely to take yet."""
    used: dict[Memory, int] = {}
    likely = 0
    for room in list(_opened):
        if (cache := room.in_memory) is not None:
            used[cache.memory] = cache.used
            likely += min(room.need, cache.limit) * (cache is room.cache)
    return sum(used.values()), max(likely - sum(used.values()), 0)
