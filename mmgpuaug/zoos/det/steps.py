"""The adapters of mmdet's steps of one image. Stock's code moves the boxes and masks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mmdet.datasets import transforms as stock
from mmdet.datasets.transforms.transforms import rescale_size
from mmdet.structures.bbox import autocast_box_type

from ...lazy import Adapter, LazyImage, adapter_for
from ...lazy.ops import fill_value
from ...plan import Interp, Pixel, Plan, Tint
from ..albu import Albu
from ..dense import Bgr
from ..mmcv import adapts
from ..mmcv.containers import ResizeShortestEdge
from ..mmcv.functions import as_opencv_returns
from ..mmcv.steps import Moving, Pad, Resize, Scribbling
from ..painting import Painting
from .boxes import QuickBoxes, as_stock, movable

BOX_KEYS = ('gt_bboxes', 'gt_bboxes_labels', 'gt_ignore_flags')
_FLOAT_BGR = Pixel('float32')

adapts(stock.Pad)(Pad)
adapts(stock.ResizeShortestEdge)(ResizeShortestEdge)
adapts(stock.CutOut, stock.RandomErasing)(Painting)
adapts(stock.Albu)(Albu)


def keep_inside(results: dict, keys: Sequence[str], clip: bool) -> dict:
    """Once ``movable`` boxes have moved: drop from ``keys`` the instances outside the image."""
    boxes, size = results['gt_bboxes'], results['img'].size
    if clip:
        boxes.clip_(size)
    inside = boxes.is_inside(size).numpy()
    if not inside.all():
        results.update({key: results[key][inside] for key in keys})
    results['gt_bboxes'] = as_stock(results['gt_bboxes'])
    return results


@adapts(stock.RandomFlip, stock.RandomFlip_GLIP, stock.RandomCrop)
class Slicing(QuickBoxes, Moving):
    """They only slice the image."""


@adapts(stock.Resize)
class DetResize(QuickBoxes, Resize):
    """It scales plain boxes in NumPy."""


@adapts(stock.FixScaleResize)
class FixScaleResize(DetResize):
    """It rounds a size down."""

    fitted = staticmethod(rescale_size)


@adapts(stock.FixShapeResize)
class FixShapeResize(DetResize):
    def declines(self, image: LazyImage) -> str:
        if self.keep_ratio and not isinstance(adapter_for(self.pad_transform), Pad):
            return 'its pad_transform is not a Pad'
        return super().declines(image)

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        height, width = results['img'].size
        factor = min(self.width / width, self.height / height)
        fitted = int(width * factor + 0.5), int(height * factor + 0.5)
        results['scale'] = fitted if self.keep_ratio else (self.width, self.height)
        self._resize_img(results)
        if self.keep_ratio:
            results['scale_factor'] = factor, factor
        self._resize_bboxes(results)
        self._resize_masks(results)
        self._resize_seg(results)
        self._record_homography_matrix(results)
        return adapter_for(self.pad_transform).transform(results) if self.keep_ratio else results  # type: ignore[union-attr]


@adapts(stock.RandomShift)
class RandomShift(Moving):
    """As in stock, masks stay where they are."""

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if self._random_prob() >= self.prob:
            return results
        image, boxes, most = results['img'], results['gt_bboxes'].clone(), self.max_shift_px
        across, down = (np.random.randint(-most, most) for _ in range(2))
        boxes.translate_([across, down])
        boxes.clip_(image.size)
        kept = ((boxes.widths > self.filter_thr_px) & (boxes.heights > self.filter_thr_px)).numpy()
        if kept.any():
            results['gt_bboxes'] = boxes
            results.update({k: results[k][kept] for k in BOX_KEYS if results.get(k) is not None})
            before, after = (max(down, 0), max(across, 0)), (max(-down, 0), max(-across, 0))
            results['img'] = image.padded(before, after).cropped(*after, *image.size)
        return results


@adapts(stock.RandomCenterCropPad)
class RandomCenterCropPad(Moving):
    def _crop_image_and_paste(
        self, image: LazyImage, center: Sequence[int], size: Sequence[int]
    ) -> tuple[LazyImage, np.ndarray, np.ndarray]:
        """The image, its rows and columns that are not padding, and the box that they show."""
        corner = np.subtract(center, np.floor_divide(size, 2))
        start = np.maximum(corner, 0)
        end = np.minimum(np.add(center, np.floor_divide(size, 2)), image.size)
        low, high = start - corner, end - corner
        part = image.cropped(*start.tolist(), *(end - start).tolist())
        padded = part.padded(
            low.tolist(), (size - high).tolist(), fill_value(image.pixel, self.mean)
        )
        border = np.array([low[0], high[0], low[1], high[1]], dtype=np.float32)
        return padded, border, np.array([*start[::-1], *end[::-1]])


@adapts(stock.MinIoURandomCrop)
class MinIoURandomCrop(Scribbling, Moving):
    scratch = ('mode',)


def tint(plan: Plan, index: np.ndarray, *amounts: np.ndarray) -> None:
    plan.convert(index, Tint(*amounts), _FLOAT_BGR)
    plan.is_deep = True


@adapts(stock.PhotoMetricDistortion)
class PhotoMetricDistortion(Adapter):
    """It makes float32, and clips nothing."""

    def declines(self, image: LazyImage) -> str:
        if image.pixel[1:] != _FLOAT_BGR[1:]:
            return f'it has no kernel for {image.pixel}'
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        early, *flags, shift, gain, saturation, hue, order = self._random_flags()
        on = dict(zip(('shift', 'gain', 'saturation', 'hue', 'order'), flags, strict=True))
        gain = gain if on['gain'] else 1.0
        amounts = (
            shift * on['shift'],
            gain if early else 1.0,
            saturation if on['saturation'] else 1.0,
            hue * on['hue'],
            1.0 if early else gain,
            order if on['order'] else np.arange(3),
        )
        results['img'] = results['img'].then(tint, (), *amounts).but(pixel=_FLOAT_BGR)
        return results


@adapts(stock.YOLOXHSVRandomAug)
class YOLOXHSVRandomAug(Bgr):
    def transform(self, results: dict) -> dict:
        hue, saturation, value = np.arange(256) + self._get_hsv_gains()[:, None]
        tables = hue % 180, saturation.clip(0, 255), value.clip(0, 255)
        results['img'] = results['img'].then(Plan.hsv_tables, (), tables)
        return results


@adapts(stock.Expand)
class Expand(Moving):
    def declines(self, image: LazyImage) -> str:
        if image.flat or image.pixel.masks or len(self.mean) not in (1, image.pixel.channels):
            return f'its mean does not fit {image.pixel}'
        return super().declines(image)

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if self._random_prob() > self.prob:
            return results
        image, ratio = results['img'], self._random_ratio()
        (left, top), (height, width) = self._random_left_top(ratio, *image.size), image.size
        size, whole = (int(height * ratio), int(width * ratio)), image.pixel.dtype != 'float32'
        fill = fill_value(image.pixel, np.trunc(self.mean) if whole else self.mean)
        after = size[0] - height - top, size[1] - width - left
        results.update(img=image.padded((top, left), after, fill), img_shape=size)
        if (boxes := results.get('gt_bboxes')) is not None:
            boxes.translate_([left, top])
        if (masks := results.get('gt_masks')) is not None:
            results['gt_masks'] = masks.expand(*size, top, left)
        if (labels := results.get('gt_seg_map')) is not None:
            results['gt_seg_map'] = np.full(size, self.seg_ignore_label, dtype=labels.dtype)
            results['gt_seg_map'][top : top + height, left : left + width] = labels
        return results


@adapts(stock.RandomAffine)
class RandomAffine(Moving):
    """Its matrix has no perspective."""

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        image, boxes = results['img'], results['gt_bboxes']
        size = image.size[0] + 2 * self.border[1], image.size[1] + 2 * self.border[0]
        matrix = self._get_random_homography_matrix(*size)
        fill = fill_value(image.pixel, self.border_val, first_only=True)
        image = image.warped(matrix[:2], Interp.CV2_BILINEAR, fill, size)
        results.update(img=as_opencv_returns(image), img_shape=size)
        if len(boxes):
            if 'gt_masks' in results:
                raise NotImplementedError('RandomAffine moves boxes, and no masks.')
            results['gt_bboxes'] = boxes = movable([boxes])[0]
            boxes.project_(matrix)
            keep_inside(results, BOX_KEYS, self.bbox_clip_border)
        return results
