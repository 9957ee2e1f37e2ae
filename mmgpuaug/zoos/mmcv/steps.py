"""The adapters of mmcv's steps of one image."""

from __future__ import annotations

from typing import Any

import mmcv
from mmengine.registry import TRANSFORMS

from ...lazy import Adapter, EightBit, LazyImage, adapter_for, ops
from ...plan import Interp, Plan
from ...plan.geometry import is_smooth_pillow
from ...transforms.base import require_positive, unsupported_filter
from .adapting import adapts
from .functions import imresize


class Moving(Adapter):
    """For a step that crops, flips or pads, and takes any image."""

    moves_pixels = True


class Scribbling(Adapter):
    """For a step that leaves its last draws on itself, under the names in ``scratch``.

    They are taken off again, since they would count as an edit of the pipeline.
    """

    scratch: tuple[str, ...] = ()

    def transform(self, results: dict) -> dict:
        try:
            return super().transform(results)  # type: ignore[misc]
        finally:
            for name in self.scratch:
                vars(self).pop(name, None)


class Warping(Moving):
    """For a step that has ``interpolation``, and calls ``mmcv.imrotate`` or its like."""

    def declines(self, image: LazyImage) -> str:
        return unsupported_filter(self.interpolation) or super().declines(image)


class Scaling(Moving):
    """For a step that has ``interpolation`` and ``backend``."""

    def declines(self, image: LazyImage) -> str:
        pixel, backend = image.pixel, self.backend or 'cv2'
        if problem := unsupported_filter(self.interpolation, backend, resizing=True):
            return problem
        weighs = pixel.dtype == 'uint8' and pixel.channels in (2, 4)
        if weighs and is_smooth_pillow(Interp.named(self.interpolation, backend)):
            return 'Pillow takes the last of two or four bytes for opacity, which no kernel does'
        return super().declines(image)


@adapts(mmcv.Resize)
class Resize(Scaling):
    """Also for its subclasses. A mask that follows it is rounded as its backend would round it."""

    draws = False
    fitted = staticmethod(mmcv.rescale_size)

    def declines(self, image: LazyImage) -> str:
        return super().declines(image) or _keeps_boxes_whole(self, image)

    def _resize_img(self, results: dict) -> None:
        image, scale = results['img'], results['scale']
        require_positive(self, scale)
        size = self.fitted(image.size[::-1], scale) if self.keep_ratio else scale
        nearest = Interp.PILLOW_NEAREST if self.backend == 'pillow' else Interp.CV2_NEAREST
        image, *factors = imresize(image, size, True, self.interpolation, self.backend, nearest)
        results.update(
            img=image, img_shape=image.size, scale_factor=tuple(factors), keep_ratio=self.keep_ratio
        )


def _keeps_boxes_whole(step: Any, image: LazyImage) -> str:
    following = image.followers is not None and not step.clip_object_border
    return 'boxes that follow an image are always clipped' if following else ''


@adapts(mmcv.Pad)
class Pad(Moving):
    """Also for its subclasses."""

    draws = False

    def _pad_img(self, results: dict) -> None:
        before = results['img']
        super()._pad_img(results)  # type: ignore[misc]
        ignore = self.pad_val.get('seg', 255)  # the default yields to the preprocessor's
        if getattr(results['img'], 'followers', None) is not None and ignore != 255:
            _, _, (fill, border, _), margins, _ = results['img'].ops[-1]
            padded = before.padded(*margins, fill, border, ignore)
            results['img'] = results['img'].but(followers=padded.followers)


@adapts(mmcv.CenterCrop)
class CenterCrop(Moving):
    draws = False

    def declines(self, image: LazyImage) -> str:
        pad = self._pad_for(image)
        if pad is not None and not isinstance(adapter_for(pad), Pad):
            return 'its pad_cfg is not a Pad'
        return super().declines(image) or _keeps_boxes_whole(self, image)

    def transform(self, results: dict) -> dict:
        """Stock would call the ``Pad`` that it builds, so the image is padded before it looks."""
        require_positive(self, self.crop_size, 'crop_size')
        if (pad := self._pad_for(results['img'])) is not None:
            results = adapter_for(pad).transform(results)  # type: ignore[union-attr]
        return super().transform(results)  # type: ignore[misc]

    def _pad_for(self, image: LazyImage) -> Any:
        size = image.size[::-1]
        if not self.auto_pad or (self.crop_size[0] <= size[0] and self.crop_size[1] <= size[1]):
            return None
        return TRANSFORMS.build({**self.pad_cfg, 'size': tuple(map(max, size, self.crop_size))})


@adapts(mmcv.RandomFlip)
class RandomFlip(Moving):
    def _flip(self, results: dict) -> None:
        super()._flip(results)  # type: ignore[misc]
        image = results['img']
        followers = getattr(image, 'followers', None)
        if followers is not None and 'gt_seg_map' in followers.moved_keys:
            results['swap_seg_labels'] = self.swap_seg_labels
            if self.swap_seg_labels:
                pairs = tuple(map(tuple, self.swap_seg_labels))
                results['img'] = image.moved(ops.swap_labels, (pairs,), (), image.size)


@adapts(mmcv.RandomGrayscale)
class RandomGrayscale(EightBit):
    def declines(self, image: LazyImage) -> str:
        if self.color_format == 'hsv':
            return "color_format='hsv' has no kernel"
        if image.pixel.channels == 3:
            if len(self.channel_weights) != 3 or min(self.channel_weights) < 0:
                return 'its channel_weights are not three numbers of 0 or more'
            if 0 < self.prob < 1 and not self.keep_channels:
                return 'it leaves only some images with one channel, which keep_channels=True mends'
        return super().declines(image)

    def transform(self, results: dict) -> dict:
        image = results['img'].but(flat=False) if results['img'].flat else results['img']
        if self._random_prob() < self.prob and image.pixel.channels > 1:
            image = image.then(ops.grey, (tuple(self.channel_weights),))
            if not self.keep_channels:
                pixel = image.pixel._replace(channels=1)
                image = image.then(Plan.narrow).but(pixel=pixel, flat=pixel.depth == 1)
        results['img'] = image
        return results
