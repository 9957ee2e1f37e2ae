"""The adapter of mmdet's ``CopyPaste``. The other image shows through a stencil of its masks."""

from __future__ import annotations

import cv2
import numpy as np
from mmdet.datasets import transforms as stock
from mmdet.structures.bbox import autocast_box_type

from ...lazy import LazyImage
from ...lazy.values import unguarded
from ..mmcv import adapts
from ..pasting import Mixing, lazy_image_of
from .masks import SparseMasks
from .runs import Patch


@adapts(stock.CopyPaste)
class CopyPaste(Mixing):
    """Stock's arithmetic leaves an int64 image. Ours holds bytes, until a step reads it."""

    def can_mix(self, results: dict) -> bool:
        others = results.get('mix_results', ())
        if len(others) != 1 or not super().can_mix(results):
            return False
        return lazy_image_of(others[0]).size == results['img'].size

    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        (other,) = map(unguarded, results['mix_results'])
        other = self._select_object(other) if self.selected else other
        own, source = results['img'], lazy_image_of(other)
        masks = results.get('gt_masks'), other.get('gt_masks')
        if all(_is_sparse(one, own.size) for one in masks) and len(other['gt_bboxes']):
            top, left, stencil = self._paste_sparse(results, other)
        else:
            top, left, stencil = self._paste_dense(results, other)
        results['img'] = own
        if stencil.size:
            part = source.but(at=own.at, random=True).cropped(top, left, *stencil.shape)
            pieces = [(own, 0, 0), (part, top, left)]
            results['img'] = LazyImage.pasted(pieces, own.size, stencil=stencil)
        if len(other['gt_bboxes']):
            results['img'] = results['img'].but(wide=True)
        return results

    def _paste_sparse(self, results: dict, other: dict) -> Patch:
        """Paste the instances, with no mask made at full size. Returns what they cover."""
        covered, old = other['gt_masks'].union(), results['gt_bboxes']
        masks = results['gt_masks'].without(covered)
        boxes = masks.get_bboxes(type(old))
        unmoved = ((boxes.tensor - old.tensor).abs() <= self.bbox_occluded_thr).all(dim=-1)
        kept = unmoved.numpy() | (masks.areas > self.mask_occluded_thr)
        results['gt_bboxes'] = other['gt_bboxes'].cat([boxes[kept], other['gt_bboxes']])
        results['gt_masks'] = SparseMasks.cat([masks[kept], other['gt_masks']])
        for key in ('gt_bboxes_labels', 'gt_ignore_flags'):
            results[key] = np.concatenate([results[key][kept], other[key]])
        return covered

    def _paste_dense(self, results: dict, other: dict) -> Patch:
        """The same by stock's code, which pastes an image of ones onto one of zeros."""
        shape = (*results['img'].size, 1)
        results['img'], ones = np.zeros(shape, np.uint8), np.ones(shape, np.uint8)
        covered = self._copy_paste(results, {**other, 'img': ones})['img'][..., 0].astype(np.uint8)
        left, top, width, height = cv2.boundingRect(covered)
        return top, left, covered[top : top + height, left : left + width]


def _is_sparse(masks: object, size: tuple[int, int]) -> bool:
    is_sparse = isinstance(masks, SparseMasks) and masks.is_sparse
    return is_sparse and (masks.height, masks.width) == size  # type: ignore[attr-defined]
