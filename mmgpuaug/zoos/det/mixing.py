"""The adapters of mmdet's steps that make one image of several. They draw in stock's order."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.datasets import transforms as stock
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from numpy import random

from ...files import EncodedImage, is_packable
from ...lazy import LazyDict, LazyImage, peek
from ...lazy.bases import Resident, Source
from ...lazy.making import made_here
from ...lazy.ops import fill_value
from ...lazy.results import guarded, taken_back
from ..dense import Bgr
from ..mmcv import adapts
from .steps import BOX_KEYS, keep_inside

_QUARTERS = ('top_left', 'top_right', 'bottom_left', 'bottom_right')
_MIXED_KEYS = ('img', *BOX_KEYS, 'gt_masks')  # all that stock takes from another sample


def _is_bgr(sample: dict) -> bool:
    image = peek(sample, 'img')
    if type(image) is LazyImage:
        return image.is_bgr and image.pillow is None
    return is_packable(image) and image.dtype == np.uint8 and image.shape[2:] == (3,)


def _part(sample: dict) -> dict:
    """What is mixed of a sample, with a lazy image, and with boxes that are free to be moved."""
    part = {key: peek(sample, key) for key in _MIXED_KEYS if key in sample}
    if type(part['img']) is not LazyImage:  # the dataset or the cache has made this copy
        part['img'] = LazyImage.of(part['img'])
    return {**part, 'gt_bboxes': part['gt_bboxes'].clone()}


def _at(image: LazyImage, own: LazyImage, number: int) -> LazyImage:
    """For op ``number`` of the step that has ``own``. Ops align, though idle ones are left out."""
    return image.but(at=(*own.at, number), random=True)


def _resized(image: LazyImage, height: float, width: float) -> LazyImage:
    size = int(height), int(width)
    return image if size == image.size else image.resized(size)


def _fitted(image: LazyImage, frame: Sequence[int]) -> tuple[LazyImage, float]:
    """The image at its largest inside a (width, height), and by how much it was scaled."""
    (height, width), ratio = image.size, min(frame[1] / image.size[0], frame[0] / image.size[1])
    return _resized(image, height * ratio, width * ratio), ratio


def _padded(image: LazyImage, size: Sequence[int], fill: tuple) -> LazyImage:
    after = max(size[0] - image.size[0], 0), max(size[1] - image.size[1], 0)
    return image.padded((0, 0), after, fill) if any(after) else image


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


def _join(results: dict, image: LazyImage, parts: list[dict], masks: bool, clip: bool) -> dict:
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
    (width, height), own, pieces = step.img_scale, results['img'], []
    centre = tuple(int(random.uniform(*step.center_ratio_range) * side) for side in step.img_scale)
    parts = list(map(_part, (results, *others)))
    for quarter, part in zip(_QUARTERS, parts, strict=True):
        image, ratio = _fitted(_at(part['img'], own, 0), step.img_scale)
        (left, top, _, _), (x0, y0, x1, y1) = step._mosaic_combine(
            quarter, centre, image.size[::-1]
        )
        if x1 > x0 and y1 > y0:
            pieces.append((_at(image, own, 1).cropped(y0, x0, y1 - y0, x1 - x0), top, left))
        _place(part['gt_bboxes'], ratio, left - x0, top - y0)
        if masks and part.get('gt_masks') is not None:  # stock takes the width for their height
            frame, scaled = (2 * width, 2 * height), part['gt_masks'].rescale(ratio)
            part['gt_masks'] = _shifted(scaled, frame, top - y0, left - x0)
    image = LazyImage.pasted(pieces, (2 * height, 2 * width), np.trunc(step.pad_val))
    return _join(results, image, parts, masks, step.bbox_clip_border)


def _mix_up(step: Any, results: dict, other: dict, masks: bool) -> dict:
    if not len(other['gt_bboxes']):
        return results
    zoom, flipped = random.uniform(*step.ratio_range), random.uniform(0, 1) > step.flip_ratio
    own, other, frame = results['img'], _part(other), step.dynamic_scale[::-1]
    fill = fill_value(own.pixel, np.trunc(step.pad_val))
    image, ratio = _fitted(_at(other['img'], own, 0), step.dynamic_scale)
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
    _place(boxes, ratio, 0, 0)
    if step.bbox_clip_border:
        boxes.clip_(zoomed)
    if flipped:
        boxes.flip_(zoomed, direction='horizontal')
    _place(boxes, 1, -left, -top)
    if step.bbox_clip_border:
        boxes.clip_(own.size)
    if masks:
        scaled = other['gt_masks'].rescale(ratio)
        other['gt_masks'] = _shifted(scaled.flip() if flipped else scaled, own.size, -top, -left)
    mixed = LazyImage.pasted([(own, 0, 0), (image, 0, 0)], own.size)
    return _join(results, mixed, [results, other], masks, clip=False)


class _Mixing(Bgr):
    """Subclasses write :meth:`mixed`. It is called if all the images that it may take are BGR."""

    moves_pixels = True

    def transform(self, results: dict) -> dict:
        if all(map(_is_bgr, self.candidates(results))):
            return self.mixed(results)
        return taken_back(super().transform(guarded(results)))  # type: ignore[misc]

    def candidates(self, results: dict) -> list[dict]:
        return results['mix_results']

    def mixed(self, results: dict) -> dict:
        raise NotImplementedError


@adapts(stock.Mosaic)
class Mosaic(_Mixing):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        if random.uniform(0, 1) > self.prob:
            return results
        return _mosaic(self, results, results['mix_results'], masks=False)


@adapts(stock.MixUp)
class MixUp(_Mixing):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        (other,) = results['mix_results']
        return _mix_up(self, results, other, masks=False)


class _Caching(_Mixing):
    """The samples that it keeps hold lazy images, which stock's own code can read too."""

    keeps_state = True

    def candidates(self, results: dict) -> list[dict]:
        return self.results_cache

    def keeps_and_mixes(self, results: dict, others: int) -> bool:
        """Keep the sample. It is mixed only if more than ``others`` are kept."""
        cache, kept = self.results_cache, LazyDict(img=_lasting(results['img']))
        kept.update({key: _own(results[key]) for key in _MIXED_KEYS[1:] if key in results})
        cache.append(kept)
        if len(cache) > self.max_cached_images:
            cache.pop(random.randint(0, len(cache) - 1) if self.random_pop else 0)
        return len(cache) > others and random.uniform(0, 1) <= self.prob


