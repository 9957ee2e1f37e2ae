"""The images of a batch as they were loaded, with their masks, in one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .images import Images


class Layers(NamedTuple):
    """A sample's masks or depth map, before they are put in the buffer."""

    values: np.ndarray  # H x W or K x H x W, in the dtype that the buffer will hold
    dtype: str  # NumPy's name of the dtype that the model is to get


class Plane(NamedTuple):
    """Where a sample's :class:`Layers` lie, counted from the sample's first byte."""

    offset: int
    layers: int
    stored: str  # NumPy's name of the dtype in the buffer
    dtype: str


class Jpeg(NamedTuple):
    """An image that is still encoded. Its bytes start at the sample's first byte."""

    length: int
    orientation: int
    path: str


class Facts(NamedTuple):
    """All that planning may know of a batch.

    Attributes:
        sizes: (N, 2) each image's height and width.
        fields: For each sample, a dict or data sample that holds its own values.
        digests: Each image's content hash, where one was asked for.
        target_keys: The kinds of mask and shape that come with the images.
    """

    sizes: np.ndarray
    channels: int = 3
    fields: Sequence[Any] = ()
    digests: Sequence[bytes | None] = ()
    target_keys: Sequence[str] = ()


@dataclass(frozen=True)
class Sources:
    """Images of any sizes, with their masks, in one uint8 buffer.

    Attributes:
        images: The views. Those of encoded samples give only the upright size.
        starts: (N + 1,) the byte range of each sample.
        digests: Each image's content hash, where one was asked for.
        extras: Each sample's targets and the geometry of earlier steps, if it has any.
        jpegs: For each sample that is still encoded, its record.
        staged: Whether it has been decoded and moved to its device.
        slot: The slot of the ring that holds the buffer, if one does.
    """

    images: Images
    starts: np.ndarray
    digests: list[bytes | None]
    extras: list[dict[str, Any] | None]
    jpegs: list[Jpeg | None]
    staged: bool = False
    slot: Any = None

    def __len__(self) -> int:
        return len(self.images)

    def __getstate__(self) -> dict:
        return {**vars(self), 'slot': None}  # a copy has memory of its own

    @property
    def data(self) -> torch.Tensor:
        return self.images.data

    def with_data(self, data: Any, slot: Any = None) -> Sources:
        """The same images in another buffer."""
        return replace(self, images=replace(self.images, data=data), slot=slot)

    def part(self, start: int, stop: int) -> Sources:
        """Samples ``start`` to ``stop``. If not yet staged, only their bytes will be uploaded."""
        rows = slice(start, stop)
        images, starts = self.images.take(rows), self.starts[start : stop + 1]
        if not self.staged:
            first, last = int(starts[0]), int(starts[-1])
            images = replace(images, data=self.data[first:last], offsets=images.offsets - first)
            starts = starts - first
        lists = self.digests[rows], self.extras[rows], self.jpegs[rows]
        return Sources(images, starts, *lists, staged=self.staged, slot=self.slot)
