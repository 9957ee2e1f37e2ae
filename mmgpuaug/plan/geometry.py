"""The records of the primitives that move pixels.

Pairs are (y, x), and colours are in the image's own channel order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from .pixel import Pixel
from .stage import Stage

MOST_PIECES = 4
WHOLE = 1 << 16  # the weight of all the pieces of a blend
_PLAIN = Pixel()


class Interp(IntEnum):
    """A resampling filter. Pillow's smooth filters antialias; of OpenCV's, only area does."""

    CV2_NEAREST = 0
    PILLOW_NEAREST = 1
    CV2_BILINEAR = 2
    CV2_BICUBIC = 3
    PILLOW_BILINEAR = 4
    PILLOW_BICUBIC = 5
    PILLOW_LANCZOS = 6
    CV2_LANCZOS = 7
    CV2_AREA = 8
    CV2_AREA_ENLARGING = 9  # if either side grows, OpenCV blends two pixels along both

    @classmethod
    def named(cls, interpolation: str, backend: str = 'cv2') -> Interp:
        """The filter that mmcv uses for these two arguments."""
        return cls[f'{backend}_{interpolation}'.upper()]


def is_smooth_pillow(interp: np.ndarray | int) -> np.ndarray | bool:
    """These filters widen as they shrink, and round between their two passes."""
    return (interp >= Interp.PILLOW_BILINEAR.value) & (interp <= Interp.PILLOW_LANCZOS.value)


class Border(IntEnum):
    """What padding shows; the names are mmcv's ``padding_mode`` values."""

    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Resample(Stage):
    """Window, then at most one scaling, then crop, flip and pad. It starts as the identity.

    Along each output axis, the window holds the ``length`` source pixels
    ``origin + direction * k``; filter taps never leave it. It is scaled to ``scaled`` pixels.
    Output pixel ``o``, of ``size``, shows scaled pixel ``first + step * o`` when
    ``low <= o < high``, and padding otherwise. With ``transposed``, output rows run along source
    columns.
    """

    def __init__(self, sizes: np.ndarray, pixel: Pixel = _PLAIN) -> None:
        n = len(sizes)
        self.origin, self.first, self.low = np.zeros((3, n, 2), dtype=np.int64)
        self.direction, self.step = np.ones((2, n, 2), dtype=np.int64)
        self.length, self.scaled, self.high, self.size = (sizes.copy() for _ in range(4))
        self.transposed = np.zeros(n, dtype=bool)
        self.interp = np.full(n, Interp.CV2_BILINEAR.value)
        self.mask_interp = np.full(n, Interp.PILLOW_NEAREST.value)
        self.border = np.zeros(n, dtype=np.int64)
        self.fill = pixel.fills(n)  # it is read only where there is padding
        self.mask_fill = np.full(n, np.nan)  # NaN: the preprocessor's ignore value
        self.antialiased = False  # whether the recipe can ask for a smooth filter of Pillow's here
        self.rare_filters = False  # likewise for Lanczos or area
        self.to_float = False  # whether it writes float32, whatever it reads

    def reset(self, rows: np.ndarray | slice, sizes: np.ndarray) -> None:
        """Give new input sizes to rows that are still the identity."""
        self.length[rows] = self.scaled[rows] = self.high[rows] = self.size[rows] = sizes

    def scale(self, rows: np.ndarray | slice, size: np.ndarray, interp: Interp) -> None:
        """Make the output so far the window, and scale it. It must be unscaled and unpadded."""
        self.origin[rows] += self.direction[rows] * self.first[rows]
        self.direction[rows] *= self.step[rows]
        self.length[rows] = self.size[rows]
        self.first[rows] = self.low[rows] = 0
        self.step[rows] = 1
        self.scaled[rows] = self.high[rows] = self.size[rows] = size
        self.interp[rows] = interp
        self.antialiased |= bool(is_smooth_pillow(interp))
        self.rare_filters |= interp >= Interp.PILLOW_LANCZOS
        if interp == Interp.CV2_AREA:
            grows = (self.scaled[rows] > self.length[rows]).any(axis=1)
            self.interp[rows] = np.where(grows, Interp.CV2_AREA_ENLARGING.value, interp.value)

    def clear(self, rows: np.ndarray, sizes: np.ndarray) -> None:
        """Make ``rows`` the identity on images of ``sizes``."""
        for name, value in vars(Resample(sizes)).items():
            if isinstance(value, np.ndarray) and name != 'fill':
                getattr(self, name)[rows] = value

    def window(self) -> tuple[np.ndarray, np.ndarray]:
        """(N, 2) corner and size of what it reads of each image."""
        origin, length, _ = self._read()
        corner = np.minimum(origin, origin + self.direction * (length - 1))
        return self._by_source_axis(corner), self._by_source_axis(length)

    def within(self, corner: np.ndarray) -> Resample:
        """A copy for images that have been cut, from ``corner`` on, to no less than its window."""
        op = self.take(np.arange(len(corner)))
        origin, op.length, op.first = self._read()
        op.scaled = np.where(
            (self.scaled == self.length).all(axis=1)[:, None], op.length, op.scaled
        )
        op.origin = origin - self._by_source_axis(corner)
        return op

    def signatures(self) -> list[bytes]:
        """For each image, bytes that differ whenever the result can. The identity has none."""
        pairs = (self.origin, self.direction, self.length, self.scaled, self.first, self.step)
        rest = (
            self.low,
            self.high,
            self.size,
            self.transposed,
            self.interp,
            self.border,
            self.fill,
        )
        moved = (self.origin != 0) | (self.first != 0) | (self.direction != self.step)
        resized = (self.size != self.length) | (self.scaled != self.length) | (self.step != 1)
        active = (moved | resized | (self.low > 0) | (self.high < self.size)).any(axis=1)
        rows = zip(np.column_stack(pairs + rest), (active | self.transposed).tolist(), strict=True)
        return [row.tobytes() if changes else b'' for row, changes in rows]

    def _read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``origin``, ``length`` and ``first``, with an unscaled window cut to what is shown."""
        low, high = np.maximum(self.low, 0), np.minimum(self.high, self.size)
        shown = (self.scaled == self.length) & (low < high)
        cut = (shown.all(axis=1) & (self.border == Border.CONSTANT.value))[:, None]
        skipped = cut * (self.first + self.step * np.where(self.step > 0, low, high - 1))
        length = np.where(cut, high - low, self.length)
        return self.origin + self.direction * skipped, length, self.first - skipped

    def _by_source_axis(self, pairs: np.ndarray) -> np.ndarray:
        return np.where(self.transposed[:, None], pairs[:, ::-1], pairs)

    def is_view(self) -> bool:
        """Whether it only crops, flips and turns, so that a scaling can still join it."""
        unpadded = (self.low <= 0) & (self.high >= self.size)
        return bool(((self.scaled == self.length) & unpadded).all())

    def matrices(self) -> np.ndarray:
        """(N, 3, 3) maps from input to output (x, y, 1), where pixel i spans [i, i + 1)."""
        ratio = self.scaled / self.length * self.direction
        gain = ratio * self.step
        shift = (-ratio * (self.origin + (self.direction < 0)) - self.first) * self.step
        shift += self.step < 0
        matrices = np.zeros((len(gain), 3, 3))
        matrices[:, 0, 0], matrices[:, 1, 1] = gain[:, 1], gain[:, 0]
        matrices[:, :2, 2] = shift[:, ::-1]
        matrices[:, 2, 2] = 1
        if self.transposed.any():
            matrices[self.transposed] = matrices[self.transposed][:, :, [1, 0, 2]]
        return matrices

    def visible(self) -> np.ndarray:
        """(N, 4) the part of the output, as x0, y0, x1, y1, that is not padding."""
        low, high = np.maximum(self.low, 0), np.minimum(self.high, self.size)
        return np.concatenate([low[:, ::-1], high[:, ::-1]], axis=1)

    def nearest(self, i: int, axis: int) -> np.ndarray:
        """The window pixel that each scaled pixel copies, with each library's own rounding."""
        length, scaled = int(self.length[i, axis]), int(self.scaled[i, axis])
        if self.interp[i] == Interp.CV2_NEAREST:
            position = np.arange(scaled) * (1 / (scaled / length))
        else:
            position = np.full(scaled, length / scaled)
            position[0] /= 2
            position = position.cumsum()
        return np.minimum(position.astype(np.int64), length - 1)

    def enlarging_area(self, i: int, axis: int) -> np.ndarray:
        """The window position that each scaled pixel samples bilinearly, as OpenCV has it."""
        length, scaled = int(self.length[i, axis]), int(self.scaled[i, axis])
        at, zoom = np.arange(scaled), scaled / length
        first = np.floor(at * (1 / zoom))
        share = (at + 1 - (first + 1) * zoom).astype(np.float32)
        return np.minimum(first + np.where(share > 0, share - np.floor(share), 0), length - 1)


