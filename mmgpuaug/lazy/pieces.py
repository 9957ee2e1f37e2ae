"""Cuts the pieces of a canvas down to what its later ops show. No pixel of the result changes.

A mosaic is followed by a crop or a warp that shows a third of it, on average. Whole pieces are
then never seen, and their files need not be decoded.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..files import Loaded
from ..plan import Border, Plan
from . import ops
from .bases import Canvas, Op, Source
from .reading import FILTER_REACH

if TYPE_CHECKING:
    from .image import LazyImage

Size = tuple[int, ...]
Box = tuple[float, float, float, float]  # top, left, bottom and right; the last two are outside it


def trimmed(image: LazyImage) -> LazyImage:
    """The same image, with only so much of each piece as it shows."""
    canvas = image.base
    if not isinstance(canvas, Canvas) or not canvas.pieces:
        return image
    top, left, bottom, right = _read_of_base(image)
    pieces: list[tuple[LazyImage, int, int]] = []
    stencil = None
    for number, (piece, y, x) in enumerate(canvas.pieces, 1):
        height, width = piece.size
        y0, x0 = max(top - y, 0), max(left - x, 0)
        y1, x1 = min(bottom - y, height), min(right - x, width)
        is_last = number == len(canvas.pieces)
        if y1 <= y0 or x1 <= x0:
            # Every image needs a source. And a bad file gives its sample's place to another, as in
            # stock, only if it is decoded.
            if not ((is_last and not pieces) or any(map(_is_skippable, piece.roots()))):
                continue
            y0, x0, y1, x1 = 0, 0, 1, 1
        if (y1 - y0, x1 - x0) != piece.size:
            piece = piece.cropped(y0, x0, y1 - y0, x1 - x0)
        if is_last and canvas.stencil is not None:
            stencil = canvas.stencil[y0:y1, x0:x1]
        pieces.append((trimmed(piece), y + y0, x + x0))
    return image.but(base=replace(canvas, pieces=pieces, stencil=stencil))


def with_pieces(image: LazyImage, change: Callable[[LazyImage], LazyImage]) -> LazyImage:
    """The image with each of its innermost pieces changed. If it has none, it is its own piece."""
    canvas = image.base
    if not isinstance(canvas, Canvas):
        return change(image)
    pieces = [(with_pieces(piece, change), top, left) for piece, top, left in canvas.pieces]
    return image.but(base=replace(canvas, pieces=pieces))


def cut_out(piece: LazyImage) -> LazyImage:
    """If it starts with crops of an array, the same piece from a view of that array."""
    source, later = piece.base, piece.ops
    if not (isinstance(source, Source) and isinstance(source.loaded.image, np.ndarray)):
        return piece
    view = source.loaded.image
    while later and later[0].function is Plan.crop:
        (top, left), (height, width) = later[0].values
        view, later = view[top : top + height, left : left + width], later[1:]
    if view.shape == source.loaded.image.shape:
        return piece
    return piece.but(base=Source(Loaded(view, source.loaded.masks), source.read), ops=later)


def _is_skippable(root: object) -> bool:
    return isinstance(root, Source) and getattr(root.loaded.image, 'skippable', False)


def _read_of_base(image: LazyImage) -> tuple[int, int, int, int]:
    """The box of its base outside of which no pixel has a say in the image."""
    sizes = image.sizes()[:-1]
    box = (0, 0, *image.size)
    for op, size in zip(reversed(image.ops), reversed(sizes), strict=True):
        read_by = _READ_BY.get(op.function)
        top, left, bottom, right = read_by(op, box, size) if read_by else (0, 0, *size)
        box = (
            max(math.floor(top), 0), max(math.floor(left), 0),
            min(math.ceil(bottom), size[0]), min(math.ceil(right), size[1]),
        )  # fmt: skip
    return box


def _by_crop(op: Op, box: Box, size: Size) -> Box:
    return _shifted(box, *op.values[0])


def _by_pad(op: Op, box: Box, size: Size) -> Box:
    (_, border, _), (top, left) = op.settings, op.values[0]
    return _shifted(box, -top, -left) if border == Border.CONSTANT else (0, 0, size[0], size[1])


def _by_flip(op: Op, box: Box, size: Size) -> Box:
    (rows, columns), (top, left, bottom, right) = op.values[0], box
    if rows:
        top, bottom = size[0] - bottom, size[0] - top
    if columns:
        left, right = size[1] - right, size[1] - left
    return top, left, bottom, right


def _by_scale(op: Op, box: Box, size: Size) -> Box:
    down, across = size[0] / op.size[0], size[1] / op.size[1]
    scaled = box[0] * down, box[1] * across, box[2] * down, box[3] * across
    return _grown(scaled, FILTER_REACH * max(down, across, 1))


def _by_warp(op: Op, box: Box, size: Size) -> Box:
    a, b, c, d, e, f = op.values[0]
    determinant = a * e - b * d
    if not 1e-9 < abs(determinant) < math.inf:
        return 0, 0, size[0], size[1]
    corners = [(x - c, y - f) for y in box[::2] for x in box[1::2]]
    xs = [(e * x - b * y) / determinant for x, y in corners]
    ys = [(a * y - d * x) / determinant for x, y in corners]
    return _grown((min(ys), min(xs), max(ys), max(xs)), FILTER_REACH)


def _shifted(box: Box, down: float, across: float) -> Box:
    return box[0] + down, box[1] + across, box[2] + down, box[3] + across


def _grown(box: Box, margin: float) -> Box:
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


# Given an op, a box of its result and the size before it, the box that it reads. Any other op is
# taken to read everything, as one that makes a histogram does.
_READ_BY: dict[Callable, Callable[[Op, Box, Size], Box]] = {
    Plan.crop: _by_crop,
    Plan.flip: _by_flip,
    ops.pad: _by_pad,
    ops.scale: _by_scale,
    ops.warp: _by_warp,
}
