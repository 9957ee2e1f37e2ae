"""A class for each kind of target, and the collection of a sample's targets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import TargetError, describe
from ..kernels import upload
from ..structures import Layers, Plan
from .shapes import Chain, mirror_order, move_boxes, move_keypoints

# What earlier steps have done to the image, and what says which keypoints are left and right.
_CONTEXT_KEYS = ('homography_matrix', 'source_shape', 'scale_factor', 'flip_direction')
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

    def packed(self, value: np.ndarray) -> np.ndarray | Layers:
        """The form in which a checked value travels."""
        return value

    def move(self, values: Sequence[np.ndarray], chain: Chain, extras: list[dict]) -> Sequence:
        """The ``values`` of some samples after ``chain``, which has a row for each sample."""
        return values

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

    def move(self, values: Sequence[np.ndarray], chain: Chain, extras: list[dict]) -> Sequence:
        counts = [len(boxes) for boxes in values]
        owner = np.repeat(np.arange(len(values)), counts)
        boxes = np.concatenate(values, dtype=np.float64)
        boxes = move_boxes(boxes, [(matrices[owner], cut[owner]) for matrices, cut in chain])
        return np.split(boxes.astype(np.float32), np.cumsum(counts)[:-1])


class Keypoints(Kind):
    """K x P x 3. Left and right change places in a mirror image."""

    moves, mend = True, 'A point is x, y, visibility.'

    def shape(self, size: tuple[int, ...]) -> tuple[int | str, ...]:
        return 'instances', 'points', 3

    def move(self, values: Sequence[np.ndarray], chain: Chain, extras: list[dict]) -> Sequence:
        moved = []
        for i, (points, context) in enumerate(zip(values, extras, strict=True)):
            own, total = [(matrices[[i]], cut[[i]]) for matrices, cut in chain], np.eye(3)
            for matrices, _ in own:
                total = matrices[0] @ total
            points = move_keypoints(points, own).astype(np.float32)
            moved.append(points[:, mirror_order(context, points.shape[1], total)])
        return moved


class Map(Kind):
    """H x W, such as a depth map. It travels in the images' buffer, and the kernels move it.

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

    def packed(self, value: np.ndarray) -> Layers:
        wide = 'float32' if value.dtype.kind == 'f' else 'int32'
        stored = 'uint8' if value.dtype.name in ('uint8', 'bool') else wide
        # torch can do little with unsigned types wider than a byte.
        dtype = stored if value.dtype.kind == 'u' else value.dtype.name
        return Layers(value.astype(stored, copy=False), dtype)

    def relabel(self, maps: torch.Tensor, plan: Plan, owner: np.ndarray) -> torch.Tensor:
        """The moved ``maps`` of the images ``owner``, with any change to their values."""
        return maps


class SegmentationMap(Map):
    """H x W class numbers. A flip may swap pairs of them."""

    ignores = True

    def packed(self, value: np.ndarray) -> Layers:
        wider = {'bool': 'uint8', 'int8': 'int16'}  # these cannot hold the padding's 255
        return super().packed(value.astype(wider.get(value.dtype.name, value.dtype), copy=False))

    def relabel(self, maps: torch.Tensor, plan: Plan, owner: np.ndarray) -> torch.Tensor:
        for swapped, pairs in plan.label_swaps:
            flipped, before = upload(swapped[owner, None, None], maps.device), maps
            for first, second in pairs:
                maps = maps.masked_fill(flipped & (before == first), second)
                maps = maps.masked_fill(flipped & (before == second), first)
        return maps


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
_ALL_KEYS = frozenset(TARGET_KEYS + _CONTEXT_KEYS + MIRROR_KEYS)


def collect_extras(
    results: dict, size: tuple[int, ...], targets: Collection[str] = TARGET_KEYS
) -> dict[str, Any] | None:
    """The checked ``targets`` of a sample whose image is ``size``, or None if it has nothing."""
    if _ALL_KEYS.isdisjoint(results):
        return None
    context = _CONTEXT_KEYS + MIRROR_KEYS
    extras, counts = {key: results[key] for key in context if results.get(key) is not None}, {}
    for kind in (KINDS[key] for key in targets if results.get(key) is not None):
        value = kind.checked(results[kind.key], size, results)
        extras[kind.key] = kind.packed(value)
        if kind.per_instance:
            counts[kind.key] = len(value)
    if len(set(counts.values())) > 1:
        raise TargetError(f'{describe(results)} needs one row per instance, but has {counts}.')
    return extras or None


def moving_keys(extras: Iterable[Iterable[str] | None]) -> list[str]:
    """The targets that geometry changes, of those that some sample of a batch has."""
    present = {key for sample in filter(None, extras) for key in sample}
    return [key for key, kind in KINDS.items() if kind.moves and key in present]


def mask_census(extras: Iterable[dict | None]) -> Counter[str]:
    """Counts the segmentation maps that have only ``'0 and 255'``, and those with ``'classes'``."""
    counts: Counter[str] = Counter()
    for sample in (sample for sample in extras if sample and 'gt_seg_map' in sample):
        values = sample['gt_seg_map'].values
        if ((values != 0) & (values != 255)).any():
            counts['classes'] += 1
        elif values.any():
            counts['0 and 255'] += 1
    return counts
