"""The adapters of mmdet's steps that make one image of several. They draw in stock's order."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.datasets import transforms as stock
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from numpy import random

from ...lazy import LazyImage, peek
from ...lazy.bases import Source
from ...lazy.keeping import Kept, bound_memory
from ...lazy.ops import fill_value
from ..mmcv import adapts
from ..pasting import QUARTERS, Mixing, is_bgr, lazy_image_of, place_in_mosaic
from .boxes import movable
from .steps import BOX_KEYS, keep_inside

_TARGET_KEYS = (*BOX_KEYS, 'gt_masks')  # all that stock takes from another sample but its image


def _parts(samples: Sequence[dict]) -> list[dict]:
    """What is mixed of each sample, with a lazy image, and with boxes that are free to be moved."""
    parts = [{key: peek(one, key) for key in _TARGET_KEYS if key in one} for one in samples]
    boxes = movable([part['gt_bboxes'] for part in parts])
    for part, sample, own in zip(parts, samples, boxes, strict=True):
        part.update(img=lazy_image_of(sample), gt_bboxes=own)
        part['smaller'] = sample.smaller if isinstance(sample, Kept) else None
    return parts


def _at(image: LazyImage, own: LazyImage, number: int) -> LazyImage:
    """For op ``number`` of the step that has ``own``. Ops align, though idle ones are left out."""
    return image.but(at=(*own.at, number), random=True)


def _resized(image: LazyImage, height: float, width: float) -> LazyImage:
    size = int(height), int(width)
    return image if size == image.size else image.resized(size)


def _fitted(part: dict, own: LazyImage, frame: Sequence[int]) -> tuple[LazyImage, float]:
    """A part's image at its largest inside a (width, height), and by how much it was scaled."""
    image, smaller = part['img'], part.get('smaller')
    (height, width), ratio = image.size, min(frame[1] / image.size[0], frame[0] / image.size[1])
    if smaller is not None and smaller.size == (int(height * ratio), int(width * ratio)):
        return smaller, ratio
    # Nothing is drawn for this op, so the image cache may keep a large file as it leaves it.
    drawn = any(op.position[0] for op in image.ops) or not isinstance(image.base, Source)
    image = image.but(at=(*own.at, 0), random=drawn)
    return _resized(image, height * ratio, width * ratio), ratio


def _padded(image: LazyImage, size: Sequence[int], fill: tuple) -> LazyImage:
    after = max(size[0] - image.size[0], 0), max(size[1] - image.size[1], 0)
    return image.padded((0, 0), after, fill) if any(after) else image


def _shifted(masks: Any, size: tuple[int, int], down: int, across: int) -> Any:
    masks = masks.translate(out_shape=size, offset=across, direction='horizontal')
    return masks.translate(out_shape=size, offset=down, direction='vertical')


def _join(results: dict, image: LazyImage, parts: list[dict], masks: bool, clip: bool) -> dict:
    """Give ``results`` the new image, and those instances of ``parts`` that it shows."""
    keys = _TARGET_KEYS if masks else BOX_KEYS
    for key in keys:
        values = [part[key] for part in parts if part.get(key) is not None]
        results[key] = getattr(values[0], 'cat', np.concatenate)(values)
    results.update(img=image, img_shape=image.size)
    return keep_inside(results, keys, clip)


def _mosaic(step: Any, results: dict, samples: list[dict], masks: bool) -> dict:
    """The first of the four ``samples`` stands for ``results``."""
    (width, height), own, pieces = step.img_scale, results['img'], list[Any]()
    centre = tuple(int(random.uniform(*step.center_ratio_range) * side) for side in step.img_scale)
    parts = _parts(samples)
    for quarter, part in zip(QUARTERS, parts, strict=True):
        image, ratio = _fitted(part, own, step.img_scale)
        down, across = place_in_mosaic(pieces, step, quarter, centre, _at(image, own, 1))
        part['gt_bboxes'].rescale_([ratio, ratio])
        part['gt_bboxes'].translate_([across, down])
        if masks and part.get('gt_masks') is not None:  # stock takes the width for their height
            frame, scaled = (2 * width, 2 * height), part['gt_masks'].rescale(ratio)
            part['gt_masks'] = _shifted(scaled, frame, down, across)
    image = LazyImage.pasted(pieces, (2 * height, 2 * width), np.trunc(step.pad_val))
    return _join(results, image, parts, masks, step.bbox_clip_border)


