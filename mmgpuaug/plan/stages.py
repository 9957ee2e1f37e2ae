"""The records of the primitives that leave each pixel in its place.

Pairs are (y, x), and colours are in the image's own channel order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from .pixel import Pixel
from .stage import Stage

PALETTE_SIZE = 4096
MOST_TILES = 64  # of CLAHE, along a side


class ColourKind(IntEnum):
    """A colour operation. ``Plan.adjust`` takes HUE, AUTOCONTRAST, EQUALIZE and CONTRAST."""

    NONE = 0
    MATRIX = 1
    HUE = 2
    TABLE = 3
    AUTOCONTRAST = 4
    EQUALIZE = 5
    CONTRAST = 6
    GREY = 7
    HSV = 8


def is_adaptive(kind: np.ndarray | int) -> np.ndarray | bool:
    """These colour operations are tables that are made from the image's histogram."""
    return (kind >= ColourKind.AUTOCONTRAST.value) & (kind <= ColourKind.CONTRAST.value)


class Colour(Stage):
    """At most one pointwise operation per image.

    A ``matrix`` (3 x 4) gives ``floor(matrix @ (*pixel, 1))``. ``amount`` is the contrast factor
    or the hue shift in 256ths of a turn, and ``pillow`` says whose rounding those two follow. With
    ``in_floats`` they round nothing but their result, down, as torchvision does on tensors.
    ``weights`` give a grey, summed in float64 and rounded down: a tie may fall either way.
    For HSV, ``tables`` are of OpenCV's 8-bit hue (0 to 179), saturation and value.
    """

    def __init__(self, n: int, channels: int) -> None:
        self.kind = np.zeros(n, dtype=np.int64)
        self.tables = np.zeros((n, channels, 256), dtype=np.uint8)
        self.matrix = np.zeros((n, 3, 4), dtype=np.float32)
        self.amount, self.weights = np.zeros(n), np.zeros((n, 3))
        self.pillow, self.in_floats = np.zeros((2, n), dtype=bool)
        self.adaptive = False  # whether the recipe can ask for a histogram here
        self.hsv = False  # likewise for the kind HSV


class Filter(Stage):
    """A box filter, then a blend: ``smooth + factor * (image - smooth)``.

    The box reaches ``radius`` pixels each way. Its outermost taps weigh ``edge``, its centre
    ``1 + centre`` and the rest 1, each times ``exp(-falloff * distance ** 2)``. Past the image it
    reflects, or else repeats the last pixel. With ``framed``, the image's outermost pixels stay.
    """

    def __init__(self, n: int) -> None:
        self.active = np.zeros(n, dtype=bool)
        self.radius = np.zeros((n, 2), dtype=np.int64)
        self.edge, self.centre, self.factor, self.falloff = np.zeros((4, n), dtype=np.float32)
        self.reflect, self.framed = np.zeros((2, n), dtype=bool)

    def weights(self, i: int) -> np.ndarray:
        """The normalised 2-D kernel of image ``i``. It must not be written."""
        shape = float(self.edge[i]), float(self.centre[i]), float(self.falloff[i])
        return _box_weights(*self.radius[i].tolist(), *shape)


@functools.lru_cache(maxsize=64)  # a blur is three passes with each kernel
def _box_weights(
    y_radius: int, x_radius: int, edge: float, centre: float, falloff: float
) -> np.ndarray:
    kernel = np.ones((2 * y_radius + 1, 2 * x_radius + 1), dtype=np.float32)
    if falloff:
        y, x = np.arange(-y_radius, y_radius + 1)[:, None], np.arange(-x_radius, x_radius + 1)
        kernel *= np.exp(-falloff * (y * y + x * x))
    if y_radius:
        kernel[:: 2 * y_radius] *= edge
    if x_radius:
        kernel[:, :: 2 * x_radius] *= edge
    kernel[y_radius, x_radius] += centre
    return kernel / kernel.sum()


