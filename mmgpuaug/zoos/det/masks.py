"""Instance masks that are neither resized nor sent at full size."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes, get_box_type
from mmdet.structures.mask import BitmapMasks

from ..nearest import nearest_positions, picked
from .runs import NOTHING, Patch


def _while_sparse(method: Callable) -> Any:
    """Once the full masks are made, they may have been edited, so stock's method takes over."""
    name = method.__name__

    @functools.wraps(method)
    def either(self: SparseMasks, *args: Any, **kwargs: Any) -> Any:
        chosen = method if self.is_sparse else getattr(BitmapMasks, name)
        return chosen(self, *args, **kwargs)

    return either


class SparseMasks(BitmapMasks):
    """``BitmapMasks`` that hold each instance's box alone, and only note how it has moved.

    Nearest sampling, crops, flips and pads all pick whole rows and columns, so two lists of
    positions say what has become of a mask. Whoever reads ``masks`` gets them in full, and from
    then on these are ordinary masks, as they are from the constructor. A pickle holds the boxes as
    bits, and opens as plain ``BitmapMasks``.
    """

    _patches: list[np.ndarray]  # each transposed, as COCO has it, with a frame of zeros round it
    _rows: np.ndarray  # (K, H), the position in its patch that each row shows
    _columns: np.ndarray  # (K, W), the same for each column

    @classmethod
    def _held(cls, patches: list[np.ndarray], rows: np.ndarray, columns: np.ndarray) -> SparseMasks:
        masks = object.__new__(cls)
        masks._patches, masks._rows, masks._columns = patches, rows, columns
        masks.height, masks.width = rows.shape[1], columns.shape[1]
        return masks

    @classmethod
    def of(cls, patches: Sequence[Patch], height: int, width: int) -> SparseMasks:
        framed = [_framed(patch.T) for _, _, patch in patches]
        corners = np.array([patch[:2] for patch in patches], dtype=np.int32).reshape(-1, 2, 1)
        ends = np.array([one.T.shape for one in framed], dtype=np.int32).reshape(-1, 2, 1) - 1
        rows, columns = (
            (np.arange(1, length + 1, dtype=np.int32) - corners[:, axis]).clip(0, ends[:, axis])
            for axis, length in enumerate((height, width))
        )
        return cls._held(framed, rows, columns)

    @property
    def is_sparse(self) -> bool:
        return 'masks' not in vars(self)

    @functools.cached_property
    def masks(self) -> np.ndarray:
        return self.dense().masks

    def dense(self) -> BitmapMasks:
        """As stock's own class."""
        if self.is_sparse:
            return _dense(self._shown, self.height, self.width)
        return _holding(self.masks, self.height, self.width)

    def __len__(self) -> int:
        return len(self._patches if self.is_sparse else self.masks)

    def __deepcopy__(self, memo: dict) -> BitmapMasks:
        return copy.copy(self) if self.is_sparse else copy.deepcopy(self.dense(), memo)

    def __copy__(self) -> BitmapMasks:
        return self._moved(lambda at, axis: at) if self.is_sparse else self.dense()

    def __reduce__(self) -> tuple:
        if not self.is_sparse:
            return _holding, (self.masks, self.height, self.width)
        bits = [(y, x, patch.shape[1], np.packbits(patch, axis=1)) for y, x, patch in self._shown]
        return _from_bits, (bits, self.height, self.width)

    @_while_sparse
    def __getitem__(self, index: Any) -> SparseMasks:
        kept = np.arange(len(self))[index].reshape(-1)
        masks = self._held([self._patches[k] for k in kept], self._rows[kept], self._columns[kept])
        if '_shown' in vars(self):
            masks._shown = [self._shown[k] for k in kept]
        return masks

    @property
    def areas(self) -> np.ndarray:
        if not self.is_sparse:
            return super().areas
        return np.array([np.count_nonzero(patch) for _, _, patch in self._shown], dtype=np.uint64)

    @classmethod
    def cat(cls, masks: Sequence[Any]) -> BitmapMasks:
        if not (masks and all(isinstance(one, SparseMasks) and one.is_sparse for one in masks)):
            return BitmapMasks.cat(masks)
        lists = (
            np.concatenate([getattr(one, name) for one in masks]) for name in ('_rows', '_columns')
        )
        return cls._held([patch for one in masks for patch in one._patches], *lists)

    @_while_sparse
    def get_bboxes(self, dst_type: Any = 'hbb') -> Any:
        if get_box_type(dst_type)[1] is not HorizontalBoxes:
            return self.dense().get_bboxes(dst_type)
        corners = np.zeros((len(self), 4), dtype=np.float32)
        for box, (top, left, patch) in zip(corners, self._shown, strict=True):
            x, y, width, height = cv2.boundingRect(patch)
            if width:
                box[:] = left + x, top + y, left + x + width, top + y + height
        return HorizontalBoxes(torch.from_numpy(corners), clone=False)

    def union(self) -> Patch:
        """What any of them covers. They must be sparse."""
        shown = [one for one in self._shown if one[2].size] or [NOTHING]
        corners = np.array([one[:2] for one in shown])
        top, left = corners.min(axis=0).tolist()
        bottom, right = (corners + [one[2].shape for one in shown]).max(axis=0).tolist()
        covered = np.zeros((bottom - top, right - left), dtype=np.uint8)
        for y, x, patch in shown:
            covered[y - top :, x - left :][: len(patch), : patch.shape[1]] |= patch
        return top, left, covered

    def without(self, cover: Patch) -> SparseMasks:
        """These masks, less what ``cover`` hides of them. They must be sparse."""
        return self.of([_less(one, cover) for one in self._shown], self.height, self.width)

    @_while_sparse
    def rescale(self, scale: Any, interpolation: str = 'nearest') -> BitmapMasks:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1], interpolation)

    @_while_sparse
    def resize(self, out_shape: Sequence[int], interpolation: str = 'nearest') -> BitmapMasks:
        if interpolation != 'nearest':
            return super().resize(out_shape, interpolation)
        return self._moved(
            lambda at, axis: at.take(nearest_positions(at.shape[1], out_shape[axis]), axis=1)
        )

    @_while_sparse
    def flip(self, flip_direction: str = 'horizontal') -> BitmapMasks:
        kept = {'horizontal': 0, 'vertical': 1, 'diagonal': None}[flip_direction]
        return self._moved(lambda at, axis: at if axis == kept else at[:, ::-1])

    @_while_sparse
    def crop(self, bbox: np.ndarray) -> BitmapMasks:
        corner, end = np.clip(bbox[::-1].reshape(2, 2)[::-1], 0, (self.height, self.width))
        return self._placed(np.maximum(end - corner, 1), -corner)

    @_while_sparse
    def pad(self, out_shape: Sequence[int], pad_val: int = 0) -> BitmapMasks:
        if pad_val or out_shape[0] < self.height or out_shape[1] < self.width:
            return super().pad(out_shape, pad_val)
        return self._placed(out_shape, (0, 0))

    @_while_sparse
    def expand(self, expanded_h: int, expanded_w: int, top: int, left: int) -> BitmapMasks:
        return self._placed((expanded_h, expanded_w), (top, left))

    @_while_sparse
    def translate(
        self, out_shape: Any, offset: float, direction: str = 'horizontal', *more: Any, **rest: Any
    ) -> BitmapMasks:
        if more or rest or direction not in ('horizontal', 'vertical') or offset % 1:
            return super().translate(out_shape, offset, direction, *more, **rest)
        shift = (0, int(offset)) if direction == 'horizontal' else (int(offset), 0)
        return self._placed(out_shape, (0, 0))._placed(out_shape, shift)  # stock cuts first

    def _moved(self, move: Callable[[np.ndarray, int], np.ndarray]) -> SparseMasks:
        return self._held(self._patches, move(self._rows, 0), move(self._columns, 1))

    def _placed(self, size: Any, corner: Any) -> SparseMasks:
        """With its top left at ``corner`` of a frame of ``size``."""

        def place(at: np.ndarray, axis: int) -> np.ndarray:
            wanted = np.arange(size[axis]) - corner[axis]
            return at.take(wanted, axis=1, mode='clip') * ((wanted >= 0) & (wanted < at.shape[1]))

        return self._moved(place)

    @functools.cached_property
    def _shown(self) -> list[Patch]:
        """Each mask as it is now. Other SparseMasks may share these, so nobody writes to them."""
        if not self._patches:
            return []
        ends = np.array([patch.shape for patch in self._patches]) - 1
        spans = zip(_spans(self._rows, ends[:, 1]), _spans(self._columns, ends[:, 0]), strict=True)
        shown = []
        for k, (down, across) in enumerate(spans):
            if down.stop and across.stop:
                patch = picked(self._patches[k], self._rows[k, down], self._columns[k, across])
                shown.append((down.start, across.start, patch))
            else:
                shown.append(NOTHING)
        return shown


