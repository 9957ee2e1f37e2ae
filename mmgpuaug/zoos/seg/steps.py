"""The adapters of mmseg's steps. Stock's code moves the label maps."""

from __future__ import annotations

import cv2
import mmcv
import numpy as np
from mmengine import fileio
from mmseg.datasets import transforms as stock
from numpy import random

from ...lazy import LazyImage, Walker, ops
from ...lazy.adapters import Walk
from ...lazy.ops import LEVELS
from ...plan import Plan
from ..dense import Annotating, Bgr, Packing
from ..mmcv import adapts
from ..mmcv.containers import Container
from ..mmcv.steps import Moving, Resize

_EXACT_COUNT = 1 << 24  # OpenCV returns counts as float32
_TRIES = 10  # of a crop, for one in which no class is too large

adapts(stock.Resize)(Resize)
adapts(stock.RandomFlip)(Moving)
adapts(stock.PackSegInputs)(Packing)


@adapts(stock.LoadAnnotations)
class LoadAnnotations(Annotating):
    """It renumbers all classes in one pass."""

    def _load_seg_map(self, results: dict) -> None:
        reduces = results['reduce_zero_label']
        if self.reduce_zero_label not in (None, reduces):  # stock has the error for it
            super()._load_seg_map(results)  # type: ignore[misc]
        content = fileio.get(results['seg_map_path'], backend_args=self.backend_args)
        labels = mmcv.imfrombytes(content, 'unchanged', backend=self.imdecode_backend).squeeze()
        table = np.where(LEVELS % 255, LEVELS - 1, 255) if reduces else LEVELS
        renumbered = table.astype(np.uint8)
        for old, new in (results.get('label_map') or {}).items():
            renumbered[table == old] = new
        labels = labels.astype(np.uint8, copy=False)
        results['gt_seg_map'] = cv2.LUT(labels, renumbered).reshape(labels.shape)
        results['seg_fields'].append('gt_seg_map')


@adapts(stock.ResizeShortestEdge)
class ResizeShortestEdge(Container):
    draws = False

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        self.resize.scale = self._get_output_shape(results['img'], self.scale)
        return walker.walk(self.resize, results, at)


@adapts(stock.RandomCrop)
class RandomCrop(Moving):
    """It counts a map's classes, where stock sorts its pixels."""

    def crop_bbox(self, results: dict) -> tuple:
        size, labels = np.array(self.crop_size), results.get('gt_seg_map')
        fits = np.prod(size) <= _EXACT_COUNT and getattr(labels, 'dtype', None) == np.uint8
        if self.cat_max_ratio >= 1 or not (fits and getattr(labels, 'ndim', 0) == 2):
            return super().crop_bbox(results)  # type: ignore[misc]
        slack = np.maximum(results['img'].size - size, 0).tolist()
        for tried in range(_TRIES + 1):
            top, left = (random.randint(0, most + 1) for most in slack)
            box = top, top + self.crop_size[0], left, left + self.crop_size[1]
            if tried == _TRIES or self._is_mixed(self.crop(labels, box)):
                break
        return box

    def _is_mixed(self, labels: np.ndarray) -> bool:
        counts = cv2.calcHist([labels], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        counts = counts[(counts > 0) & (self.ignore_index != LEVELS)]
        return len(counts) > 1 and counts.max() / counts.sum() < self.cat_max_ratio


@adapts(stock.PhotoMetricDistortion)
class PhotoMetricDistortion(Bgr):
    """Stock's own arithmetic makes its tables."""

    def brightness(self, image: LazyImage) -> LazyImage:
        return _through(image, super().brightness(LEVELS))  # type: ignore[misc]

    def contrast(self, image: LazyImage) -> LazyImage:
        return _through(image, super().contrast(LEVELS))  # type: ignore[misc]

    def saturation(self, image: LazyImage) -> LazyImage:
        if not random.randint(2):
            return image
        gain = random.uniform(self.saturation_lower, self.saturation_upper)
        return image.then(Plan.hsv_tables, (), (LEVELS, self.convert(LEVELS, alpha=gain), LEVELS))

    def hue(self, image: LazyImage) -> LazyImage:
        if not random.randint(2):
            return image
        turned = (np.arange(256) + random.randint(-self.hue_delta, self.hue_delta)) % 180
        return image.then(Plan.hsv_tables, (), (turned, LEVELS, LEVELS))


def _through(image: LazyImage, table: np.ndarray) -> LazyImage:
    """Stock gives back the very array of levels if it has drawn no change."""
    return image if table is LEVELS else image.then(ops.table, (), table)
