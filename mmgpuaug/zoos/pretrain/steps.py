"""The adapters of mmpretrain's steps of one image. Most are stock's code as it is."""

from __future__ import annotations

import numpy as np
from mmpretrain.datasets import transforms as stock

from ...lazy import Adapter, EightBit, LazyImage, Walker, ops
from ...lazy.adapters import Walk
from ...transforms.base import require_positive, unsupported_filter
from ..albu import Albu
from ..mmcv import adapts
from ..mmcv.containers import Container, RandomChoice
from ..mmcv.steps import Moving, Scaling, Warping

adapts(stock.AutoAugment)(RandomChoice)
adapts(stock.Albumentations)(Albu)
adapts(stock.Cutout)(Adapter)
adapts(stock.Rotate, stock.Shear, stock.Translate)(Warping)
adapts(
    stock.AutoContrast, stock.Brightness, stock.ColorTransform, stock.Contrast, stock.Equalize,
    stock.Invert, stock.Lighting, stock.Posterize, stock.Sharpness, stock.Solarize,
)(EightBit)  # fmt: skip


class _Sized(Adapter):
    """For a step with a size, under the attribute that ``sized_by`` names."""

    sized_by = 'scale'

    def transform(self, results: dict) -> dict:
        require_positive(self, getattr(self, self.sized_by), self.sized_by)
        return super().transform(results)  # type: ignore[misc]


@adapts(stock.RandomCrop)
class RandomCrop(_Sized, Moving):
    sized_by = 'crop_size'


@adapts(stock.RandomResizedCrop, stock.EfficientNetRandomCrop)
class RandomResizedCrop(_Sized, Scaling):
    pass


@adapts(stock.ResizeEdge)
class ResizeEdge(_Sized, Scaling):
    draws = False


@adapts(stock.EfficientNetCenterCrop)
class EfficientNetCenterCrop(_Sized, Scaling):
    draws, sized_by = False, 'crop_size'


@adapts(stock.ColorJitter)
class ColorJitter(EightBit):
    def declines(self, image: LazyImage) -> str:
        return unsupported_filter('bilinear', self.backend or 'cv2') or super().declines(image)


@adapts(stock.SolarizeAdd)
class SolarizeAdd(EightBit):
    """Stock's code makes the table, so an integer or negative magnitude wraps round as there."""

    def transform(self, results: dict) -> dict:
        table = super().transform({'img': ops.LEVELS})['img']  # type: ignore[misc]
        if table is not ops.LEVELS:
            results['img'] = results['img'].then(ops.table, (), table)
        return results


@adapts(stock.GaussianBlur)
class GaussianBlur(EightBit):
    def declines(self, image: LazyImage) -> str:
        has_axes = isinstance(self.radius, list | tuple | np.ndarray)
        return 'it has a radius for each axis' if has_axes else super().declines(image)

    def transform(self, results: dict) -> dict:
        if not self.random_disable():
            radius = self.random_magnitude() if self.radius is None else self.radius
            results['img'] = results['img'].then(ops.blur, (), radius)
        return results


@adapts(stock.RandomErasing)
class RandomErasing(Adapter):
    """The kernels draw its noise, so the draws of the steps after it are not stock's."""

    def _fill_pixels(self, image: LazyImage, top: int, left: int, *size: int) -> LazyImage:
        if self.mode == 'const':
            fill = ops.fill_value(image.pixel, tuple(map(int, self.fill_color)))
            return image.then(ops.paint, (fill,), (top, left), size)
        noise = tuple(self.fill_color), self.fill_std and tuple(self.fill_std)
        return image.then(ops.paint_noise, noise, (top, left), size, np.random.randint(1 << 31))


@adapts(stock.RandAugment)
class RandAugment(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        chosen = [self.transforms[number] for number in self.random_policy_indices()]
        return walker.walk_all(chosen, results, at)
