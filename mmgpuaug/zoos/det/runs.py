"""Reads a COCO mask into its box alone. pycocotools can only draw the whole image."""

from __future__ import annotations

from typing import Any

import numpy as np
from pycocotools import mask as coco

# A mask's part that is not 0: its top, its left, and its pixels.
Patch = tuple[int, int, np.ndarray]


def polygons_patch(polygons: list, height: int, width: int) -> Patch:
    """The pixels are those of pycocotools, which draws the outline."""
    parts = coco.frPyObjects(polygons, height, width)
    ends = _run_ends((parts[0] if len(parts) == 1 else coco.merge(parts))['counts'])
    first, last = ends[:-1:2], ends[1::2] - 1  # of each run of ones, down one column after another
    if not len(first):
        return 0, 0, np.zeros((0, 0), dtype=np.uint8)
    columns, rows = np.divmod(np.array([first, last]).T, height)
    wraps = (columns[:, 0] != columns[:, 1]).any()
    top, bottom = (0, height) if wraps else (rows.min(), rows.max() + 1)
    left, size = columns[0, 0], (columns[-1, 1] + 1 - columns[0, 0], bottom - top)
    edges = ((columns - left) * size[1] + rows - top + (0, 1)).ravel()
    edges = np.concatenate([[0], edges, [size[0] * size[1]]])
    lengths = edges[1:] - edges[:-1]
    values = (np.arange(len(lengths)) & 1).astype(np.uint8)
    return top, left, values.repeat(lengths).reshape(size).T


def _run_ends(text: Any) -> np.ndarray:
    """A length is signed, 5 bits a letter. From the fourth on, it adds to the last but one."""
    letters = np.frombuffer(text, dtype=np.uint8).astype(np.int64) - 48
    is_last = letters < 32
    stops = np.flatnonzero(is_last) + 1
    starts = np.concatenate([[0], stops[:-1]])
    places = np.arange(len(letters)) - starts.repeat(stops - starts)
    digits = (letters & 31) - 2 * (letters & 16) * is_last
    lengths = np.add.reduceat(digits << 5 * places, starts)
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths.cumsum()
