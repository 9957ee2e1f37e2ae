"""The adapters of mmseg's steps that paste, and of its ``MultiImageMixDataset``."""

from __future__ import annotations

from typing import Any

import numpy as np
from mmseg.datasets import MultiImageMixDataset
from mmseg.datasets import transforms as stock
from numpy import random

from ...lazy import LazyImage
from ...loader.datasets import DATASET_ADOPTERS
from ..dense import Bgr
from ..mixed_datasets import adopt
from ..mmcv import adapts
from ..mmcv.steps import Scribbling
from ..painting import as_assigned
from ..pasting import QUARTERS, Mixing, lazy_image_of, place_in_mosaic

DATASET_ADOPTERS[MultiImageMixDataset] = adopt


@adapts(stock.RandomMosaic)
class RandomMosaic(Scribbling, Mixing):
    """Stock's code pastes the label maps."""

    scratch = ('center_x', 'center_y')

    def mixed(self, results: dict) -> dict:
        if not self.do_mosaic():
            return results
        centre = self.center_x, self.center_y = self.generate_mosaic_center()
        (height, width), own, pieces = self.img_scale, results['img'], list[Any]()
        for quarter, sample in zip(QUARTERS, (results, *results['mix_results']), strict=True):
            image = lazy_image_of(sample).but(at=own.at, random=True)
            ratio = min(height / image.size[0], width / image.size[1])
            image = image.resized([int(side * ratio) for side in image.size])
            place_in_mosaic(pieces, self, quarter, centre, image)
        self._mosaic_transform_seg(results)
        image = LazyImage.pasted(pieces, (2 * height, 2 * width), as_assigned(own, self.pad_val))
        results.update(img=image, img_shape=image.shape, ori_shape=image.shape)
        return results


@adapts(stock.RandomDepthMix)
class RandomDepthMix(Bgr):
    """It shows a strip of the depth map in place of the image."""

    def transform(self, results: dict) -> dict:
        if random.random() > self.prob:
            return results
        image, width = results['img'], results['img_shape'][1]
        left = int(width * random.random())
        right = left + int(max(1, (width - left) * (self.mix_scale_ratio * random.random())))
        depth = results['gt_depth_map'][:, left:right] / results.get('depth_rescale_factor', 1)
        strip = np.empty((image.size[0], len(range(image.size[1])[left:right]), 3), np.uint8)
        strip[...] = depth[..., None]
        if strip.size:
            pieces, stencil = (
                [(image, 0, 0), (LazyImage.of(strip), 0, left)],
                np.ones(strip.shape[:2], bool),
            )
            results['img'] = LazyImage.pasted(pieces, image.size, stencil=stencil)
        return results
