"""What an mmpretrain sample's targets should be, after a step that leaves them behind in stock.

Stock's own step is run again, from the same random state, on an image of pixel numbers. That shows
where each pixel has come from, with no code of ours.
"""

from __future__ import annotations

import copy
from typing import Any

import mmcv
import numpy as np

from ...plan.randomness import RandomState
from ...targets import KINDS, MIRROR_KEYS, MOVING_KEYS
from ...targets.kinds import Map

_MOVE_TARGETS = (mmcv.Resize, mmcv.CenterCrop, mmcv.Pad, mmcv.RandomFlip)
_MOVED_BY_THOSE = ('gt_seg_map', 'gt_bboxes', 'gt_keypoints')
_PER_INSTANCE = {key for key, kind in KINDS.items() if kind.per_instance}
_MOST_PIXELS = (1 << 24) - 1  # that three bytes can number


def with_targets(step: Any, results: dict, ignore: int) -> tuple[Any, set[str]]:
    """Call a geometric step, and move the maps that it leaves behind.

    Returns:
        Its results, and the keys of the targets whose right value stock cannot tell.
    """
    image, state = results['img'], RandomState.now()
    is_native = isinstance(step, _MOVE_TARGETS)
    behind = [key for key in MOVING_KEYS if results.get(key) is not None]
    behind = [key for key in behind if not (is_native and key in _MOVED_BY_THOSE)]
    settings = {key: results[key] for key in ('scale', 'scale_factor') if key in results}
    results = step(results)
    if results is None:
        return None, set()
    unknown = set[str]()
    if behind and isinstance(image, np.ndarray) and np.prod(image.shape[:2]) <= _MOST_PIXELS:
        size = image.shape[:2]
        sources = _sources(step, size, settings, state)
        if not np.array_equal(sources, _numbered(size)):
            for key in behind:
                if isinstance(kind := KINDS[key], Map) and np.shape(results[key])[-2:] == size:
                    results[key] = _gathered(results[key], sources, ignore * kind.ignores)
                else:
                    unknown.add(key)
    else:
        unknown.update(behind)
    if is_native:
        unknown |= _as_documented(results)
    return results, unknown | (_PER_INSTANCE & set(results) if 'gt_bboxes' in unknown else set())


def _numbered(size: tuple[int, ...]) -> np.ndarray:
    return np.arange(1, size[0] * size[1] + 1, dtype='<u4').reshape(size)


def _sources(step: Any, size: tuple[int, ...], settings: dict, state: RandomState) -> np.ndarray:
    """The number of the source pixel under each pixel of the step's result; 0 in its padding."""
    nearest, after = copy.copy(step), RandomState.now()
    changes: dict[str, Any] = dict(interpolation='nearest', pad_val=0)
    if isinstance(step, mmcv.Pad):
        changes['pad_val'] = dict(img=0)
    elif not isinstance(step, mmcv.Resize):  # only Pillow takes the pixel under each centre
        changes['backend'] = 'pillow'
    vars(nearest).update({key: value for key, value in changes.items() if key in vars(step)})
    state.restore()
    colours = _numbered(size)[..., None].view(np.uint8)[..., :3].copy()
    moved = nearest(dict(settings, img=colours, img_shape=size))['img']
    after.restore()
    return moved.astype(np.int64) @ (1, 1 << 8, 1 << 16)


def _gathered(maps: Any, sources: np.ndarray, padding: int) -> np.ndarray:
    flat = np.reshape(maps, (*np.shape(maps)[:-2], np.prod(np.shape(maps)[-2:])))
    flat = flat.astype(np.result_type(flat.dtype, np.min_scalar_type(padding)))
    padded = np.concatenate([np.full((*flat.shape[:-1], 1), padding, flat.dtype), flat], axis=-1)
    return padded.take(sources, axis=-1, mode='clip')


def _as_documented(results: dict) -> set[str]:
    """Drop emptied boxes, as we do. Stock clips keypoints, and knows no left and right."""
    if (boxes := results.get('gt_bboxes')) is not None and np.ndim(boxes) == 2:
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        keys = (key for key in _PER_INSTANCE if results.get(key) is not None)
        results.update({key: np.asarray(results[key])[kept] for key in keys})
    points = results.get('gt_keypoints')
    if points is None:
        return set()
    is_mirrored = results.get('flip') and any(key in results for key in MIRROR_KEYS)
    return {'gt_keypoints'} if is_mirrored or not np.all(points[..., 2:]) else set()
