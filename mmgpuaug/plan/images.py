"""Images of any sizes as strided views of one flat byte buffer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .geometry import Resample
from .pixel import DTYPE_NAMES, ITEM_SIZES, Pixel, movable

# EXIF orientation -> (transposed, rows reversed, columns reversed), in the upright frame.
_EXIF = np.array(
    [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 1],
     [1, 1, 0]],
    dtype=bool,
)  # fmt: skip


def upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    """The upright view of an H x W x C image that is stored in an EXIF orientation."""
    transposed, rows, columns = _EXIF[orientation].tolist()
    return (stored.swapaxes(0, 1) if transposed else stored)[:: 1 - 2 * rows, :: 1 - 2 * columns]


def stored_window(
    corner: np.ndarray, size: np.ndarray, whole: tuple[int, int], orientation: int
) -> list[int]:
    """Top, left, height and width in the stored image, of a window of the upright one."""
    transposed, *mirrored = _EXIF[orientation].tolist()
    corner, order = np.where(mirrored, whole - corner - size, corner), -1 if transposed else 1
    return corner.tolist()[::order] + size.tolist()[::order]


@dataclass(frozen=True)
class Images:
    """A ragged batch. Only ``data`` is on the device, so no shape needs a wait.

    Attributes:
        data: The flat buffer, as bytes.
        offsets: (N,) position of each image's first byte, a multiple of a value's size.
        sizes: (N, 2) height and width.
        strides: (N, 3) bytes from one row, column and channel to the next; any may be negative.
        writable: Whether the kernels own the buffer. If so, every image is contiguous HWC.
        spare: (N,) a second slot per image, for primitives that cannot work in place.
    """

    data: torch.Tensor
    offsets: np.ndarray
    sizes: np.ndarray
    strides: np.ndarray
    pixel: Pixel
    writable: bool = False
    spare: np.ndarray | None = None

    @classmethod
    def contiguous(
        cls, data: torch.Tensor, offsets: np.ndarray, sizes: np.ndarray, pixel: Pixel
    ) -> Images:
        """HWC images that start at ``offsets``."""
        strides = np.full((len(sizes), 3), ITEM_SIZES[pixel.dtype], dtype=np.int64)
        strides[:, 0] = sizes[:, 1] * pixel.nbytes
        strides[:, 1] = pixel.nbytes
        return cls(data, offsets, sizes, strides, pixel)

    @classmethod
    def from_arrays(cls, arrays: list[np.ndarray], masks: int = 0) -> Images:
        """A copy of HWC arrays, on the host."""
        data = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]).view('u1'))
        lengths = np.array([array.nbytes for array in arrays], dtype=np.int64)
        sizes = np.array([array.shape[:2] for array in arrays], dtype=np.int64)
        return cls.contiguous(data, lengths.cumsum() - lengths, sizes, _pixel(arrays[0], masks))

    @classmethod
    def over(cls, array: np.ndarray) -> Images:
        """One HWC array. It is copied only if it is not contiguous."""
        data = torch.from_numpy(np.require(array, requirements=['C', 'W']).reshape(-1).view('u1'))
        sizes = np.array([array.shape[:2]])
        return cls.contiguous(data, np.zeros(1, np.int64), sizes, _pixel(array))

    @classmethod
    def stored(
        cls, data: Any, offsets: np.ndarray, sizes: np.ndarray, pixel: Pixel, turns: np.ndarray
    ) -> Images:
        """Upright views, of ``sizes``, of HWC images that lie in the orientations ``turns``."""
        if (turns == 1).all():
            return cls.contiguous(data, offsets, sizes, pixel)
        stored = np.where(_EXIF[turns, :1], sizes[:, ::-1], sizes)
        return cls.contiguous(data, offsets, stored, pixel).oriented(turns)

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def channels(self) -> int:
        """The values in a pixel, those of masks included."""
        return self.pixel.depth

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.pixel.dtype)

    def is_contiguous(self) -> bool:
        """Whether each image's values follow each other, as H x W x C."""
        wanted = self.contiguous(self.data, self.offsets, self.sizes, self.pixel)
        return self.writable or bool((self.strides == wanted.strides).all())

    def first_channels(self, count: int) -> Images:
        """A read-only view of only these, and no mask."""
        pixel = Pixel(self.pixel.dtype, count)
        return Images(self.data, self.offsets, self.sizes, self.strides, pixel)

    def widened(self) -> Images:
        """A read-only view of grey images, with three equal channels."""
        pixel = Pixel(self.pixel.dtype, 3)
        return Images(self.data, self.offsets, self.sizes, self.strides * (1, 1, 0), pixel)

    def take(self, index: np.ndarray | slice) -> Images:
        """A read-only view of some of the images."""
        return Images(
            self.data, self.offsets[index], self.sizes[index], self.strides[index], self.pixel
        )

    def window(self, op: Resample) -> Images:
        """The cropped, mirrored and turned views that ``op`` reads."""
        strides = self.strides.copy()
        strides[op.transposed, :2] = strides[op.transposed, 1::-1]
        offsets = self.offsets + (op.origin * strides[:, :2]).sum(axis=1)
        strides[:, :2] *= op.direction
        return Images(self.data, offsets, op.length, strides, self.pixel)

    def oriented(self, orientations: np.ndarray) -> Images:
        """Upright views of images that are stored in the given EXIF orientations."""
        transposed, mirrored = _EXIF[orientations, 0], _EXIF[orientations, 1:]
        op = Resample(np.where(transposed[:, None], self.sizes[:, ::-1], self.sizes))
        op.transposed = transposed
        op.origin = mirrored * (op.length - 1)
        op.direction = 1 - 2 * mirrored
        return self.window(op)

    def channels_reversed(self) -> Images:
        """BGR seen as RGB, or the other way round."""
        offsets = self.offsets + (self.channels - 1) * self.strides[:, 2]
        return Images(self.data, offsets, self.sizes, self.strides * (1, 1, -1), self.pixel)

    def swapped(self, active: np.ndarray) -> Images:
        """The same batch with the ``active`` images living in their spare slots."""
        assert self.spare is not None
        return replace(
            self,
            offsets=np.where(active, self.spare, self.offsets),
            spare=np.where(active, self.offsets, self.spare),
        )

    def tensor(self, i: int) -> torch.Tensor:
        """Image ``i`` as H x W x C: a view, unless a stride is negative."""
        shape = [*self.sizes[i].tolist(), self.channels]
        return self._strided(int(self.offsets[i]), shape, self.strides[i].tolist())

    def stacked(self) -> torch.Tensor | None:
        """N x H x W x C, in the same way, if the images are alike and evenly spaced."""
        gaps = np.diff(self.offsets) if len(self) > 1 else np.zeros(1, dtype=np.int64)
        if any((rows != rows[0]).any() for rows in (gaps, self.sizes, self.strides)):
            return None
        shape = [len(self), *self.sizes[0].tolist(), self.channels]
        return self._strided(int(self.offsets[0]), shape, [int(gaps[0]), *self.strides[0].tolist()])

    def _strided(self, first: int, shape: list[int], strides: list[int]) -> torch.Tensor:
        backward = [axis for axis, stride in enumerate(strides) if stride < 0]
        start = first + sum((shape[axis] - 1) * strides[axis] for axis in backward)
        values, size = self.data.view(self.dtype), ITEM_SIZES[self.pixel.dtype]
        steps = [abs(stride) // size for stride in strides]
        view = values.as_strided(shape, steps, int(values.storage_offset()) + start // size)
        return movable(view).flip(backward).view(self.dtype) if backward else view

    def arrays(self) -> list[np.ndarray]:
        """Every image as an H x W x C view. The buffer must be on the host."""
        buffer, channels, dtype = self.data.numpy(), self.channels, np.dtype(self.pixel.dtype)
        rows = zip(self.offsets.tolist(), self.sizes.tolist(), self.strides.tolist(), strict=True)
        return [
            np.ndarray((*size, channels), dtype, buffer, offset, strides)
            for offset, size, strides in rows
        ]


def _pixel(array: np.ndarray, masks: int = 0) -> Pixel:
    return Pixel(DTYPE_NAMES[array.dtype], array.shape[2] - masks, masks)
