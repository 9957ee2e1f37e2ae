"""The adapters of mmdet's steps that load annotations and pack them."""

from __future__ import annotations

import copy
import pickle
from typing import Any

import cv2
from mmdet.datasets import transforms as stock

from ...loader.pipeline import in_worker
from ..dense import Annotating, Packing
from ..mmcv import adapts
from .masks import SparseMasks
from .runs import Patch, polygons_patch


class Instances(list):
    """A sample's raw annotations. Mixing copies whole samples, and these take most of that time."""

    def __deepcopy__(self, memo: dict) -> Instances:
        try:
            return Instances(pickle.loads(pickle.dumps(list(self), pickle.HIGHEST_PROTOCOL)))
        except (AttributeError, TypeError, pickle.PicklingError):
            return Instances(copy.deepcopy(list(self), memo))

    def __reduce__(self) -> tuple:
        return list, (list(self),)


def copy_instances_quickly(results: dict) -> None:
    if type(results.get('instances')) is list:
        results['instances'] = Instances(results['instances'])


@adapts(stock.LoadAnnotations)
class LoadAnnotations(Annotating):
    """Of each bitmap mask it keeps the box alone."""

    def transform(self, results: dict) -> dict:
        copy_instances_quickly(results)
        return super().transform(results)

    def _load_masks(self, results: dict) -> None:
        size = tuple(results['ori_shape'])
        shapes = self._process_masks(results) if self.poly2mask else None
        if shapes is None or any(
            isinstance(one, dict) and tuple(one['size']) != size for one in shapes
        ):
            super()._load_masks(results)  # type: ignore[misc]
        else:
            results['gt_masks'] = SparseMasks.of([self._patch(one, *size) for one in shapes], *size)

    def _patch(self, shape: Any, height: int, width: int) -> Patch:
        if isinstance(shape, list):
            return polygons_patch(shape, height, width)
        columns = self._poly2mask(shape, height, width).T  # that is how it lies in memory
        top, left, down, across = cv2.boundingRect(columns)
        return top, left, columns[left : left + across, top : top + down].T


@adapts(stock.PackDetInputs)
class PackDetInputs(Packing):
    """The data sample holds stock's classes. In a worker, its journey gives it those."""

    def transform(self, results: dict) -> dict:
        if type(results.get('instances')) is Instances:
            results['instances'] = list(results['instances'])
        packed = super().transform(results)
        sample = packed['data_samples']
        for instances in () if in_worker() else (sample.gt_instances, sample.ignored_instances):
            if isinstance(instances.get('masks'), SparseMasks):
                instances.masks = instances.masks.dense()
        return packed
