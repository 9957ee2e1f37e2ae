"""The Plan: what will happen to each image of a batch, as a short list of stages."""

from __future__ import annotations

import copy
import itertools
import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..errors import UsageError, describe
from .planning import Planning, extended
from .randomness import Key, Stream
from .sources import Facts
from .stages import (
    Border,
    Call,
    Colour,
    ColourKind,
    Fill,
    Filter,
    Interp,
    Narrow,
    Resample,
    Stage,
    Warp,
    is_adaptive,
)

S = TypeVar('S', bound=Stage)
T = TypeVar('T')


class _Cursor(NamedTuple):
    """The last stage that the current branch used, and what it holds there if it resamples."""

    position: int = -1
    scaled: bool = False
    padded: bool = False


class Plan:
    """Collects the steps that transforms draw, and merges them into few stages.

    A finished Plan is a value: it holds no pixels, samples or kernels, and can be sent to another
    process and run any number of times.

    Every method takes ``index``, the sorted positions of the images that it applies to, and
    arguments that broadcast to one row per position. Pairs are (y, x). The stages depend on the
    calls made and never on ``index``, so call a method even when ``index`` is empty: the number
    of launches then belongs to the recipe and not to the draw.

    Attributes:
        sizes: (N, 2) each image's height and width after the steps so far.
        channels: 1 or 3.
        flips: For each image, RandomFlip's net flip: bit 0 is horizontal and bit 1 vertical. None
            until a RandomFlip has run.
        batch_sizes: What RandomBatchResize has drawn, by its turn and its list of sizes.
        batch_resizes: For each image, how many of those steps it has had. None before the first.
        label_swaps: Which images' segmentation labels change places, and the pairs that do.
        source_crops: (N, 4) the box of its source that a network has cut each image to, or NaN.
        tally: What a worker has counted while it planned.

    Example:
        >>> plan = Plan(np.array([[40, 60], [30, 30]]), 3, np.random.default_rng(0))
        >>> plan.crop(np.array([0]), corner=(5, 5), size=(20, 10))
        >>> plan.sizes.tolist()
        [[20, 10], [30, 30]]
    """

    planning: Planning

    def __init__(self, sizes: np.ndarray, channels: int, rng: np.random.Generator | Key) -> None:
        self.sizes = sizes.copy()
        self.channels = channels
        self.stages = []
        self.sealed = 0  # stages before this one take no more steps
        self.scale_factors = np.ones(sizes.shape)
        self.flips: np.ndarray | None = None
        self.batch_sizes: dict[tuple, np.ndarray] = {}
        self.batch_resizes: np.ndarray | None = None
        self.source_crops: np.ndarray | None = None
        self.label_swaps: list[tuple[np.ndarray, Sequence[Sequence[int]]]] = []
        self.tally: Counter[str] = Counter()
        self.planning = Planning(Facts(sizes, channels), Stream(rng))
        self._cursor = _Cursor()

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def stages(self) -> list[Stage]:
        """What will happen to the images, in order."""
        return pickle.loads(zlib.decompress(self._folded))

    def fold(self) -> None:
        """Keep the stages as a few bytes until they are next read, which they may never be."""
        self._folded = zlib.compress(pickle.dumps(self.stages), level=1)
        del self.stages

    @property
    def rng(self) -> np.random.Generator:
        """The generator of the step that is being planned."""
        return self.planning.stream.rng

    @property
    def samples(self) -> Sequence[Any]:
        """While planning, each image's data sample or results dict."""
        return self.planning.facts.fields

    @property
    def target_keys(self) -> list[str]:
        """While planning, the kinds of mask and shape that follow the images."""
        return list(self.planning.facts.target_keys)

    @property
    def history(self) -> tuple | None:
        """While planning, the steps that this branch has had, or None after a random one."""
        return self.planning.history

    def apply(self, steps: Iterable[Any], index: np.ndarray) -> None:
        """Plan the transforms ``steps``, in order. Each draws from a stream of its own."""
        planning, outer = self.planning, self.planning.stream
        for step in steps:
            planning.stream, noted = outer.next_inner(), planning.note.value
            step.plan(self, index)
            if planning.note.value is noted:
                planning.note.value = None
            planning.history = extended(planning.history, [step])
        planning.stream = outer

    def branches(self, alternatives: Iterable[T]) -> Iterator[T]:
        """Iterate over alternatives that plan disjoint sets of images, so they share stages."""
        start, history = self._cursor, self.planning.history
        ends = [start]
        for alternative in alternatives:
            self._cursor, self.planning.history = start, history
            yield alternative
            ends.append(self._cursor)
        last = max(ends).position
        ends = [end for end in ends if end.position == last]
        self._cursor = _Cursor(last, any(e.scaled for e in ends), any(e.padded for e in ends))

    def describe(self, i: int) -> str:
        """Names image ``i`` in a message."""
        return describe(self.samples[i]) if self.samples else f'image {i}'

    def values(self, key: str, index: np.ndarray, width: int = 1) -> np.ndarray:
        """(n, width) the numbers that the samples ``index`` hold under ``key``."""
        values, fields = np.empty((len(index), width)), self.samples
        for row, i in zip(values, index.tolist(), strict=True):
            value = fields[i].get(key) if fields else None
            try:
                row[:] = np.asarray(value, dtype=np.float64).reshape(width)
            except (TypeError, ValueError):
                row[:] = np.nan
            if not np.isfinite(row).all():
                raise UsageError(
                    f'from_key={key!r} needs {width} finite number(s), but {self.describe(i)} has '
                    f"{value!r}. The dataset must give the key, and the pack step's meta_keys must "
                    'list it.'
                )
        return values

    def take(self, index: np.ndarray) -> Plan:
        """A copy for the images ``index``."""
        taken = copy.copy(self)
        taken.sizes, taken.scale_factors = self.sizes[index], self.scale_factors[index]
        taken.stages = [op.take(index) for op in self.stages]
        taken.tally, taken.batch_sizes = self.tally.copy(), self.batch_sizes.copy()
        for name in ('flips', 'source_crops', 'batch_resizes'):
            setattr(taken, name, None if vars(self)[name] is None else vars(self)[name][index])
        taken.label_swaps = [(swapped[index], pairs) for swapped, pairs in self.label_swaps]
        return taken

    def seal(self) -> None:
        """Close the stages so far to further steps, so that they can run.

        A lone resample that only crops, flips and turns stays open: whoever wants a look at the
        images can join a scaling to a copy of it, and nothing need be written at full size.
        """
        fresh = self.stages[self.sealed :]
        if not (len(fresh) == 1 and isinstance(fresh[0], Resample) and fresh[0].is_view()):
            self.sealed = len(self.stages)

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
        self.scale_factors[rows] *= op.size[rows] / self.sizes[rows]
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
                      op.high, op.size, self.scale_factors):  # fmt: skip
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
        op.fill[rows, :3], op.border[rows], op.mask_fill[rows] = colour, border, mask_fill
        self._cursor = self._cursor._replace(padded=True)
        self._resized(op, rows)

    def warp(
        self,
        index: np.ndarray,
        matrix: ArrayLike,
        interp: Interp = Interp.CV2_BILINEAR,
        colour: ArrayLike = 0,
    ) -> None:
        """Apply 2 x 3 matrices as ``cv2.warpAffine`` does, keeping the size."""
        op = self._stage(Warp, len(self))
        op.active[index] = True
        op.matrix[index, :2], op.size[index] = matrix, self.sizes[index]
        op.interp[index], op.fill[index, :3] = interp, colour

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

    def mix_channels(self, index: np.ndarray, matrix: ArrayLike) -> None:
        """Make each pixel ``floor(matrix @ (*pixel, 1))``, for 3 x 4 matrices. Grey is skipped."""
        if self.channels == 3:
            self._colour(index, ColourKind.MATRIX).matrix[index] = matrix

    def grey(self, index: np.ndarray, weights: ArrayLike) -> None:
        """Make each channel ``floor(weights @ pixel)``, in float64. Grey images are skipped."""
        if self.channels == 3:
            self._colour(index, ColourKind.GREY).weights[index] = weights

    def adjust(
        self, index: np.ndarray, kind: ColourKind, amount: ArrayLike = 0, pillow: bool = False
    ) -> None:
        """Shift the hue, or apply a table that is made from the image's histogram."""
        if kind != ColourKind.HUE or self.channels == 3:
            op = self._colour(index, kind)
            op.amount[index], op.pillow[index] = amount, pillow
            op.adaptive |= bool(is_adaptive(kind))

    def filter(
        self,
        index: np.ndarray,
        radius: ArrayLike,
        *,
        edge: ArrayLike = 1,
        centre: float = 0,
        factor: ArrayLike = 0,
        reflect: bool = False,
    ) -> None:
        """Smooth or sharpen; see :class:`Filter`."""
        op = self._stage(Filter, len(self))
        op.active[index], op.radius[index], op.reflect[index] = True, radius, reflect
        op.edge[index], op.centre[index], op.factor[index] = edge, centre, factor

    def fill(
        self,
        index: np.ndarray,
        corner: ArrayLike,
        size: ArrayLike,
        colour: ArrayLike = 0,
        palette: np.ndarray | None = None,
    ) -> None:
        """Paint a box, cut to the image, with a colour or with noise; see :class:`Fill`."""
        op = self._stage(Fill, len(self))
        start = np.maximum(corner, 0)
        op.box[index, :2] = start
        op.box[index, 2:] = np.minimum(np.add(corner, size), self.sizes[index]) - start
        op.colour[index, :3] = colour
        if palette is not None:
            op.palette[index] = len(op.palettes)
            op.palettes.append(palette)
            op.seed[index] = self.rng.integers(1 << 31, size=len(index))

    def narrow(self, index: np.ndarray) -> None:
        """Keep only the first channel. It must apply to every image."""
        if len(index) != len(self):
            raise ValueError('Only some images of a batch would lose channels; keep them all.')
        self._append(Narrow())
        self.channels = 1

    def call(self, index: np.ndarray, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Replace images of one size by ``function`` of their N x H x W x C uint8 tensor."""
        self._append(Call(index, function))

    def geometry(self) -> list[Resample | Warp]:
        """The stages that move pixels."""
        return [op for op in self.stages if isinstance(op, Resample | Warp)]

    def leading_resamples(self) -> list[Resample]:
        """The stages before the first that does anything else."""
        return list(itertools.takewhile(lambda op: isinstance(op, Resample), self.stages))  # type: ignore[arg-type]

    def matrices(self) -> np.ndarray:
        """(N, 3, 3) maps from source to output (x, y, 1), where pixel i spans [i, i + 1)."""
        steps = [op.matrices() for op in self.geometry()]
        total = steps[0] if steps else np.tile(np.eye(3), (len(self), 1, 1))
        for step in steps[1:]:
            total = step @ total
        return total

    def _rows(self, index: np.ndarray) -> np.ndarray | slice:
        return slice(None) if len(index) == len(self.sizes) else index

    def _colour(self, index: np.ndarray, kind: ColourKind) -> Colour:
        op = self._stage(Colour, len(self), self.channels)
        op.kind[index] = kind
        return op

    def _resample(self, fresh: bool = False) -> Resample:
        position = self._cursor.position
        if not fresh and position >= self.sealed:
            op = self.stages[position]
            if isinstance(op, Resample):
                return op
        return self._stage(Resample, self.sizes)

    def _resized(self, op: Resample, rows: np.ndarray | slice) -> None:
        self.sizes[rows] = op.size[rows]
        for later in self.stages[self._cursor.position + 1 :]:  # made by an earlier branch
            if isinstance(later, Resample):
                later.reset(rows, op.size[rows])

    def _stage(self, kind: type[S], *arguments: object) -> S:
        """The first stage of this kind that this branch has not passed, or a new one."""
        for position in range(max(self._cursor.position + 1, self.sealed), len(self.stages)):
            op = self.stages[position]
            if isinstance(op, kind):
                self._cursor = _Cursor(position)
                return op
        return self._append(kind(*arguments))

    def _append(self, op: S) -> S:
        self._cursor = _Cursor(len(self.stages))
        self.stages.append(op)
        return op
