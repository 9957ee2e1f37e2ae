"""The images of a batch as they were loaded, in one buffer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .images import Images
from .pixel import Pixel
from .shortcut import Shortcut


class Jpeg(NamedTuple):
    """An image that is still encoded. Its bytes start at the sample's first byte."""

    length: int
    orientation: int
    path: str
    whole: tuple[int, int]  # the upright size
    window: list[int]  # top, left, height and width of what to decode, as the file stores it
    kind: str  # what decoders may treat differently, such as '4:2:0 progressive'


@dataclass(frozen=True)
class Sources:
    """Images of any sizes in one uint8 buffer.

    Attributes:
        images: The views of what is held. Those of encoded samples give only its size.
        starts: (N + 1,) the byte range of each sample.
        jpegs: For each sample that is still encoded, its record.
        shortcut: If not all of every image is held, what is.
        staged: Whether it has been decoded and moved to its device.
        slot: The slot of the ring that holds the buffer, if one does.
        decoder: What is to decode the encoded samples, if their loader has said.
    """

    images: Images
    starts: np.ndarray
    jpegs: list[Jpeg | None]
    shortcut: Shortcut | None = None
    staged: bool = False
    slot: Any = None
    decoder: Any = None

    @classmethod
    def held(cls, images: Images) -> Sources:
        """Images that are on their device already."""
        return cls(images, np.zeros(len(images) + 1, np.int64), [None] * len(images), staged=True)

    def __len__(self) -> int:
        return len(self.images)

    def __getstate__(self) -> dict:
        return {**vars(self), 'slot': None, 'decoder': None}  # a copy has memory of its own

    @property
    def data(self) -> torch.Tensor:
        return self.images.data

    def with_data(self, data: Any, slot: Any = None) -> Sources:
        """The same images in another buffer."""
        return replace(self, images=replace(self.images, data=data), slot=slot)

    def encoded(self) -> tuple[list[np.ndarray], list[Jpeg]]:
        """The bytes and the record of each image that is still encoded."""
        buffer, places = self.data.numpy(), zip(self.starts.tolist(), self.jpegs, strict=False)
        files = [buffer[start : start + jpeg.length] for start, jpeg in places if jpeg]
        return files, list(filter(None, self.jpegs))

    def once_decoded(self) -> tuple[Images, int, int]:
        """The views when the encoded images are decoded, and the two parts of their buffer.

        The first part is this buffer, less any files at its end, and the second holds the decoded
        images. Both are given as a number of bytes.
        """
        images, turns = self.images, np.array([j.orientation if j else 0 for j in self.jpegs])
        rows, others = np.flatnonzero(turns), np.flatnonzero(turns == 0)
        kept = int(self.starts[others[-1] + 1 if len(others) else 0])
        if not len(rows):
            return images, kept, 0
        lengths = 3 * images.sizes[rows].prod(axis=1)
        starts = kept + lengths.cumsum() - lengths
        decoded = Images.stored(None, starts, images.sizes[rows], Pixel(), turns[rows])
        offsets, strides = images.offsets.copy(), images.strides.copy()
        offsets[rows], strides[rows] = decoded.offsets, decoded.strides
        return replace(images, offsets=offsets, strides=strides), kept, int(lengths.sum())

    def part(self, start: int, stop: int) -> Sources:
        """Samples ``start`` to ``stop``. If not yet staged, only their bytes will be uploaded."""
        rows = slice(start, stop)
        images, starts = self.images.take(rows), self.starts[start : stop + 1]
        if not self.staged:
            first, last = int(starts[0]), int(starts[-1])
            images = replace(images, data=self.data[first:last], offsets=images.offsets - first)
            starts = starts - first
        shortcut = self.shortcut and self.shortcut.take(rows)
        return replace(
            self, images=images, starts=starts, jpegs=self.jpegs[rows], shortcut=shortcut
        )