class Warp(Stage):
    """An affine map to ``size``. ``matrix`` is as ``cv2.warpAffine`` takes it.

    With OpenCV's filters, a tap outside the image reads ``fill``. With ``fades``, the sum of the
    other taps is then weighed once more by their share, as torchvision does on tensors.

    Pillow's filters, for 8-bit images, are those of ``Image.transform``. A position outside the
    image shows ``fill``, a tap outside it repeats the last pixel, and the sum is rounded down.
    """

    def __init__(self, n: int, pixel: Pixel = _PLAIN) -> None:
        self.active = np.zeros(n, dtype=bool)
        self.matrix = np.zeros((n, 3, 3))
        self.matrix[:] = np.eye(3)
        self.size = np.ones((n, 2), dtype=np.int64)
        self.interp = np.zeros(n, dtype=np.int64)
        self.fill, self.fades = pixel.fills(n), np.zeros(n, dtype=bool)
        self.resizes = False  # whether the recipe can ask for another size than the image has

    def matrices(self) -> np.ndarray:
        """As :meth:`Resample.matrices`; OpenCV puts pixel centres on the integers."""
        matrices = self.matrix.copy()
        matrices[:, :2, 2] += 0.5 - 0.5 * (matrices[:, :2, 0] + matrices[:, :2, 1])
        return matrices

    def visible(self) -> np.ndarray:
        """As :meth:`Resample.visible`; no limit for an image that is not warped."""
        size = np.where(self.active[:, None], self.size[:, ::-1], 1 << 31)
        return np.concatenate([np.zeros_like(size), size], axis=1)


