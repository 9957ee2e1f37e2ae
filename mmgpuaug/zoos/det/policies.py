"""The adapters of mmdet's steps that hold others, and of the steps of its searched policies."""

from __future__ import annotations

from mmdet.datasets import transforms as stock

from ...lazy import EightBit, Walker, ops
from ...lazy.adapters import Walk
from ..mmcv import adapts
from ..mmcv.broadcasting import same_draws
from ..mmcv.containers import Container, RandomChoice
from ..mmcv.steps import Scribbling, Warping

adapts(stock.AutoAugment)(RandomChoice)
adapts(
    stock.AutoContrast, stock.Brightness, stock.Color, stock.Contrast, stock.Equalize,
    stock.Invert, stock.Posterize, stock.Sharpness, stock.Solarize,
)(EightBit)  # fmt: skip


@adapts(stock.SolarizeAdd)
class SolarizeAdd(EightBit):
    """Stock's arithmetic makes the table."""

    def _transform_img(self, results: dict, mag: float) -> None:
        levels = {'img': ops.LEVELS}
        super()._transform_img(levels, mag)  # type: ignore[misc]
        results['img'] = results['img'].then(ops.table, (), levels['img'])


@adapts(stock.Rotate, stock.ShearX, stock.ShearY, stock.TranslateX, stock.TranslateY)
class GeomTransform(Scribbling, Warping):
    scratch = ('homography_matrix',)


@adapts(stock.RandAugment)
class RandAugment(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        chosen = [self.transforms[number] for number in self.random_pipeline_index()]
        return walker.walk_all(chosen, results, at)


@adapts(stock.RandomOrder)
class RandomOrder(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        chosen = [self.transforms[number] for number in self._random_permutation()]
        return walker.walk_all(chosen, results, at)


@adapts(stock.ProposalBroadcaster)
class ProposalBroadcaster(Container):
    """Stock takes a second image through the steps, with the proposals. That one is never made."""

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        yield from ()
        if results.get('proposals') is None:
            return self.transform(results)  # it has the error for that
        with same_draws(self.transforms):
            outputs = [
                walker.at_once(walker.walk(self.transforms, one, at))
                for one in self._process_input(results)
            ]
        return self._process_output(outputs)