def _own(value: Any) -> Any:
    return value.clone() if type(value) is HorizontalBoxes else copy.deepcopy(value)


def _lasting(image: LazyImage) -> LazyImage:
    """A copy that later batches can use. It holds no earlier batch, and no file that may be bad."""
    roots = image.roots()
    if any(isinstance(root, Resident) for root in roots):
        return LazyImage.of(image.array())
    for source in roots:
        _decode_once(source)  # type: ignore[arg-type]
    return image.but()


def _decode_once(source: Source) -> None:
    """A device that decodes is quicker than sending pixels, if a bad file ends the run anyway."""
    file, read = source.loaded.image, source.read
    if not isinstance(file, EncodedImage) or (read.device_kinds and not file.skippable):
        return
    if read.cache is None:
        source.keep_decoded()
    else:
        (made,) = made_here([LazyImage(source, source.size, source.pixel)])
        source.loaded = made.base.loaded  # type: ignore[union-attr]


@adapts(stock.CachedMosaic)
class CachedMosaic(_Caching):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        if not self.keeps_and_mixes(results, others=4):
            return results
        others = [self.results_cache[k] for k in self.get_indexes(self.results_cache)]
        return _mosaic(self, results, others, 'gt_masks' in results)


@adapts(stock.CachedMixUp)
class CachedMixUp(_Caching):
    @autocast_box_type()
    def mixed(self, results: dict) -> dict:
        if not self.keeps_and_mixes(results, others=1):
            return results
        other = self.results_cache[self.get_indexes(self.results_cache)]
        return _mix_up(self, results, other, 'gt_masks' in results)
