"""The adapters of mmdet's steps that load annotations and pack them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.datasets import transforms as stock
from mmdet.structures.bbox import HorizontalBoxes

from ...loader.pipeline import in_worker
from ..dense import Annotating, Packing
from ..mmcv import adapts
from ..mmcv.label_maps import LoadsLabelMap, with_cached_maps
from .masks import SparseMasks
from .runs import Patch, polygon_patches


def _on_its_own(method: Callable) -> Any:
    def call(self: Instances, *args: Any) -> Any:
        if self.is_shared:
            self[:], self.is_shared = copy.deepcopy(list.copy(self)), False
        return method(self, *args)

    return call


class Instances(list):
    """A sample's raw annotations. Mixing copies whole samples, and these would take most of that.

    So a deep copy shares its items, until somebody takes one out of either list.
    """

    is_shared = False
    __getitem__, __iter__ = _on_its_own(list.__getitem__), _on_its_own(list.__iter__)
    __reversed__, __add__ = _on_its_own(list.__reversed__), _on_its_own(list.__add__)
    pop, copy = _on_its_own(list.pop), _on_its_own(list.copy)

    def __deepcopy__(self, memo: dict) -> Instances:
        copied = Instances(list.copy(self))
        self.is_shared = copied.is_shared = True
        return copied

    def __reduce__(self) -> tuple:
        return list, (list(self),)


def copy_instances_quickly(results: dict) -> None:
    if type(results.get('instances')) is list:
        results['instances'] = Instances(results['instances'])


@adapts(stock.LoadAnnotations)
class LoadAnnotations(Annotating, LoadsLabelMap):
    """Of each bitmap mask it keeps the box alone."""

    _load_seg_map = with_cached_maps(stock.LoadAnnotations._load_seg_map)

    def transform(self, results: dict) -> dict:
        results = super().transform(results)
        copy_instances_quickly(results)
        return results

    def _load_bboxes(self, results: dict) -> None:
        """torch reads an array several times as quickly as it does nested lists."""
        instances = results.get('instances')
        if self.box_type != 'hbox' or not instances:
            super()._load_bboxes(results)  # type: ignore[misc]
            return
        corners = np.array([one['bbox'] for one in instances], dtype=np.float32)
        results['gt_bboxes'] = HorizontalBoxes(torch.from_numpy(corners), clone=False)
        results['gt_ignore_flags'] = np.array([one['ignore_flag'] for one in instances], dtype=bool)

    def _load_masks(self, results: dict) -> None:
        size = tuple(results['ori_shape'])
        shapes = self._process_masks(results) if self.poly2mask else None
        if shapes is None or any(
            isinstance(one, dict) and tuple(one['size']) != size for one in shapes
        ):
            super()._load_masks(results)  # type: ignore[misc]
        else:
            drawn = iter(polygon_patches([one for one in shapes if isinstance(one, list)], *size))
            patches = [
                next(drawn) if isinstance(one, list) else _patch(self._poly2mask(one, *size))
                for one in shapes
            ]
            results['gt_masks'] = SparseMasks.of(patches, *size)


@adapts(stock.LoadPanopticAnnotations)
class LoadPanopticAnnotations(LoadAnnotations):
    """Its masks and its label map both come from one file."""

    _load_by_stock = with_cached_maps(stock.LoadPanopticAnnotations._load_masks_and_semantic_segs)

    def reads_map(self) -> bool:
        return self.with_mask or self.with_seg

    def _load_masks_and_semantic_segs(self, results: dict) -> None:
        earlier = results.get('gt_masks')
        self._load_by_stock(results)
        if results.get('gt_masks') is not earlier:
            masks = results['gt_masks']
            results['gt_masks'] = SparseMasks.of([*map(_patch, masks)], masks.height, masks.width)


def _patch(mask: np.ndarray) -> Patch:
    if mask.flags.f_contiguous:  # as pycocotools leaves it, which OpenCV would have to copy
        top, left, height, width = cv2.boundingRect(mask.T)
    else:
        left, top, width, height = cv2.boundingRect(mask)
    return top, left, mask[top : top + height, left : left + width]


@adapts(stock.PackDetInputs)
class PackDetInputs(Packing):
    """The data sample holds stock's classes. In a worker, its journey gives it those."""

    def transform(self, results: dict) -> dict:
        if 'instances' in self.meta_keys and type(results.get('instances')) is Instances:
            results['instances'] = list(results['instances'])
        packed = super().transform(results)
        sample = packed['data_samples']
        for instances in () if in_worker() else (sample.gt_instances, sample.ignored_instances):
            if isinstance(instances.get('masks'), SparseMasks):
                instances.masks = instances.masks.dense()
        return packed
