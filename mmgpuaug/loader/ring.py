"""The ring: shared memory that lasts as long as its loader, in slots that workers decode into.

The training process alone keeps track of the slots. It lends one with each batch's indices, and
nobody ever waits for one.
"""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import weakref
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import log
from ..files.shared import MADV_POPULATE_WRITE, SharedFile
from ..files.tensors import keep_tensors_out_of_shm, shared_bytes
from ..kernels import host_buffer
from . import pinning

_REMEMBERED, _TOLERATED = 16, 3  # of the last so many batches, so many may be too large
_HEADROOM = 1.2


class Place(NamedTuple):
    """A slot's bytes in the ring's file."""

    offset: int
    size: int


def one_off_buffer(size: int, device: torch.device) -> torch.Tensor:
    """Bytes for a batch that has no slot. Outside a worker, those for CUDA are pinned."""
    if torch.utils.data.get_worker_info() is not None:
        keep_tensors_out_of_shm()
        return shared_bytes(size)
    if device.type == 'cuda':
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return host_buffer(size)


class RingFile:
    """A worker's side of the ring.

    It maps the slots itself: CUDA may keep the pages that it has pinned from a forked child.
    """

    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self._maps: dict[Place, mmap.mmap] = {}

    def buffer(self, place: Place, size: int) -> torch.Tensor:
        """The first ``size`` bytes of a slot."""
        if place not in self._maps:
            keep_tensors_out_of_shm()  # for any that travel beside the slot
            # The ring has outgrown any slots of a smaller size.
            self._maps = {old: m for old, m in self._maps.items() if old.size >= place.size}
            self._maps[place] = self.file.map(*place)
            with contextlib.suppress(OSError):  # all page faults in one call, where Linux can
                self._maps[place].madvise(MADV_POPULATE_WRITE)
        return torch.from_numpy(np.frombuffer(self._maps[place], np.uint8, size))


class Slot:
    """Room for one batch.

    Attributes:
        borrower: Stands for the workers that may be writing to it.
        uploads: The CUDA events that follow the copies out of it.
        needs_pinned_copy: Whether it should have been pinned, and could not be.
    """

    def __init__(self, file: SharedFile, place: Place) -> None:
        self.place, self._map = place, file.map(*place)
        self.memory = np.frombuffer(self._map, np.uint8)
        self.borrower: object | None = None
        self.uploads: list[Any] = []
        self.needs_pinned_copy = False
        self._view: weakref.ref[np.ndarray] | None = None
        self._unpin: Any = None

    def is_free(self) -> bool:
        if self.borrower is not None or (self._view is not None and self._view() is not None):
            return False
        # In this order: whoever adds an event holds the view until then.
        self.uploads[:] = [event for event in self.uploads if not event.query()]
        return not self.uploads

    def view(self, size: int) -> torch.Tensor:
        """Its first ``size`` bytes. It is not free while they, or any view of them, are alive."""
        view = self.memory[:size]
        self._view = weakref.ref(view)
        return torch.from_numpy(view)

    def pin(self, device: torch.device, check: bool) -> str:
        problem = pinning.register(self.memory, device, check)
        if not problem:
            self._unpin = weakref.finalize(self, _unpin, os.getpid(), self.memory, self.uploads)
            self._unpin.atexit = False
        return problem

    def release(self) -> None:
        """Give the pages back to the system, although workers may still have them mapped."""
        if self._unpin is not None:
            self._unpin()
        with contextlib.suppress(OSError):
            self._map.madvise(mmap.MADV_REMOVE)


def _unpin(pid: int, memory: np.ndarray, uploads: list) -> None:
    if os.getpid() == pid:
        for event in uploads:
            event.synchronize()
        pinning.unregister(memory.ctypes.data)


class Ring:
    """Makes slots as they are first needed, and lends them.

    Attributes:
        slot_bytes: The size of a slot. The worker guard sets it. It grows if several batches in a
            short time do not fit, since their one-off buffers would take more.
        lasting: Whether the slots are kept while the loader has no workers.
        device: If it is CUDA, each slot is pinned, once.
    """

    def __init__(self) -> None:
        self.slot_bytes, self.lasting, self.device = 0, True, torch.device('cpu')
        self.slots: dict[Place, Slot] = {}
        self._file: SharedFile | None = None
        self._end = 0
        self._pinned, self._cannot_pin = False, False
        self._recent: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)

    @property
    def file(self) -> SharedFile | None:
        """None on a system that has no such files, where all batches take one-off buffers."""
        self._file = self._file or SharedFile.create()
        return self._file

    def lend(self, borrower: object, most: int) -> Place | None:
        """A slot that nothing uses, if there is one or there are fewer than ``most``."""
        self.release(below=self.slot_bytes)
        fitting = (slot for slot in self.slots.values() if slot.place.size >= self.slot_bytes)
        slot = next(filter(Slot.is_free, fitting), None)
        if slot is None and self.slot_bytes and len(self.slots) < most:
            slot = self._add()
        if slot is None:
            return None
        slot.borrower = borrower
        return slot.place

    def receive(self, place: Place | None, size: int, typical: bool = True) -> Slot | None:
        """A worker has made a batch of ``size`` bytes. Returns the slot if the batch lies in it.

        Args:
            typical: Whether later batches will be like it, so that slots should fit it.
        """
        self._recent.append(size * typical)
        larger = [recent for recent in self._recent if recent > self.slot_bytes]
        if len(larger) > (_TOLERATED if self.slot_bytes else 0):
            self.slot_bytes = int(median(larger) * _HEADROOM)
        if place is None:
            return None
        slot = self.slots[place]
        slot.borrower = None
        return slot if 0 < size <= place.size else None

    def reclaim(self, borrower: object) -> None:
        """These workers have ended or are idle, so the batches still owed will never come."""
        for slot in list(self.slots.values()):
            if slot.borrower is borrower:
                slot.borrower = None

    def release(self, below: float = float('inf')) -> None:
        """Free the unused slots that are smaller than ``below``."""
        for place, slot in list(self.slots.items()):
            if place.size < below and slot.is_free():
                self.slots.pop(place).release()

    def _add(self) -> Slot | None:
        size = -(-self.slot_bytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        place, file = Place(self._end, size), self.file
        if file is None or not file.reserve(*place, headroom=size):  # for a one-off buffer
            return None
        slot = Slot(file, place)
        self._end, self.slots[place] = self._end + size, slot
        if self.device.type == 'cuda':
            self._pin(slot)
        return slot

    def _pin(self, slot: Slot) -> None:
        problem = '' if self._cannot_pin else slot.pin(self.device, check=not self._pinned)
        if problem:
            log.warn(
                f'shared memory cannot be pinned here ({problem}). Each batch is copied to a '
                'pinned buffer before its upload, which takes some time of the training process.'
            )
        self._pinned, self._cannot_pin = True, self._cannot_pin or bool(problem)
        slot.needs_pinned_copy = self._cannot_pin
