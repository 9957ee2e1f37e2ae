"""What travels beside an image: its targets, and what worker-side steps did to it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from ..errors import UsageError

PLANE_KEYS = ('gt_seg_map', 'gt_masks', 'gt_depth_map')
SHAPE_KEYS = ('gt_bboxes', 'gt_keypoints')
# One row per instance; a row is dropped with its box.
INSTANCE_KEYS = ('gt_bboxes', 'gt_bboxes_labels', 'gt_ignore_flags', 'gt_keypoints', 'gt_masks')
TARGET_KEYS = tuple(dict.fromkeys(PLANE_KEYS + INSTANCE_KEYS))
_CONTEXT_KEYS = ('homography_matrix', 'source_shape', 'scale_factor', 'flip_direction')
_CONTEXT_KEYS += ('flip_indices', 'flip_pairs')  # type: ignore[assignment]
_ALL_KEYS = frozenset(TARGET_KEYS + _CONTEXT_KEYS)
_ROOM_FOR_IGNORE = {'bool': 'uint8', 'int8': 'int16'}  # these cannot hold the padding's 255


def describe(sample: Any) -> str:
    """Names a results dict or a data sample in a message."""
    path, index = sample.get('img_path'), sample.get('sample_idx')
    name = 'a sample' if index is None else f'sample {index}'
    return f'{name} ({path})' if path else name


def collect_extras(
    results: dict, size: tuple[int, ...], targets: Collection[str] = TARGET_KEYS
) -> dict[str, Any] | None:
    """The checked ``targets`` of a sample whose image is ``size``, or None if it has nothing."""
    if _ALL_KEYS.isdisjoint(results):
        return None
    extras = {key: results[key] for key in _CONTEXT_KEYS if results.get(key) is not None}
    for key in targets:
        value = results.get(key)
        if value is not None:
            value = value.to_ndarray() if hasattr(value, 'to_ndarray') else value  # mmdet's masks
            extras[key] = _checked(key, np.asarray(getattr(value, 'tensor', value)), size, results)
    counts = {key: len(extras[key]) for key in INSTANCE_KEYS if key in extras}
    if len(set(counts.values())) > 1:
        raise UsageError(f'{describe(results)} needs one row per instance, but has {counts}.')
    return extras or None


def _checked(key: str, value: np.ndarray, size: tuple[int, ...], results: dict) -> np.ndarray:
    expected: dict[str, tuple[Any, ...]] = {
        'gt_seg_map': size,
        'gt_depth_map': size,
        'gt_masks': ('instances', *size),
        'gt_bboxes': ('instances', 4),
        'gt_keypoints': ('instances', 'points', 3),
    }
    if key == 'gt_seg_map':
        value = value.astype(_ROOM_FOR_IGNORE.get(value.dtype.name, value.dtype), copy=False)
    shape = expected.get(key)
    if shape is None:
        return value
    if value.size == 0 and key in INSTANCE_KEYS and value.ndim != len(shape):
        return value.reshape([0 if isinstance(n, str) else n for n in shape])
    if value.ndim == len(shape) and all(
        isinstance(n, str) or n == m for n, m in zip(shape, value.shape, strict=True)
    ):
        return value
    mend = {
        'gt_bboxes': 'A row is x0, y0, x1, y1.',
        'gt_keypoints': 'A point is x, y, visibility.',
    }.get(
        key,
        'A mask must have one channel and the size of the upright image, and no worker-side step '
        'may resize the image without it.',
    )
    raise UsageError(
        f'{key} of {describe(results)} has shape {value.shape}, and must have {shape}. {mend}'
    )