def _spans(positions: np.ndarray, ends: np.ndarray) -> list[slice]:
    """For each mask, the part of an axis that lies inside its patch's frame. It may end at 0."""
    inside = (positions > 0) & (positions < ends[:, None].astype(positions.dtype))
    stops = (inside.shape[1] - inside[:, ::-1].argmax(axis=1)) * inside.any(axis=1)
    return list(map(slice, inside.argmax(axis=1).tolist(), stops.tolist()))


def _less(mask: Patch, cover: Patch) -> Patch:
    top, left = max(mask[0], cover[0]), max(mask[1], cover[1])
    rest = mask[2].copy()
    own, over = (
        rest[top - mask[0] :, left - mask[1] :],
        cover[2][top - cover[0] :, left - cover[1] :],
    )
    both = np.s_[: min(len(own), len(over)), : min(own.shape[1], over.shape[1])]
    own[both] &= ~over[both]
    return mask[0], mask[1], rest


def _framed(patch: np.ndarray) -> np.ndarray:
    framed = np.zeros((len(patch) + 2, patch.shape[1] + 2), dtype=np.uint8)
    framed[1:-1, 1:-1] = patch
    return framed


def _holding(masks: np.ndarray, height: int, width: int) -> BitmapMasks:
    result = BitmapMasks([], height, width)  # its constructor would copy them
    result.masks = masks
    return result


def _dense(patches: Sequence[Patch], height: int, width: int) -> BitmapMasks:
    result = _holding(np.zeros((len(patches), height, width), dtype=np.uint8), height, width)
    for mask, (top, left, patch) in zip(result.masks, patches, strict=True):
        mask[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return result


def _from_bits(packed: Sequence[tuple], height: int, width: int) -> BitmapMasks:
    patches = [(y, x, np.unpackbits(bits, axis=1, count=count)) for y, x, count, bits in packed]
    return _dense(patches, height, width)
