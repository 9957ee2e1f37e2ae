"""Merges the ops of a batch's lazy images into one Plan.

Ops merge by their position in the recipe, and those at one position are alternatives that share
their stages. So a batch has the stages of its recipe, less those that no image drew.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UnlikeImagesError
from ..plan import Paste, Pick, Pixel, Plan, Stage
from ..plan.geometry import MOST_PIECES
from .bases import Canvas, Root, Shared, Source

if TYPE_CHECKING:
    from .image import LazyImage

# Is shown the plan of the ops that come before any random one, if its rows are the roots.
OnFixed = Callable[[Plan], None]


def merge(images: Sequence[LazyImage], roots: Sequence[Root], on_fixed: Any = None) -> Plan:
    """A Plan that starts with the ``roots``, and ends with a row for each image.

    Raises UnlikeImagesError if they cannot share their stages.
    """
    kinds = {type(image.base) for image in images}
    if Canvas in kinds:
        plan, before = _from_canvases(images, roots)
    elif Shared in kinds or (on_fixed and len(images) > len(roots)):
        plan, before = _from_shared(images, roots, on_fixed)
    else:
        plan, before = _from_roots(images, roots)
    add_ops(plan, images, range(len(images)), None if before else on_fixed)
    plan.stages[:0], plan.is_rowwise = before, not before
    return plan


def add_ops(
    plan: Plan, images: Sequence[LazyImage], rows: Sequence[int], on_fixed: OnFixed | None = None
) -> None:
    """Plan the ops of ``images`` for these rows."""
    groups: dict[tuple, tuple[list, list]] = {}
    for row, image in zip(rows, images, strict=True):
        for op in image.ops:
            group = groups.get(op[:3]) or groups.setdefault(op[:3], ([], []))
            group[0].append(row)
            group[1].append(op[3])
    by_position: dict[tuple, list] = {}
    for key in sorted(groups, key=lambda key: (key[0], key[1].__name__)):
        by_position.setdefault(key[0], []).append(key)
    for (is_random, *_), alternatives in by_position.items():
        if is_random and on_fixed is not None:
            on_fixed(plan)
            on_fixed = None
        for key in plan.branches(alternatives):
            (_, function, settings), (index, values) = key, groups[key]
            function(plan, np.array(index), *settings, *map(np.array, zip(*values, strict=True)))
    if on_fixed is not None:
        on_fixed(plan)


def _from_roots(images: Sequence[Any], roots: Sequence[Root]) -> tuple[Plan, list[Stage]]:
    bases, first = [image.base for image in images], roots[0]
    plan = Plan(np.array([base.size for base in bases]), first.pixel)
    if isinstance(first, Source) and getattr(first.loaded.image, 'to_float', False):
        plan.make_float()
    if bases == list(roots):
        return plan, []
    rows = {root: row for row, root in enumerate(roots)}
    return plan, [Pick(np.array([rows[base] for base in bases]))]


def _from_shared(
    images: Sequence[LazyImage], roots: Sequence[Root], on_fixed: OnFixed | None
) -> tuple[Plan, list[Stage]]:
    """Views that start from one root share it too, so that the image cache can keep it."""
    starts: dict = {one.base: one.after(0) for one in images if not isinstance(one.base, Shared)}
    inside = [one.base.image if type(one.base) is Shared else starts[one.base] for one in images]
    rows = {image: row for row, image in enumerate(dict.fromkeys(inside))}
    inner, pick = merge(list(rows), roots, on_fixed), Pick(np.array([rows[i] for i in inside]))
    plan = Plan(inner.sizes[pick.rows], inner.pixel)
    plan.is_deep = inner.is_deep
    return plan, [*inner.stages, pick]


def _from_canvases(images: Sequence[LazyImage], roots: Sequence[Root]) -> tuple[Plan, list[Stage]]:
    """Any other image among them is pasted onto a canvas of its own size."""
    n, pieces = len(images), list[Any]()
    op = Paste(
        np.zeros((n, 2), dtype=np.int64),
        Pixel().fills(n),
        np.full((n, MOST_PIECES), -1),
        np.zeros((n, MOST_PIECES, 2), dtype=np.int64),
    )
    for row, image in enumerate(images):
        base = image.base
        if not isinstance(base, Canvas):
            start = image.after(0)
            base = Canvas([(start, 0, 0)], 0, start.size)
        op.size[row], op.fill[row, :3] = base.size, base.fill
        for number, (piece, top, left) in enumerate(base.pieces):
            op.pieces[row, number], op.corners[row, number] = len(pieces), (top, left)
            pieces.append(piece)
        if base.blend is not None:
            op.blends[row] = base.blend
        if base.stencil is not None:
            op.stencils[len(pieces) - 1] = np.packbits(base.stencil, axis=1)
    inner = merge(pieces, roots)
    if inner.pixel != Pixel():
        raise UnlikeImagesError(f'it has {inner.pixel} beside pasted ones')
    plan = Plan(op.size, Pixel())
    plan.is_deep = True
    return plan, [*inner.stages, op]
