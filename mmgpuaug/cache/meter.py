"""Stands for the image cache while the guards measure."""

from __future__ import annotations

import numpy as np

from .store import ImageCache


class Meter:
    """It keeps nothing, and counts the room that all that is put in it would take."""

    holds_all = True

    def __init__(self, asked_for: bool = False) -> None:
        self.asked_for = asked_for
        self._lengths: dict[bytes, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(map(ImageCache.room_for, self._lengths.values()))

    @property
    def for_this_run(self) -> Meter:
        return self

    def __contains__(self, key: bytes) -> bool:
        return False

    def get(self, key: bytes) -> None:
        return None

    get_bytes = get

    def put(self, key: bytes, array: np.ndarray) -> None:
        self._lengths[key] = array.nbytes

    def put_bytes(self, key: bytes, data: bytes) -> None:
        self._lengths[key] = len(data)

    def has_room(self, nbytes: int) -> bool:
        return True
