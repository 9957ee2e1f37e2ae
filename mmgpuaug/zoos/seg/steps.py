"""The adapters of mmseg's steps. Stock's code moves the label maps."""

from __future__ import annotations

import cv2
import numpy as np
from mmseg.datasets import transforms as stock
from numpy import random

from ...lazy import Adapter, EightBit, LazyImage, ops
from ...lazy.ops import LEVELS
from ...plan import Plan
from ...plan.stages import MOST_TILES
from ...transforms.base import unsupported_filter
from ..albu import Albu
from ..dense import Annotating, Bgr, Packing
from ..mmcv import adapts
from ..mmcv.containers import ResizeShortestEdge
from ..mmcv.functions import as_opencv_returns
from ..mmcv.label_maps import LoadsLabelMap
from ..mmcv.steps import Moving, Resize
from ..nearest import nearest_positions, picked
from ..painting import Painting

_EXACT_COUNT = 1 << 24  # OpenCV returns counts as float32
_TRIES = 10  # of a crop, for one in which no class is too large

adapts(stock.ResizeShortestEdge)(ResizeShortestEdge)
adapts(stock.RandomFlip, stock.RandomRotate)(Moving)
adapts(stock.RandomCutOut)(Painting)
adapts(stock.PackSegInputs)(Packing)


@adapts(stock.LoadAnnotations)
class LoadAnnotations(Annotating, LoadsLabelMap):
    """It renumbers all classes in one pass."""

    def _load_seg_map(self, results: dict) -> None:
        reduces = results['reduce_zero_label']
        if self.reduce_zero_label not in (None, reduces):  # stock has the error for it
            super()._load_seg_map(results)  # type: ignore[misc]
        labels = self.label_map(results['seg_map_path']).squeeze()
        labels = labels.astype(np.uint8, copy=False)
        if reduces:  # 0 wraps round to 255, and 255 is to stay
            labels = labels - (labels != 255).view(np.uint8)
        if results.get('label_map'):
            table = LEVELS.copy()
            for old, new in results['label_map'].items():
                table[old == LEVELS] = new
            labels = cv2.LUT(labels, table).reshape(labels.shape)
        results['gt_seg_map'] = labels
        results['seg_fields'].append('gt_seg_map')


@adapts(stock.Resize)
class SegResize(Resize):
    """It takes whole rows and columns of a map of bytes, in half of OpenCV's time."""

    def _resize_seg(self, results: dict) -> None:
        maps: dict = {key: results.get(key) for key in results.get('seg_fields', [])}
        if self.backend != 'cv2' or not all(map(_is_bytes, maps.values())):
            super()._resize_seg(results)  # type: ignore[misc]
            return
        for key, labels in maps.items():
            scale = results['scale']
            size = self.fitted(labels.shape[::-1], scale) if self.keep_ratio else scale
            rows, columns = map(nearest_positions, labels.shape, size[::-1])
            results[key] = picked(cv2.transpose(labels), rows, columns)


def _is_bytes(labels: object) -> bool:
    return isinstance(labels, np.ndarray) and labels.dtype == np.uint8 and labels.ndim == 2


@adapts(stock.ResizeToMultiple)
class ResizeToMultiple(Moving):
    draws = False

    def declines(self, image: LazyImage) -> str:
        problem = unsupported_filter(self.interpolation or 'bilinear', resizing=True)
        return problem or super().declines(image)


@adapts(stock.RandomRotFlip)
class RandomRotFlip(Moving):
    def random_rot_flip(self, results: dict) -> dict:
        image, quarters, axis = results['img'], random.randint(0, 4), random.randint(0, 2)
        image = image.turned(clockwise=False) if quarters % 2 else image
        half = quarters >= 2  # half a turn flips both axes
        results['img'] = image.flipped(half != (axis == 0), half != (axis == 1))
        for key in results.get('seg_fields', []):
            results[key] = np.flip(np.rot90(results[key], quarters), axis).copy()
        return results


@adapts(stock.CLAHE)
class CLAHE(Adapter):
    """It equalises each channel on its own."""

    draws = False

    def declines(self, image: LazyImage) -> str:
        if image.flat or image.pixel.dtype != 'uint8' or image.pixel.masks:
            return f'it has no kernel for {image.pixel}'
        if not 0 < min(self.tile_grid_size) <= max(self.tile_grid_size) <= MOST_TILES:
            return f'its kernel takes from 1 to {MOST_TILES} tiles a side'
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        settings = self.clip_limit, tuple(self.tile_grid_size[::-1]), False
        results['img'] = results['img'].then(ops.clahe, settings)
        return results


@adapts(stock.AdjustGamma)
class AdjustGamma(EightBit):
    draws = False

    def transform(self, results: dict) -> dict:
        results['img'] = as_opencv_returns(results['img'].then(ops.table, (), self.table))
        return results


@adapts(stock.Albu)
class RgbAlbu(Albu):
    to_rgb = True


@adapts(stock.RandomCrop)
class RandomCrop(Moving):
    """It counts a map's classes, where stock sorts its pixels."""

    def crop_bbox(self, results: dict) -> tuple:
        size, labels = np.array(self.crop_size), results.get('gt_seg_map')
        if self.cat_max_ratio >= 1 or np.prod(size) > _EXACT_COUNT or not _is_bytes(labels):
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
