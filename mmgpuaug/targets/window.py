"""Cuts mmseg's and mmdet's annotations to a window of their image. Each keeps its class."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError, describe

BOXES, MASKS, KEYPOINTS, PROPOSALS = 'gt_bboxes', 'gt_masks', 'gt_keypoints', 'proposals'
MAPS = ('gt_seg_map', 'gt_depth_map', 'gt_edge_map')
# Coordinates. Unlike a map, they do not show what size of image they belong to.
COORDINATES = (BOXES, KEYPOINTS, PROPOSALS)
# These have no place in the image, but a row for each box or proposal.
PLACELESS = ('gt_bboxes_labels', 'gt_ignore_flags', 'gt_instances_ids', 'proposals_scores')
# The annotations that lose a row with each box, and with each proposal.
ROWS = {BOXES: (BOXES, MASKS, KEYPOINTS, *PLACELESS[:-1]), PROPOSALS: (PROPOSALS, PLACELESS[-1])}


class Window(NamedTuple):
    """Whole pixels of an image. The ends are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def shifted(self, right: int, down: int) -> Window:
        return Window(self.left + right, self.top + down, self.right + right, self.bottom + down)


def annotations_in(results: dict) -> dict[str, Any]:
    """Those that are loaded. Before ``LoadProposals``, the proposals are the dataset's record."""
    keys = (*MAPS, *(results.get('seg_fields') or ()), MASKS, *COORDINATES, *PLACELESS)
    found = {key: results[key] for key in keys if results.get(key) is not None}
    if hasattr(found.get(PROPOSALS), 'keys'):
        del found[PROPOSALS]
    return found


def size_of(key: str, value: Any) -> tuple[int, ...] | None:
    """The height and width of a map or of masks. None for any other annotation."""
    if key in COORDINATES or key in PLACELESS:
        return None
    if key == MASKS:
        return (value.height, value.width) if hasattr(value, 'crop') else np.shape(value)[-2:]
    return np.shape(value)[:2]


def is_blank(key: str, value: Any) -> bool:
    """Whether it would say the same of any window."""
    if key == MASKS or size_of(key, value) is None:
        return not len(value)
    return bool(np.min(value) == np.max(value))


def cut(
    results: dict, keys: Collection[str], window: Window, size: tuple[int, ...]
) -> np.ndarray | None:
    """Cut the annotations under ``keys``, which belong to an image of ``size``.

    An instance goes if nothing is left of its box. Returns which stay, if boxes are among those.
    """
    for key in keys:
        results[key] = _moved(key, results, window, size)
    kept = {key: _inside(results[key], window) for key in ROWS if key in keys}
    for boxes, rows in kept.items():
        keep_rows(results, rows, ROWS[boxes])
    return kept.get(BOXES)


def keep_rows(results: dict, kept: np.ndarray, keys: Collection[str]) -> None:
    """Drop rows of whichever of these annotations still has one for each item of ``kept``."""
    for key in keys:
        value = results.get(key)
        if value is not None and len(value) == len(kept) and not kept.all():
            rows = kept.nonzero()[0]
            results[key] = [value[k] for k in rows] if isinstance(value, list) else value[rows]


def _moved(key: str, results: dict, window: Window, size: tuple[int, ...]) -> Any:
    value, (left, top, right, bottom) = results[key], window
    own = size_of(key, value)
    if own is not None and tuple(own) != tuple(size):
        raise UsageError(
            f'{key} of {describe(results)} has the size {tuple(own)}, and its image {tuple(size)}, '
            'so it cannot be cropped with that. Give the two one size before the crop.'
        )
    if key == MASKS and hasattr(value, 'crop'):
        return value.crop(np.array(window))
    if key == MASKS:
        return np.array(np.asarray(value)[..., top:bottom, left:right])
    if own is not None:
        return np.array(np.asarray(value)[top:bottom, left:right])
    if key in PLACELESS:
        return value
    if hasattr(value, 'translate_'):
        value = value.clone()
        value.translate_([-left, -top])
        value.clip_(window.size)
        return value
    if key == KEYPOINTS:
        points = np.array(value, dtype=np.float32)
        if points.size:
            points[..., :2] -= left, top
            within = (points[..., :2] >= 0) & (points[..., :2] <= window.size[::-1])
            points[..., 2:] *= within.all(axis=-1, keepdims=True)
        return points
    if np.size(value) and np.shape(value)[-1] != 4:
        raise UsageError(
            f'{key} of {describe(results)} has the shape {np.shape(value)}, and a plain box is '
            "x0, y0, x1, y1. To crop another kind, load it with the load step's box_type."
        )
    boxes = np.reshape(value, (-1, 4)) - [left, top] * 2
    return boxes.clip(0, window.size[::-1] * 2).astype(np.float32)


def _inside(boxes: Any, window: Window) -> np.ndarray:
    """By the rule of mmdet's ``RandomCrop``."""
    if hasattr(boxes, 'is_inside'):
        return boxes.is_inside(window.size).numpy()
    return ((boxes[:, :2] < window.size[::-1]) & (boxes[:, 2:] > 0)).all(axis=1)
