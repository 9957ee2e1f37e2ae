"""Reads COCO masks into their boxes alone. pycocotools can only draw the whole image.

A mask is runs of zeros and ones, down one column after another. All the masks of an image are
worked on in the same arrays, since NumPy's calls cost more here than its arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pycocotools import mask as coco

# A mask's part that is not 0: its top, its left, and its pixels.
Patch = tuple[int, int, np.ndarray]
NOTHING: Patch = 0, 0, np.zeros((0, 0), dtype=np.uint8)


def polygon_patches(instances: Sequence[list], height: int, width: int) -> list[Patch]:
    """For each instance's list of polygons. The pixels are those of pycocotools, which draws."""
    drawn = (coco.frPyObjects(polygons, height, width) for polygons in instances)
    texts = [(parts[0] if len(parts) == 1 else coco.merge(parts))['counts'] for parts in drawn]
    if not texts:
        return []
    patches, (pairs, counts) = [NOTHING] * len(texts), _pairs_of_runs(texts)
    if counts.any():
        shown = np.flatnonzero(counts)
        found = _painted(_runs_of_ones(pairs, counts[shown]), counts[shown], height)
        for number, patch in zip(shown.tolist(), found, strict=True):
            patches[number] = patch
    return patches


def _pairs_of_runs(texts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) the numbers for a run of zeros and one of ones, and how many pairs each text has.

    A number is signed, with 5 bits in each letter. A last run of zeros is left out.
    """
    letters = np.frombuffer(b''.join(texts), dtype=np.uint8).astype(np.int64) - 48
    is_last = letters < 32
    stops = np.flatnonzero(is_last) + 1
    starts = np.concatenate([[0], stops[:-1]])
    places = np.arange(len(letters)) - starts.repeat(stops - starts)
    digits = (letters & 31) - 2 * (letters & 16) * is_last
    numbers = np.add.reduceat(digits << 5 * places, starts)
    ends = np.searchsorted(stops, np.cumsum(list(map(len, texts))), side='right')
    counts = np.diff(ends, prepend=0)
    return np.delete(numbers, ends[counts % 2 == 1] - 1).reshape(-1, 2), counts // 2


def _runs_of_ones(pairs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(N, 2) where each starts and stops.

    From a mask's fourth number on, a length is that number plus the last length but one.
    """
    firsts = counts.cumsum() - counts
    leading, pairs[firsts, 0] = pairs[firsts, 0], 0
    lengths = _running_sums(pairs, firsts, counts)
    lengths[firsts, 0] = leading
    return _running_sums(lengths.ravel(), 2 * firsts, 2 * counts).reshape(-1, 2)


def _running_sums(values: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """They start again at each of ``firsts``."""
    sums = values.cumsum(axis=0)
    return sums - (sums[firsts] - values[firsts]).repeat(counts, axis=0)


def _painted(runs: np.ndarray, counts: np.ndarray, height: int) -> list[Patch]:
    """The patches of masks that have these counts of ``runs``. They share one buffer."""
    firsts = counts.cumsum() - counts
    columns, rows = np.divmod(runs - (0, 1), height)
    wraps = np.logical_or.reduceat(columns[:, 0] != columns[:, 1], firsts)
    tops = np.where(wraps, 0, np.minimum.reduceat(rows[:, 0], firsts))
    heights = np.where(wraps, height, np.maximum.reduceat(rows[:, 1], firsts) + 1) - tops
    lefts = columns[firsts, 0]
    areas = (columns[firsts + counts - 1, 1] + 1 - lefts) * heights
    stops = areas.cumsum()
    origins = stops - areas - lefts * heights - tops
    edges = columns * heights.repeat(counts)[:, None] + rows + origins.repeat(counts)[:, None]
    lengths = np.diff(np.add(edges, (0, 1)).ravel(), prepend=0, append=stops[-1])
    pixels = (np.arange(len(lengths), dtype=np.uint32) & 1).astype(np.uint8).repeat(lengths)
    boxes = np.column_stack([tops, lefts, heights, stops - areas, stops]).tolist()
    return [(top, left, pixels[a:b].reshape(-1, down).T) for top, left, down, a, b in boxes]
