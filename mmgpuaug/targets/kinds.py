"""A class for each kind of target, and the targets of a sample."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..errors import TargetError, describe
from ..plan import Plan
from .maps import move_maps
from .shapes import chain_of, mirror_order, move_boxes, move_keypoints

MIRROR_KEYS = ('flip_indices', 'flip_pairs')


class Kind:
    """A value for each instance, such as its label. Geometry leaves it as it is.

    Attributes:
        key: Its name in a sample.
        per_instance: Whether it has a row for each instance, which is dropped with its box.
        moves: Whether geometry changes it.
        pastes: Whether CutMix can paste it along with the pixels.
    """

    per_instance, moves, pastes = True, False, False
    mend = ''

    def __init__(self, key: str) -> None:
        self.key = key

    def shape(self, size: tuple[int, ...]) -> tuple[int | str, ...] | None:
        """What it must have beside an image of ``size``. A name stands for any length."""
        return None

    def move(self, value: np.ndarray, plan: Plan, targets: Targets) -> np.ndarray:
        """A checked value after the geometry of ``plan``, which has one row."""
        return value

    def checked(self, value: Any, size: tuple[int, ...], results: dict) -> np.ndarray:
        value = value.to_ndarray() if hasattr(value, 'to_ndarray') else value  # mmdet's masks
        try:
            value, shape = np.asarray(getattr(value, 'tensor', value)), self.shape(size)
        except (TypeError, ValueError):  # such as polygons of several lengths
            value = np.empty((), dtype=object)
        if value.dtype.kind not in 'biuf' or value.ndim == 0:
            raise TargetError(f'{self.key} of {describe(results)} is not an array of numbers.')
        if shape is None:
            return value
        if value.size == 0 and self.per_instance and value.ndim != len(shape):
            return value.reshape([0 if isinstance(n, str) else n for n in shape])
        if value.ndim == len(shape) and all(
            isinstance(n, str) or n == m for n, m in zip(shape, value.shape, strict=True)
        ):
            return value
        raise TargetError(
            f'{self.key} of {describe(results)} has shape {value.shape}, and must have {shape}. '
            f'{self.mend}'
        )


class Boxes(Kind):
    """K x 4. A box of which nothing is left becomes zeros."""

    moves, mend = True, 'A row is x0, y0, x1, y1.'

    def shape(self, size: tuple[int, ...]) -> tuple[int | str, ...]:
        return 'instances', 4

    def move(self, value: np.ndarray, plan: Plan, targets: Targets) -> np.ndarray:
        chain = [[one.repeat(len(value), axis=0) for one in link] for link in chain_of(plan)]
        return move_boxes(value.astype(np.float64), chain).astype(np.float32)


class Keypoints(Kind):
    """K x P x 3. Left and right change places in a mirror image."""

    moves, mend = True, 'A point is x, y, visibility.'

    def shape(self, size: tuple[int, ...]) -> tuple[int | str, ...]:
        return 'instances', 'points', 3

    def move(self, value: np.ndarray, plan: Plan, targets: Targets) -> np.ndarray:
        points = move_keypoints(value, chain_of(plan)).astype(np.float32)
        return points[:, mirror_order(targets.mirrors, points.shape[1], plan.matrices()[0])]


class Map(Kind):
    """H x W, such as a depth map.

    Attributes:
        ignores: Whether it is padded with the ignore value. If not, it is padded with 0.
    """

    per_instance, moves, pastes, ignores = False, True, True, False
    mend = (
        'A mask must have one channel and the size of the upright image, and no worker-side step '
        'may resize the image without it.'
    )

    def shape(self, size: tuple[int, ...]) -> tuple[int | str, ...]:
        return size

    def checked(self, value: Any, size: tuple[int, ...], results: dict) -> np.ndarray:
        value = super().checked(value, size, results)
        narrowed = value.dtype.kind in 'iu' and not np.can_cast(value.dtype, np.int32)
        if narrowed and not -(2**31) <= value.min(initial=0) <= value.max(initial=0) < 2**31:
            raise TargetError(f'{self.key} of {describe(results)} has values beyond 32 bits.')
        return value

    def move(self, value: np.ndarray, plan: Plan, targets: Targets) -> np.ndarray:
        return move_maps(value, plan, targets.ignore if self.ignores else None)


class SegmentationMap(Map):
    """H x W class numbers. A flip may swap pairs of them."""

    ignores = True

    def move(self, value: np.ndarray, plan: Plan, targets: Targets) -> np.ndarray:
        wider = {'bool': 'uint8', 'int8': 'int16'}  # these cannot hold the padding's 255
        value = value.astype(wider.get(value.dtype.name, value.dtype), copy=False)
        labels = super().move(value, plan, targets)
        for pairs in (pairs for swapped, pairs in plan.label_swaps if swapped[0]):
            before = labels.copy()
            for first, second in pairs:
                labels[before == first], labels[before == second] = second, first
        return labels


class InstanceMasks(Map):
    """K x H x W."""

    per_instance, pastes = True, False

    def shape(self, size: tuple[int, ...]) -> tuple[int | str, ...]:
        return 'instances', *size


BOXES = Boxes('gt_bboxes')
KINDS: dict[str, Kind] = {
    kind.key: kind
    for kind in (
        SegmentationMap('gt_seg_map'),
        InstanceMasks('gt_masks'),
        Map('gt_depth_map'),
        BOXES,
        Kind('gt_bboxes_labels'),
        Kind('gt_ignore_flags'),
        Keypoints('gt_keypoints'),
    )
}
TARGET_KEYS = tuple(KINDS)
MOVING_KEYS = tuple(key for key, kind in KINDS.items() if kind.moves)


class Targets(NamedTuple):
    """The checked targets of one sample, beside an image of ``size``.

    Attributes:
        mirrors: The sample's keys that say which keypoints are left and right.
        ignore: The value of a segmentation map where there is no image.
    """

    values: dict[str, np.ndarray]
    size: tuple[int, int]
    mirrors: dict[str, Any]
    ignore: int

    @classmethod
    def of(cls, results: dict, size: tuple[int, int], ignore: int = 255) -> Targets:
        """Copies, since a step may use its arrays again. Raises TargetError."""
        kinds = [kind for key, kind in KINDS.items() if results.get(key) is not None]
        values = {kind.key: kind.checked(results[kind.key], size, results).copy() for kind in kinds}
        counts = {kind.key: len(values[kind.key]) for kind in kinds if kind.per_instance}
        if len(set(counts.values())) > 1:
            raise TargetError(f'{describe(results)} needs one row per instance, but has {counts}.')
        mirrors = {key: results[key] for key in MIRROR_KEYS if results.get(key) is not None}
        return cls(values, size, mirrors, ignore)

    def moved(self, plan: Plan) -> dict[str, np.ndarray]:
        """The values after a plan of one row. An instance goes if nothing is left of its box."""
        values = dict(self.values)
        if BOXES.key in values:
            boxes = values[BOXES.key] = BOXES.move(values[BOXES.key], plan, self)
            kept = boxes[:, 2] > boxes[:, 0]
            values.update({k: value[kept] for k, value in values.items() if KINDS[k].per_instance})
        others = (KINDS[key] for key in values if key != BOXES.key)
        return values | {kind.key: kind.move(values[kind.key], plan, self) for kind in others}