@dataclass
class Pick(Stage):
    """Go on with the images ``rows``, which may repeat. No pixel is copied."""

    rows: np.ndarray


@dataclass
class Paste(Stage):
    """Make new uint8 images of ``size``, each from up to MOST_PIECES of the present ones.

    A pixel is the mean, rounded down, of the pieces that cover it, and ``fill`` if none does.

    Attributes:
        pieces: (N, MOST_PIECES) which images, or -1.
        corners: (N, MOST_PIECES, 2) where each starts. It must lie wholly inside.
        stencils: For some of the present images, a bit for each pixel, packed along each row. Such
            a piece hides the earlier ones where its bits are set, and does not show elsewhere. It
            must be the last of its result.
        blends: For some results, a weight for each piece and then a number to add, in parts of
            WHOLE. Their pieces lie exactly on each other, and give that sum, rounded down.
    """

    size: np.ndarray
    fill: np.ndarray
    pieces: np.ndarray
    corners: np.ndarray
    stencils: dict[int, np.ndarray] = field(default_factory=dict)
    blends: dict[int, Sequence[int]] = field(default_factory=dict)

    def of(self, i: int) -> list[list[int]]:
        """Image, top and left of each piece of result ``i``."""
        return np.column_stack([self.pieces[i], self.corners[i]])[self.pieces[i] >= 0].tolist()
