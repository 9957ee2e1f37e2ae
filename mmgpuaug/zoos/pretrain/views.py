"""The adapters of the steps that make several views of an image, for self-supervised training."""

from __future__ import annotations

from typing import Any

from mmpretrain.datasets import transforms as stock

from ...lazy import LazyImage, LazyList, Walker
from ...lazy.adapters import Walk
from ...lazy.bases import Shared
from ...lazy.results import lift, put_down
from ...transforms.base import unsupported_filter
from ..mmcv import adapts
from ..mmcv.containers import Container, own_copy
from ..mmcv.steps import Moving


def _split(results: dict) -> None:
    """From here on, the image is made once for all its views. As in stock, targets stay behind."""
    put_down(results)
    image = results['img']
    if type(image) is LazyImage:
        results['img'] = image.on(Shared(image))


@adapts(stock.MultiView)
class MultiView(Container):
    draws, makes_views = False, True

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        lift(results, walker.run, carry=False)
        _split(results)
        inner, views = Walker(walker.run, False, walker.pipeline, walker.name), []
        for pipeline in self.transforms:
            views.append((yield from inner.walk(pipeline, own_copy(results), at)))
            lift(views[-1], walker.run, carry=False)
        results['img'] = LazyList([view['img'] for view in views])
        return results


@adapts(stock.processing.RandomResizedCropAndInterpolationWithTwoPic)
class TwoPictures(Moving):
    @property
    def makes_views(self) -> bool:  # type: ignore[override]
        return self.second_size is not None

    def declines(self, image: LazyImage) -> str:
        first: Any = self.interpolation
        names = [first] if isinstance(first, str) else list(first)
        names += [self.second_interpolation] * bool(self.second_size)
        problems = (unsupported_filter(name, resizing=True) for name in names)
        return next(filter(None, problems), '') or super().declines(image)

    def transform(self, results: dict) -> dict:
        if self.makes_views:
            _split(results)
        results = super().transform(results)  # type: ignore[misc]
        if isinstance(results['img'], list):
            results['img'] = LazyList(results['img'])
        return results
