"""The Plan: what will happen to each image of a batch, as a short list of stages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..errors import UnlikeImagesError, UsageError, describe
from .geometry import Border, Interp, Warp
from .pixel import Pixel
from .planning import Planning
from .stage import Stage
from .stages import Call, Colour, ColourKind, Fill, Filter, Narrow, is_adaptive
from .staging import Staging


class Plan(Staging):
    """Collects what is to happen to the images of a batch, and merges it into few stages.

    A finished Plan is a value: it holds no pixels, samples or kernels, and can be sent to another
    process and run any number of times.

    Every method takes ``index``, the sorted positions of the images that it applies to, and
    arguments that broadcast to one row per position. Pairs are (y, x). ``index`` may be empty.

    Attributes:
        sizes: (N, 2) each image's height and width after the steps so far.
        channels: From 1 to 16.
        pixel: Its ``dtype`` is ``'uint8'``, ``'uint16'`` or ``'float32'``. The methods that change
            colours, and ``filter``, take only uint8 images with 1 or 3 channels.
        views: How many images each sample has, or 0 if it has one and no list. Of the rows, the
            first N are then the first views of the N samples, and so on.
        frames: Whether those views are a sample's frames, which stock stacks into one tensor.
        is_deep: Whether it needs more of the kernels than a classifier's 8-bit recipes do.
        is_rowwise: Whether each row comes from the source of that number, and from no other.
        label_swaps: Which images' segmentation labels change places, and the pairs that do.
        planning: It is there only while a DeviceTransform plans.

    Example:
        >>> plan = Plan(np.array([[40, 60], [30, 30]]), 3, np.random.default_rng(0))
        >>> plan.crop(np.array([0]), corner=(5, 5), size=(20, 10))
        >>> plan.sizes.tolist()
        [[20, 10], [30, 30]]
    """

    planning: Planning

    def __init__(
        self, sizes: np.ndarray, channels: int | Pixel, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__(
            sizes, channels if isinstance(channels, Pixel) else Pixel('uint8', channels)
        )
        self.views, self.is_deep = 0, not self.pixel.is_plain or bool(self.pixel.masks)
        self.is_rowwise, self.frames = True, False
        self.label_swaps: list[tuple[np.ndarray, Sequence[Sequence[int]]]] = []
        if rng is not None:
            self.planning = Planning(rng)

    @property
    def rng(self) -> np.random.Generator:
        """The generator of the step that is being planned."""
        return self.planning.rng

    @property
    def samples(self) -> Sequence[Any]:
        """While planning, each image's data sample or results dict."""
        return self.planning.samples

    @property
    def target_keys(self) -> list[str]:
        """While planning, the kinds of mask and shape that follow the images."""
        return list(self.planning.target_keys)

    @property
    def history(self) -> tuple | None:
        """While planning, the steps that came before, or None after a random one."""
        return self.planning.history

    def apply(self, steps: Iterable[Any], index: np.ndarray) -> None:
        """Plan the transforms ``steps``, in order. They may be stock's."""
        for step in steps:
            self.planning.add_step(step, self, index)

    def describe(self, i: int) -> str:
        """Names image ``i`` in a message."""
        return describe(self.samples[i]) if self.samples else f'image {i}'

    def values(self, key: str, index: np.ndarray, width: int = 1) -> np.ndarray:
        """(n, width) the numbers that the samples ``index`` hold under ``key``."""
        values = np.empty((len(index), width))
        for row, i in zip(values, index.tolist(), strict=True):
            row[:] = numbers_under(self.samples[i] if self.samples else {}, key, width)
        return values

    def take(self, index: np.ndarray) -> Plan:
        """A copy for the images ``index``. It must be rowwise."""
        taken = copy.copy(self)
        taken.sizes, taken.stages = self.sizes[index], [op.take(index) for op in self.stages]
        taken.label_swaps = [(swapped[index], pairs) for swapped, pairs in self.label_swaps]
        return taken

    def make_float(self) -> None:
        """The sources are integers, and become float32 in their first resample."""
        self._resample().to_float = True

    def crop(self, index: np.ndarray, corner: ArrayLike, size: ArrayLike) -> None:
        """Keep ``size`` pixels from ``corner`` on. The window must lie inside the image."""
        op, rows, corner = self._resample(), self._rows(index), np.asarray(corner)
        if (corner < 0).any() or (corner + np.asarray(size) > self.sizes[rows]).any():
            raise ValueError('The crop window leaves the image; pad before cropping.')
        op.first[rows] += op.step[rows] * corner
        op.low[rows] -= corner
        op.high[rows] -= corner
        op.size[rows] = size
        self._resized(op, rows)

    def scale(
        self,
        index: np.ndarray,
        size: ArrayLike,
        interp: Interp = Interp.CV2_BILINEAR,
        mask_interp: Interp = Interp.PILLOW_NEAREST,
    ) -> None:
        """Resize to ``size``. Masks take the pixel under each centre unless told otherwise."""
        op = self._resample(fresh=self._cursor.scaled or self._cursor.padded)
        rows = self._rows(index)
        op.scale(rows, np.maximum(size, 1), interp)
        op.mask_interp[rows] = interp if interp <= Interp.PILLOW_NEAREST else mask_interp
        self._cursor = self._cursor._replace(scaled=True)
        self._resized(op, rows)

    def flip(self, index: np.ndarray, axes: ArrayLike) -> None:
        """Mirror along the axes that are true: ``(False, True)`` is a horizontal flip."""
        op, rows, axes = self._resample(), self._rows(index), np.asarray(axes, dtype=bool)
        size, low, high = op.size[rows], op.low[rows], op.high[rows]
        op.first[rows] += axes * op.step[rows] * (size - 1)
        op.step[rows] *= 1 - 2 * axes
        op.low[rows], op.high[rows] = np.where(axes, (size - high, size - low), (low, high))

    def turn(self, index: np.ndarray, clockwise: bool = True) -> None:
        """Turn by a quarter."""
        # A scaling rounds after each axis, so a turn before it would not give the same pixels.
        op = self._resample(fresh=self._cursor.scaled)
        op.transposed[index] ^= True
        for pairs in (op.origin, op.direction, op.length, op.scaled, op.first, op.step, op.low,
                      op.high, op.size):  # fmt: skip
            pairs[index] = pairs[index, ::-1]
        self._resized(op, index)
        self.flip(index, (not clockwise, clockwise))

    def pad(
        self,
        index: np.ndarray,
        before: ArrayLike,
        after: ArrayLike,
        colour: ArrayLike = 0,
        border: Border = Border.CONSTANT,
        mask_fill: float = np.nan,
    ) -> None:
        """Add pixels at the top and left (``before``) and at the bottom and right."""
        op, rows = self._resample(fresh=self._cursor.padded), self._rows(index)
        before = np.asarray(before)
        op.first[rows] -= op.step[rows] * before
        op.low[rows] = before
        op.high[rows] = op.size[rows] + before
        op.size[rows] = op.high[rows] + np.asarray(after)
        op.border[rows], op.mask_fill[rows] = border, mask_fill
        self._set_colour(op.fill, rows, colour)
        self._cursor = self._cursor._replace(padded=True)
        self._resized(op, rows)

    def warp(
        self,
        index: np.ndarray,
        matrix: ArrayLike,
        interp: Interp = Interp.CV2_BILINEAR,
        colour: ArrayLike = 0,
        size: ArrayLike | None = None,
        fades: bool = False,
    ) -> None:
        """Apply 2 x 3 matrices as ``cv2.warpAffine`` does. By default it keeps the size."""
        op = self._stage(Warp, len(self), self.pixel)
        op.active[index] = True
        op.matrix[index, :2], op.size[index] = matrix, self.sizes[index]
        op.interp[index], op.fades[index] = interp, fades
        self._set_colour(op.fill, index, colour)
        if size is not None:
            op.size[index], op.resizes = size, True
            self._resized(op, index)

    def table(self, index: np.ndarray, tables: ArrayLike) -> None:
        """Look every value up in one table of 256, or in (n or 1, channels or 1, 256) tables.

        Entries are clipped to 0 to 255, and rounded down.
        """
        tables = np.asarray(tables)
        if tables.ndim == 2:  # its rows could be images or channels
            raise ValueError(
                f'Tables have shape {tables.shape}. Give (256,), (n, 1, 256) for one per image, '
                'or (1, channels, 256) for one per channel.'
            )
        if tables.dtype != np.uint8:
            tables = np.minimum(np.maximum(tables, 0), 255).astype(np.uint8)
        self._colour(index, ColourKind.TABLE).tables[index] = tables

    def hsv_tables(self, index: np.ndarray, tables: np.ndarray) -> None:
        """Look up OpenCV's 8-bit hue, saturation and value of BGR images in (n, 3, 256) tables."""
        op = self._colour(index, ColourKind.HSV)
        op.tables[index], op.hsv, self.is_deep = tables, True, True

    def mix_channels(self, index: np.ndarray, matrix: ArrayLike) -> None:
        """Make each pixel ``floor(matrix @ (*pixel, 1))``, for 3 x 4 matrices. Grey is skipped."""
        if self.channels > 1:
            self._colour(index, ColourKind.MATRIX).matrix[index] = matrix

    def grey(self, index: np.ndarray, weights: ArrayLike) -> None:
        """Make each channel ``floor(weights @ pixel)``, in float64. Grey images are skipped."""
        if self.channels > 1:
            self._colour(index, ColourKind.GREY).weights[index] = weights

    def adjust(
        self,
        index: np.ndarray,
        kind: ColourKind,
        amount: ArrayLike = 0,
        pillow: bool = False,
        in_floats: bool = False,
    ) -> None:
        """Shift the hue, or apply a table that is made from the image's histogram."""
        if kind != ColourKind.HUE or self.channels > 1:
            op = self._colour(index, kind)
            op.amount[index], op.pillow[index], op.in_floats[index] = amount, pillow, in_floats
            op.adaptive |= bool(is_adaptive(kind))

    def filter(
        self,
        index: np.ndarray,
        radius: ArrayLike,
        *,
        edge: ArrayLike = 1,
        centre: float = 0,
        factor: ArrayLike = 0,
        falloff: ArrayLike = 0,
        reflect: bool = False,
        framed: bool = False,
    ) -> None:
        """Smooth or sharpen; see :class:`Filter`."""
        self._require_plain()
        op = self._stage(Filter, len(self))
        op.active[index], op.radius[index], op.reflect[index] = True, radius, reflect
        op.edge[index], op.centre[index], op.factor[index] = edge, centre, factor
        op.falloff[index], op.framed[index] = falloff, framed

    def fill(
        self,
        index: np.ndarray,
        corner: ArrayLike,
        size: ArrayLike,
        colour: ArrayLike = 0,
        palette: np.ndarray | None = None,
        seed: ArrayLike | None = None,
    ) -> None:
        """Paint a box, cut to the image, with a colour or with noise; see :class:`Fill`."""
        op = self._stage(Fill, len(self), self.pixel)
        start = np.maximum(corner, 0)
        op.box[index, :2] = start
        op.box[index, 2:] = np.minimum(np.add(corner, size), self.sizes[index]) - start
        self._set_colour(op.colour, index, colour)
        if palette is not None:
            op.palette[index] = len(op.palettes)
            op.palettes.append(np.zeros((op.pixel.depth, palette.shape[1]), op.pixel.dtype))
            op.palettes[-1][: self.channels] = palette[: self.channels]
            op.seed[index] = self.rng.integers(1 << 31, size=len(index)) if seed is None else seed

    def narrow(self, index: np.ndarray) -> None:
        """Keep only the first channel. It must apply to every image."""
        self.convert(index, Narrow(), self.pixel._replace(channels=1))

    def call(self, index: np.ndarray, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Replace images of one size by ``function`` of their N x H x W x C tensor."""
        self.add(Call(index, function))

    def _rows(self, index: np.ndarray) -> np.ndarray | slice:
        return slice(None) if len(index) == len(self.sizes) else index

    def _colour(self, index: np.ndarray, kind: ColourKind) -> Colour:
        self._require_plain()
        op = self._stage(Colour, len(self), self.channels)
        op.kind[index] = kind
        return op

    def _set_colour(self, fills: np.ndarray, rows: np.ndarray | slice, colour: ArrayLike) -> None:
        """A grey image takes the first of three values. A mask's channel stays 0."""
        channels = self.channels
        fills[rows, :channels] = np.asarray(colour)[..., :channels] if np.ndim(colour) else colour

    def _require_plain(self) -> None:
        if not self.pixel.is_plain:
            raise UsageError(
                f'A step plans a change of colour, which has no meaning for {self.pixel}. It needs '
                "uint8 with 1 or 3 channels, which ScaleIntensity(dtype='uint8') can make."
            )

    def convert(self, index: np.ndarray, op: Stage, pixel: Pixel) -> None:
        """Add a stage that leaves ``pixel`` in every image. One buffer cannot hold two kinds."""
        if len(index) != len(self):
            raise UnlikeImagesError(f'only some of its images become {pixel}')
        self.add(op)
        self.pixel = pixel


def numbers_under(sample: Any, key: str, count: int) -> np.ndarray:
    """The ``count`` numbers that a results dict or data sample holds under ``key``."""
    value = sample.get(key)
    try:
        numbers = np.asarray(value, dtype=np.float64).reshape(count)
    except (TypeError, ValueError):
        numbers = np.full(count, np.nan)
    if not np.isfinite(numbers).all():
        raise UsageError(
            f'from_key={key!r} needs {count} finite number(s), but {describe(sample)} has '
            f"{value!r}. The dataset must give the key, and a PackRawInputs' meta_keys must "
            'list it.'
        )
    return numbers
