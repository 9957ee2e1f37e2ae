"""The twins of mmdet's steps of one image."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.datasets import transforms as stock
from mmdet.datasets.transforms.transforms import rescale_size
from mmdet.structures.bbox import autocast_box_type

from ...plan import Interp, Pixel, Plan
from ...transforms.base import colour
from ..traced import Tinted
from ..twins import (
    PIXEL_FREE,
    SLICING,
    Packing,
    Padding,
    Resizing,
    Twin,
    is_bgr,
    traced_only,
    tracing_twin,
)
from .masks import SparseMasks
from .runs import Patch, polygons_patch

SLICING.update((stock.RandomFlip, stock.RandomFlip_GLIP, stock.RandomCrop, stock.MinIoURandomCrop))
PIXEL_FREE.update((
    stock.FilterAnnotations, stock.LoadPanopticAnnotations, stock.LoadProposals,
    stock.LoadEmptyAnnotations, stock.LoadTextAnnotations, stock.RandomSamplingNegPos,
    stock.GTBoxSubOne_GLIP,
))  # fmt: skip
BOX_KEYS = ('gt_bboxes', 'gt_bboxes_labels', 'gt_ignore_flags')


def keep_inside(results: dict, keys: tuple[str, ...] = BOX_KEYS) -> None:
    """Drop the instances whose boxes lie outside the traced image."""
    inside = results['gt_bboxes'].is_inside(results['img'].size).numpy()
    results.update({key: results[key][inside] for key in keys})


@tracing_twin
class LoadAnnotations(Twin, stock.LoadAnnotations):
    """mmdet's ``LoadAnnotations``. Of each bitmap mask it keeps the box alone."""

    is_pixel_free = True

    @traced_only()
    def _load_masks(self, results: dict) -> None:
        size = tuple(results['ori_shape'])
        shapes = self._process_masks(results) if self.poly2mask else None
        if shapes is None or any(
            isinstance(one, dict) and tuple(one['size']) != size for one in shapes
        ):
            super()._load_masks(results)
        else:
            results['gt_masks'] = SparseMasks.of([self._patch(one, *size) for one in shapes], *size)

    def _patch(self, shape: Any, height: int, width: int) -> Patch:
        if isinstance(shape, list):
            return polygons_patch(shape, height, width)
        columns = self._poly2mask(shape, height, width).T  # that is how it lies in memory
        top, left, down, across = cv2.boundingRect(columns)
        return top, left, columns[left : left + across, top : top + down].T


@tracing_twin
class PackDetInputs(Packing, stock.PackDetInputs):
    """mmdet's ``PackDetInputs``."""

    def _packed(self, results: dict) -> Any:
        sample = super()._packed(results)
        if torch.utils.data.get_worker_info() is None:  # otherwise their journey makes them whole
            for instances in (sample.gt_instances, sample.ignored_instances):
                if isinstance(instances.get('masks'), SparseMasks):
                    instances.masks = instances.masks.dense()
        return sample


@tracing_twin
class Resize(Resizing, stock.Resize):
    """mmdet's ``Resize``."""


@tracing_twin
class FixScaleResize(Resizing, stock.FixScaleResize):
    """mmdet's ``FixScaleResize``, which rounds a size down."""

    _fitted = staticmethod(rescale_size)


@tracing_twin
class Pad(Padding, stock.Pad):
    """mmdet's ``Pad``."""


@tracing_twin
class PhotoMetricDistortion(Twin, stock.PhotoMetricDistortion):
    """mmdet's ``PhotoMetricDistortion``, which makes float32 and clips nothing."""

    changes_type = True

    @traced_only(lambda _, image: image.pixel.channels == 3)
    def transform(self, results: dict) -> dict:
        early, *flags, shift, gain, saturation, hue, order = self._random_flags()
        on = dict(zip(('shift', 'gain', 'saturation', 'hue', 'order'), flags, strict=True))
        gain, image = gain if on['gain'] else 1.0, results['img']
        amounts = (
            shift * on['shift'],
            gain if early else 1.0,
            saturation if on['saturation'] else 1.0,
            hue * on['hue'],
            1.0 if early else gain,
            order if on['order'] else np.arange(3),
        )
        results['img'] = replace(
            image, base=Tinted(image, amounts), pixel=Pixel('float32'), notes=()
        )
        return results


@tracing_twin
class YOLOXHSVRandomAug(Twin, stock.YOLOXHSVRandomAug):
    """mmdet's ``YOLOXHSVRandomAug``."""

    @traced_only(is_bgr)
    def transform(self, results: dict) -> dict:
        hue, saturation, value = np.arange(256) + self._get_hsv_gains()[:, None]
        tables = [hue % 180, saturation.clip(0, 255), value.clip(0, 255)]
        results['img'] = results['img'].noted(Plan._hsv_tables, tables)
        return results


@tracing_twin
class Expand(Twin, stock.Expand):
    """mmdet's ``Expand``."""

    @traced_only(lambda _, image: not image.flat)
    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if self._random_prob() > self.prob:
            return results
        image, ratio = results['img'], self._random_ratio()
        (left, top), (height, width) = self._random_left_top(ratio, *image.size), image.size
        size, whole = (int(height * ratio), int(width * ratio)), image.pixel.dtype != 'float32'
        fill = colour(image.pixel, np.trunc(self.mean) if whole else self.mean)
        results.update(
            img=replace(image.padded(size, fill, (top, left)), flat=False), img_shape=size
        )
        if (boxes := results.get('gt_bboxes')) is not None:
            boxes.translate_([left, top])
        if (masks := results.get('gt_masks')) is not None:
            results['gt_masks'] = masks.expand(*size, top, left)
        if (labels := results.get('gt_seg_map')) is not None:
            results['gt_seg_map'] = np.full(size, self.seg_ignore_label, dtype=labels.dtype)
            results['gt_seg_map'][top : top + height, left : left + width] = labels
        return results


@tracing_twin
class RandomAffine(Twin, stock.RandomAffine):
    """mmdet's ``RandomAffine``. Its matrix has no perspective."""

    @traced_only()
    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        image, boxes = results['img'], results['gt_bboxes']
        size = image.size[0] + 2 * self.border[1], image.size[1] + 2 * self.border[0]
        matrix = self._get_random_homography_matrix(*size)
        fill = colour(image.pixel, self.border_val, first_only=True)
        image = image.noted(Plan.warp, matrix[:2], Interp.CV2_BILINEAR, fill, size, size=size)
        results.update(img=image, img_shape=size)
        if len(boxes):
            if 'gt_masks' in results:
                raise NotImplementedError('RandomAffine moves boxes, and no masks.')
            boxes.project_(matrix)
            if self.bbox_clip_border:
                boxes.clip_(size)
            keep_inside(results)
        return results
