"""The batch that travels from a worker to the device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .images import Images


class Plane(NamedTuple):
    """Where a sample's masks or depth map lie, counted from the sample's first byte."""

    offset: int
    layers: int
    stored: str  # NumPy's name of the dtype in the buffer
    dtype: str  # and of the dtype that the dataset gave


class Jpeg(NamedTuple):
    """An image that is still encoded. Its bytes start at the sample's first byte."""

    length: int
    orientation: int
    path: str


@dataclass(frozen=True)
class PackedBatch:
    """Images of any sizes, with their masks, in one uint8 buffer.

    It is no Sequence or Mapping on purpose: collate functions and ``pin_memory`` take those apart.

    Attributes:
        images: The views. Those of encoded samples give only the upright size.
        starts: (N + 1,) the byte range of each sample.
        pipelines: The name of each sample's device pipeline.
        digests: Each image's content hash, where one was asked for.
        extras: Each sample's targets and worker-side geometry, if it has any.
        jpegs: For each sample that is still encoded, its record.
        staged: Whether it has been decoded and moved to its device.
    """

    images: Images
    starts: np.ndarray
    pipelines: list[str]
    digests: list[bytes | None]
    extras: list[dict[str, Any] | None]
    jpegs: list[Jpeg | None]
    staged: bool = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> torch.Tensor:
        """Source image ``i`` as C x H x W, which is what VisualizationHook asks for."""
        jpeg, start = self.jpegs[i], int(self.starts[i])
        if jpeg is not None:
            from torchcodec.decoders import decode_jpeg

            stored = (
                decode_jpeg([self.data[start : start + jpeg.length]])[0].permute(1, 2, 0).numpy()
            )
            upright = Images.from_arrays([stored]).oriented(np.array([jpeg.orientation]))
            return upright.channels_reversed().tensor(0).permute(2, 0, 1)
        return self.images.tensor(i).permute(2, 0, 1)

    @property
    def data(self) -> torch.Tensor:
        return self.images.data

    def with_data(self, data: torch.Tensor) -> PackedBatch:
        """The same batch in a copy of its buffer."""
        return replace(self, images=replace(self.images, data=data))

    def pin_memory(self) -> PackedBatch:
        return self.with_data(self.data.pin_memory())

    def part(self, start: int, stop: int) -> PackedBatch:
        """Samples ``start`` to ``stop``. If not yet staged, only their bytes will be uploaded."""
        rows = slice(start, stop)
        images, starts = self.images.take(rows), self.starts[start : stop + 1]
        if not self.staged:
            first, last = int(starts[0]), int(starts[-1])
            images = replace(images, data=self.data[first:last], offsets=images.offsets - first)
            starts = starts - first
        lists = self.pipelines[rows], self.digests[rows], self.extras[rows], self.jpegs[rows]
        return PackedBatch(images, starts, *lists, staged=self.staged)
