"""The images of a batch as they were loaded, with their masks, in one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .images import Images
from .pixel import Pixel
from .shortcut import Shortcut


class Layers(NamedTuple):
    """A sample's masks or depth map, before they are put in the buffer."""

    values: np.ndarray  # H x W or K x H x W, in the dtype that the buffer will hold
    dtype: str  # NumPy's name of the dtype that the model is to get


class Plane(NamedTuple):
    """Where a sample's :class:`Layers` lie, counted from the sample's first byte.

    Only the window of ``size`` from ``corner`` on is held.
    """

    offset: int
    layers: int
    stored: str  # NumPy's name of the dtype in the buffer
    dtype: str
    corner: tuple[int, ...]
    size: tuple[int, ...]


class Jpeg(NamedTuple):
    """An image that is still encoded. Its bytes start at the sample's first byte."""

    length: int
    orientation: int
    path: str
    whole: tuple[int, int]  # the upright size
    window: list[int]  # top, left, height and width of what to decode, as the file stores it


class Facts(NamedTuple):
    """All that planning may know of a batch.

    Attributes:
        sizes: (N, 2) each image's height and width.
        pixel: What the first step is to find.
        fields: For each sample, a dict or data sample that holds its own values.
        digests: The hash of each image's pixels, where one was asked for and they are decoded.
        target_keys: The kinds of mask and shape that come with the images.
        files: The hash of each image's file, likewise.
        training: Whether the batch is for training. A worker does not know.
        to_float: Whether they are held as integers, though ``pixel`` is float32.
    """

    sizes: np.ndarray
    pixel: Pixel = Pixel()
    fields: Sequence[Any] = ()
    digests: Sequence[bytes | None] = ()
    target_keys: Sequence[str] = ()
    files: Sequence[bytes | None] = ()
    training: bool = True
    to_float: bool = False


@dataclass(frozen=True)
class Sources:
    """Images of any sizes, with their masks, in one uint8 buffer.

    Attributes:
        images: The views of what is held. Those of encoded samples give only its size.
        sizes: (N, 2) the size of each whole image.
        starts: (N + 1,) the byte range of each sample.
        digests, files: See :class:`Facts`.
        extras: Each sample's targets and the geometry of earlier steps, if it has any.
        jpegs: For each sample that is still encoded, its record.
        shortcut: If not all of every image is held, what is.
        staged: Whether it has been decoded and moved to its device.
        slot: The slot of the ring that holds the buffer, if one does.
        to_float: Whether the first step is to find the images as float32.
    """

    images: Images
    sizes: np.ndarray
    starts: np.ndarray
    digests: list[bytes | None]
    files: list[bytes | None]
    extras: list[dict[str, Any] | None]
    jpegs: list[Jpeg | None]
    shortcut: Shortcut | None = None
    staged: bool = False
    slot: Any = None
    to_float: bool = False

    def __len__(self) -> int:
        return len(self.images)

    def __getstate__(self) -> dict:
        return {**vars(self), 'slot': None}  # a copy has memory of its own

    @property
    def data(self) -> torch.Tensor:
        return self.images.data

    def facts(self, fields: Sequence[Any], target_keys: Sequence[str]) -> Facts:
        pixel = self.images.pixel._replace(dtype='float32') if self.to_float else self.images.pixel
        return Facts(
            self.sizes, pixel, fields, self.digests, target_keys, self.files, to_float=self.to_float
        )

    def with_data(self, data: Any, slot: Any = None) -> Sources:
        """The same images in another buffer."""
        return replace(self, images=replace(self.images, data=data), slot=slot)

    def once_decoded(self) -> tuple[Images, int]:
        """The views when the encoded images are decoded, and how much of this buffer they need.

        Their buffer will hold this one, unless it has only files in it, and then those images.
        """
        images, total = self.images, int(self.starts[-1])
        jpegs = [jpeg for jpeg in self.jpegs if jpeg is not None]
        if not jpegs:
            return images, total
        rows = np.flatnonzero([jpeg is not None for jpeg in self.jpegs])
        kept = 0 if sum(jpeg.length for jpeg in jpegs) == total else total
        lengths, turns = 3 * images.sizes[rows].prod(axis=1), [j.orientation for j in jpegs]
        starts = kept + lengths.cumsum() - lengths
        decoded = Images.stored(None, starts, images.sizes[rows], Pixel(), np.array(turns))
        offsets, strides = images.offsets.copy(), images.strides.copy()
        offsets[rows], strides[rows] = decoded.offsets, decoded.strides
        return replace(images, offsets=offsets, strides=strides), kept

    def part(self, start: int, stop: int) -> Sources:
        """Samples ``start`` to ``stop``. If not yet staged, only their bytes will be uploaded."""
        rows = slice(start, stop)
        images, starts = self.images.take(rows), self.starts[start : stop + 1]
        if not self.staged:
            first, last = int(starts[0]), int(starts[-1])
            images = replace(images, data=self.data[first:last], offsets=images.offsets - first)
            starts = starts - first
        lists = self.digests[rows], self.files[rows], self.extras[rows], self.jpegs[rows]
        shortcut = self.shortcut and self.shortcut.take(rows)
        rest = shortcut, self.staged, self.slot, self.to_float
        return Sources(images, self.sizes[rows], starts, *lists, *rest)