class Fill(Stage):
    """Paint a ``box`` (top, left, height, width) with a colour, or with noise.

    Noise is drawn from ``palettes[palette]``, PALETTE_SIZE quantiles for each channel, by a hash
    of ``seed`` and the position, so every kernel set paints the same noise. ``palette`` -1 means
    ``colour``.
    """

    def __init__(self, n: int, pixel: Pixel) -> None:
        self.box = np.zeros((n, 4), dtype=np.int64)
        self.pixel, self.colour = pixel, pixel.fills(n)
        self.palette = np.full(n, -1)
        self.seed = np.zeros(n, dtype=np.int64)
        self.palettes: list[np.ndarray] = []

    @property
    def active(self) -> np.ndarray:
        return (self.box[:, 2] > 0) & (self.box[:, 3] > 0)


class Narrow(Stage):
    """Keep only the first channel of every image."""


class Widen(Stage):
    """Show the one channel of every image three times. No pixel is copied."""


@dataclass
class Rescale(Stage):
    """Map ``window``, a (low, high) for each channel, onto ``to``, and write ``dtype``.

    With ``ranked``, the window's ends are percentiles of the image's finite values, as NumPy
    interpolates them: of each channel if ``per_channel``, and else of all. An empty window gives
    ``to[0]``. Images that are not ``active`` keep their values.
    """

    active: np.ndarray
    window: list[list[float]]
    to: tuple[float, float]
    dtype: str
    clip: bool = True
    ranked: bool = False
    per_channel: bool = False


@dataclass
class Clahe(Stage):
    """OpenCV's CLAHE on ``grid`` tiles: of Lab's L if ``lightness``, and else of each channel."""

    active: np.ndarray
    clip_limit: float
    grid: tuple[int, int]
    lightness: bool

    def tiles(self, sizes: np.ndarray) -> np.ndarray:
        """(N, 2) the size of a tile. If either side does not divide, OpenCV pads both."""
        return sizes // self.grid + (sizes % self.grid).any(axis=1, keepdims=True)

    def limits(self, sizes: np.ndarray, bins: int) -> np.ndarray:
        """(N,) the most that a bin of a tile's histogram keeps."""
        areas = self.tiles(sizes).prod(axis=1)
        limits = np.minimum(self.clip_limit * areas / bins, areas).astype(np.int64)
        return np.maximum(limits, 1) if self.clip_limit > 0 else areas


@dataclass
class Tint(Stage):
    """Distort BGR images in float32, with no clipping, and write float32.

    In turn: ``(pixel + shift) * gain``; in OpenCV's float HSV, the saturation times ``saturation``
    (at most 1, if that raises it) and the hue plus ``hue`` degrees; times ``late_gain``; and the
    channels in the (N, 3) ``order``.
    """

    shift: np.ndarray
    gain: np.ndarray
    saturation: np.ndarray
    hue: np.ndarray
    late_gain: np.ndarray
    order: np.ndarray


@dataclass
class Masked(Stage):
    """A mask, from 0 to 255, for each of the images ``index``.

    A mask spans an image of its ``wholes`` size, of which the batch now has the part from its
    ``corners`` on. Unless ``soft``, a mask that must be scaled keeps a hard edge.
    """

    index: list[int]
    masks: list[np.ndarray]
    wholes: list[list[int]]
    corners: list[list[int]]
    soft: bool


@dataclass
class Blank(Masked):
    """Fade the images to ``colour`` where their masks fall from 255 to 0."""

    colour: list[float]


@dataclass
class Attach(Masked):
    """Append each image's mask as one more channel."""


@dataclass
class Call(Stage):
    """Hand the images ``index``, as one N x H x W x C tensor, to a function."""

    index: np.ndarray
    function: Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Mix:
    """Mixup and CutMix: image i shows ``partner[i]`` inside ``box[i]`` (y0, x0, y1, x1).

    Outside the box it is ``weight * own + (1 - weight) * partner``. ``label_weight`` is the share
    of its own label in its target.
    """

    partner: np.ndarray
    weight: np.ndarray
    box: np.ndarray
    label_weight: np.ndarray

    @classmethod
    def none(cls, n: int) -> Mix:
        return cls(np.arange(n), np.ones(n), np.zeros((n, 4), dtype=np.int64), np.ones(n))


@dataclass
class Finish:
    """Make the model's input: ``pixel * gain + bias``, padded to ``size``, then mixed."""

    size: tuple[int, int]
    gain: Any  # a number for each channel
    bias: Any
    pad_value: float = 0.0
    mix: Mix | None = None
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
