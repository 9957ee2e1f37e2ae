"""Boxes and keypoints under a chain of affine maps and clips. Coordinates are (x, y) in pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import UsageError
from ..plan import Plan

_SLACK = 1e-6
# Each item is a stage: (K, 3, 3) matrices, and the (K, 4) rectangles that its output is cut to.
Chain = Sequence[Sequence[np.ndarray]]


def chain_of(plan: Plan) -> Chain:
    return [(op.matrices(), op.visible()) for op in plan.geometry()]


def corners(boxes: np.ndarray) -> np.ndarray:
    """(K, 4, 2), going round each (x0, y0, x1, y1)."""
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def mapped(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(K, P, 2) points under (K, 3, 3) matrices, or under one."""
    return points @ matrices[..., :2, :2].swapaxes(-1, -2) + matrices[..., None, :2, 2]


def move_boxes(boxes: np.ndarray, chain: Chain) -> np.ndarray:
    """The bounds of what is left of each box after the chain; all zeros if nothing is.

    What is left is the overlap of the box and every stage's rectangle, a convex shape whose
    outline is made of their edges. So each edge is cut to all the rectangles, and the box does not
    swell with every rotation, as it would if it were squared up after each.
    """
    frames, rectangles = [np.tile(np.eye(3), (len(boxes), 1, 1))], [boxes]
    for matrices, visible in chain:
        frames.append(matrices @ frames[-1])
        rectangles.append(visible.astype(np.float64))
    pairs = list(zip(frames, rectangles, strict=True))
    outlines = [mapped(np.linalg.inv(frame), corners(box)) for frame, box in pairs]
    start = np.concatenate(outlines, axis=1)
    end = np.concatenate([np.roll(outline, -1, axis=1) for outline in outlines], axis=1)

    enter, leave = np.zeros(start.shape[:2]), np.ones(start.shape[:2])
    for frame, box in pairs:  # Liang and Barsky's line clipping
        origin = mapped(frame, start)
        run = mapped(frame, end) - origin
        run[run == 0] = 1e-30
        low = (box[:, None, :2] - _SLACK - origin) / run
        high = (box[:, None, 2:] + _SLACK - origin) / run
        enter = np.maximum(enter, np.minimum(low, high).max(axis=2))
        leave = np.minimum(leave, np.maximum(low, high).min(axis=2))

    shown = np.tile(enter <= leave, 2)[..., None]
    ends = [start + share.clip(0, 1)[..., None] * (end - start) for share in (enter, leave)]
    points = mapped(frames[-1], np.concatenate(ends, axis=1))
    low = np.where(shown, points, np.inf).min(axis=1)
    high = np.where(shown, points, -np.inf).max(axis=1)
    kept = (high - low > 1e-3).all(axis=1) & np.all(
        [(r[:, 2:] > r[:, :2]) for r in rectangles], (0, 2)
    )
    return np.where(kept[:, None], np.concatenate([low, high], axis=1), 0).round(4) + 0.0


def move_keypoints(keypoints: np.ndarray, chain: Chain) -> np.ndarray:
    """(K, P, 3) keypoints after the chain. One that is ever cut off gets visibility 0."""
    points, visibility = keypoints[..., :2], keypoints[..., 2]
    for matrices, visible in chain:
        points = mapped(matrices, points)
        low, high = visible[:, None, :2] - _SLACK, visible[:, None, 2:] + _SLACK
        visibility = visibility * ((points >= low) & (points <= high)).all(axis=2)
    return np.concatenate([points, visibility[..., None]], axis=2)


def mirror_order(meta: object, points: int, matrix: np.ndarray) -> np.ndarray:
    """The order of the keypoints after ``matrix``: left and right change places if it mirrors.

    ``meta`` is a dict or data sample that may hold ``flip_indices`` or ``flip_pairs``.
    """
    order, get = np.arange(points), meta.get  # type: ignore[attr-defined]
    if points == 0 or np.linalg.det(matrix) > 0:
        return order
    pairs = np.reshape(get('flip_pairs', ()), (-1, 2)).astype(np.int64)
    if get('flip_indices') is not None:
        order = np.asarray(get('flip_indices'))
    elif pairs.max(initial=0) < points:
        order[pairs] = pairs[:, ::-1]
    if sorted(order.tolist()) != list(range(points)) or pairs.max(initial=0) >= points:
        raise UsageError(f'flip_indices or flip_pairs do not fit instances of {points} keypoints.')
    return order
