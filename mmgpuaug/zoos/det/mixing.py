"""The twins of mmdet's steps that make one image of several. They draw in stock's order."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.datasets import MultiImageMixDataset
from mmdet.datasets import transforms as stock
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from mmengine.registry import DATASETS
from numpy import random

from ..deferring import DeferringDataset
from ..graph import rendered
from ..traced import Traced
from ..twins import MIXING_DATASETS, Twin, is_bgr, traced_only, tracing_twin
from .steps import BOX_KEYS, keep_inside

_QUARTERS = ('top_left', 'top_right', 'bottom_left', 'bottom_right')

MIXING_DATASETS.add(MultiImageMixDataset)


@DATASETS.register_module()
class DeferringMixDataset(DeferringDataset, MultiImageMixDataset):
    """``MultiImageMixDataset`` in the explicit form: its steps only note the pixel work."""


def _fitted(image: Any, frame: Sequence[int]) -> tuple[Traced, float]:
    """The image at its largest inside a (width, height), and by how much it was scaled."""
    image = Traced.of(image)
    (height, width), ratio = image.size, min(np.divide(frame[::-1], image.size).tolist())
    return image.resized((int(height * ratio), int(width * ratio))), ratio


def _place(boxes: Any, ratio: float, left: int, top: int) -> None:
    """Scale and shift them. On a few plain boxes NumPy is ten times as quick as torch."""
    if type(boxes) is HorizontalBoxes:
        corners = boxes.tensor.numpy()
        corners[...] = corners * np.float32(ratio) + np.array([left, top] * 2, np.float32)
    else:
        boxes.rescale_([ratio, ratio])
        boxes.translate_([left, top])


def _shifted(masks: Any, size: tuple[int, int], down: int, across: int) -> Any:
    masks = masks.translate(out_shape=size, offset=across, direction='horizontal')
    return masks.translate(out_shape=size, offset=down, direction='vertical')


def _join(results: dict, image: Traced, parts: list[dict], masks: bool, clip: bool) -> dict:
    """Give ``results`` the new image, and those instances of ``parts`` that it shows."""
    keys = (*BOX_KEYS, 'gt_masks') if masks else BOX_KEYS
    for key in keys:
        values = [part[key] for part in parts if part.get(key) is not None]
        results[key] = getattr(values[0], 'cat', np.concatenate)(values)
    if clip:
        results['gt_bboxes'].clip_(image.size)
    results.update(img=image, img_shape=image.size)
    keep_inside(results, keys)
    return results


def _mosaic(step: Any, results: dict, others: list[dict], masks: bool) -> dict:
    (width, height), pieces = step.img_scale, []
    centre = tuple(int(random.uniform(*step.center_ratio_range) * side) for side in step.img_scale)
    parts = copy.deepcopy([{**results, 'mix_results': None}]) + [
        copy.deepcopy(one) for one in others
    ]
    for quarter, part in zip(_QUARTERS, parts, strict=True):
        image, ratio = _fitted(part['img'], step.img_scale)
        (left, top, _, _), (x0, y0, x1, y1) = step._mosaic_combine(
            quarter, centre, image.size[::-1]
        )
        if x1 > x0 and y1 > y0:
            pieces.append((image[y0:y1, x0:x1], top, left))
        _place(part['gt_bboxes'], ratio, left - x0, top - y0)
        if masks and part.get('gt_masks') is not None:  # stock takes the width for their height
            frame, scaled = (2 * width, 2 * height), part['gt_masks'].rescale(ratio)
            part['gt_masks'] = _shifted(scaled, frame, top - y0, left - x0)
    image = Traced.pasted(pieces, (2 * height, 2 * width), np.trunc(step.pad_val))
    return _join(results, image, parts, masks, step.bbox_clip_border)


def _mix_up(step: Any, results: dict, other: dict, masks: bool) -> dict:
    if not len(other['gt_bboxes']):
        return results
    zoom, flipped = random.uniform(*step.ratio_range), random.uniform(0, 1) > step.flip_ratio
    own, fill, frame = results['img'], np.trunc(step.pad_val), step.dynamic_scale[::-1]
    image, ratio = _fitted(other['img'], step.dynamic_scale)
    image = image.padded(frame, fill).resized((int(frame[0] * zoom), int(frame[1] * zoom)))
    ratio, zoomed = ratio * zoom, image.size
    image = (image[:, ::-1] if flipped else image).padded(own.size, fill)
    top, left = (
        random.randint(0, slack) if slack else 0
        for slack in np.subtract(image.size, own.size).tolist()
    )
    image = image[top : top + own.size[0], left : left + own.size[1]]

    boxes = other['gt_bboxes']
    boxes.rescale_([ratio, ratio])
    if step.bbox_clip_border:
        boxes.clip_(zoomed)
    if flipped:
        boxes.flip_(zoomed, direction='horizontal')
    boxes.translate_([-left, -top])
    if step.bbox_clip_border:
        boxes.clip_(own.size)
    if masks:
        scaled = other['gt_masks'].rescale(ratio)
        other['gt_masks'] = _shifted(scaled.flip() if flipped else scaled, own.size, -top, -left)
    mixed = Traced.pasted([(own, 0, 0), (image, 0, 0)], own.size)
    return _join(results, mixed, [results, other], masks, clip=False)


@tracing_twin
class Mosaic(Twin, stock.Mosaic):
    """mmdet's ``Mosaic``."""

    @traced_only(is_bgr)
    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if random.uniform(0, 1) > self.prob:
            return results
        return _mosaic(self, results, results['mix_results'], masks=False)


@tracing_twin
class MixUp(Twin, stock.MixUp):
    """mmdet's ``MixUp``."""

    @traced_only(is_bgr)
    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        (other,) = results['mix_results']
        return _mix_up(self, results, other, masks=False)


class _Caching(Twin):
    """The samples that it keeps hold traced images, so a later batch makes their pixels anew."""

    results_cache: list[dict]
    max_cached_images: int
    random_pop: bool
    prob: float

    def __call__(self, results: dict) -> Any:
        image = results.get('img')
        if not (isinstance(image, Traced) and image.is_bgr):  # stock's code is about to run
            for kept in self.results_cache:
                kept['img'] = rendered(kept['img'])
        return super().__call__(results)  # type: ignore[misc]

    def _keeps_and_mixes(self, results: dict, others: int) -> bool:
        """Keep the sample. It is mixed only if more than ``others`` are kept."""
        cache = self.results_cache
        cache.append(copy.deepcopy(results))
        for source in results['img'].sources():
            source.reused = True
        if len(cache) > self.max_cached_images:
            cache.pop(random.randint(0, len(cache) - 1) if self.random_pop else 0)
        return len(cache) > others and random.uniform(0, 1) <= self.prob


@tracing_twin
class CachedMosaic(_Caching, stock.CachedMosaic):
    """mmdet's ``CachedMosaic``."""

    @traced_only(is_bgr)
    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if not self._keeps_and_mixes(results, others=4):
            return results
        others = [self.results_cache[k] for k in self.get_indexes(self.results_cache)]
        return _mosaic(self, results, others, 'gt_masks' in results)


@tracing_twin
class CachedMixUp(_Caching, stock.CachedMixUp):
    """mmdet's ``CachedMixUp``."""

    @traced_only(is_bgr)
    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if not self._keeps_and_mixes(results, others=1):
            return results
        other = copy.deepcopy(self.results_cache[self.get_indexes(self.results_cache)])
        return _mix_up(self, results, other, 'gt_masks' in results)