def _mix_up(step: Any, results: dict, other: dict, masks: bool) -> dict:
    if not len(other['gt_bboxes']):
        return results
    zoom, flipped = random.uniform(*step.ratio_range), random.uniform(0, 1) > step.flip_ratio
    parts, own, frame = _parts([results, other]), results['img'], step.dynamic_scale[::-1]
    other = parts[1]
    fill = fill_value(own.pixel, np.trunc(step.pad_val))
    image, ratio = _fitted(other, own, step.dynamic_scale)
    image = _padded(_at(image, own, 1), frame, fill)
    image = _resized(_at(image, own, 2), frame[0] * zoom, frame[1] * zoom)
    ratio, zoomed = ratio * zoom, image.size
    image = _at(image, own, 3).flipped(False, True) if flipped else image
    image = _padded(_at(image, own, 4), own.size, fill)
    top, left = (
        random.randint(0, slack) if slack else 0
        for slack in np.subtract(image.size, own.size).tolist()
    )
    if image.size != own.size:
        image = _at(image, own, 5).cropped(top, left, *own.size)

    boxes = other['gt_bboxes']
    boxes.rescale_([ratio, ratio])
    if step.bbox_clip_border:
        boxes.clip_(zoomed)
    if flipped:
        boxes.flip_(zoomed)
    boxes.translate_([-left, -top])
    if step.bbox_clip_border:
        boxes.clip_(own.size)
    if masks:
        scaled = other['gt_masks'].rescale(ratio)
        other['gt_masks'] = _shifted(scaled.flip() if flipped else scaled, own.size, -top, -left)
    mixed = LazyImage.pasted([(own, 0, 0), (image, 0, 0)], own.size)
    return _join(results, mixed, parts, masks, clip=False)


@adapts(stock.Mosaic)
class Mosaic(Mixing):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        if random.uniform(0, 1) > self.prob:
            return results
        return _mosaic(self, results, [results, *results['mix_results']], masks=False)


@adapts(stock.MixUp)
class MixUp(Mixing):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        (other,) = results['mix_results']
        return _mix_up(self, results, other, masks=False)


class _Caching(Mixing):
    """The samples that it keeps hold lazy images, which stock's own code can read too."""

    keeps_state = True

    def can_mix(self, results: dict) -> bool:
        """What it has kept itself is BGR. Stock's code has kept the samples that were not."""
        return all(isinstance(one, Kept) or is_bgr(one) for one in self.results_cache)

    def keep(self, results: dict, frame: Sequence[int]) -> Kept:
        """Put the sample in the cache. The step will fit its image into that ``frame``."""
        cache, own = self.results_cache, results['img']
        fields = {key: _own(results[key]) for key in _TARGET_KEYS if key in results}
        kept = Kept.of(own, _fitted({'img': own}, own, frame)[0], fields)
        image = peek(kept, 'img')  # what has been done for the cache is not done again
        results['img'] = own.but(base=image.base, ops=image.ops)
        cache.append(kept)
        if len(cache) > self.max_cached_images:
            cache.pop(random.randint(0, len(cache) - 1) if self.random_pop else 0)
        bound_memory(cache)
        return kept

    def mixes(self, others: int) -> bool:
        """A sample is mixed only if more than ``others`` are kept."""
        return len(self.results_cache) > others and random.uniform(0, 1) <= self.prob


def _own(value: Any) -> Any:
    return value.clone() if type(value) is HorizontalBoxes else copy.deepcopy(value)


@adapts(stock.CachedMosaic)
class CachedMosaic(_Caching):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        kept = self.keep(results, self.img_scale)
        if not self.mixes(others=4):
            return results
        others = [self.results_cache[k] for k in self.get_indexes(self.results_cache)]
        return _mosaic(self, results, [kept, *others], 'gt_masks' in results)


@adapts(stock.CachedMixUp)
class CachedMixUp(_Caching):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        self.keep(results, self.dynamic_scale)
        if not self.mixes(others=1):
            return results
        other = self.results_cache[self.get_indexes(self.results_cache)]
        return _mix_up(self, results, other, 'gt_masks' in results)
