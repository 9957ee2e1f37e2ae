"""The adapters of mmcv's steps that hold others. They call those through the Walker."""

from __future__ import annotations

import copy
from typing import Any

import mmcv
import mmengine.dataset

from ...lazy import Adapter, Lazy, LazyImage, LazyList, Walker, adapter_for
from ...lazy.adapters import Walk
from .adapting import adapts

_IMMUTABLE = (str, int, float, bool, tuple, type(None))


class Container(Adapter):
    """The steps that it holds see to the image, whatever that is."""

    holds_steps, needs_image = True, False

    def declines(self, image: LazyImage) -> str:
        return ''


def own_copy(results: dict) -> dict:
    """What ``copy.deepcopy`` gives, sooner."""
    return {k: v if type(v) in _IMMUTABLE else copy.deepcopy(v) for k, v in results.items()}


@adapts(mmcv.Compose, mmengine.dataset.Compose)
class Compose(Container):
    draws = False

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        return walker.walk_all(self.transforms, results, at)


@adapts(mmcv.RandomApply)
class RandomApply(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        if self.random_apply():
            results = yield from walker.walk(self.transforms, results, at)
        return results


@adapts(mmcv.RandomChoice)
class RandomChoice(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        return walker.walk(self.transforms[self.random_pipeline_index()], results, at)


@adapts(mmcv.RandomResize)
class RandomResize(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        results['scale'] = self.resize.scale = self._random_scale()
        return walker.walk(self.resize, results, at)


@adapts(mmcv.RandomChoiceResize)
class RandomChoiceResize(Container):
    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        self.resize.scale, number = self._random_select()
        results = yield from walker.walk(self.resize, results, at)
        results['scale_idx'] = number
        return results


class ResizeShortestEdge(Container):
    """mmseg and mmdet each have one."""

    draws = False

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        self.resize.scale = self._get_output_shape(results['img'], self.scale)
        return walker.walk(self.resize, results, at)


@adapts(mmcv.TestTimeAug)
class TestTimeAug(Container):
    """Its views share their source."""

    draws = False

    @property
    def packs(self) -> bool:  # type: ignore[override]
        return all(pack is not None and pack.packs for pack in self._last_steps())

    def packs_targets(self) -> bool:
        return any(pack is not None and pack.packs_targets() for pack in self._last_steps())

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        views = []
        for subroutine in self.subroutines:
            view = yield from walker.walk(subroutine, own_copy(results), at)
            assert isinstance(view, dict), f'{subroutine} must return a dict, and returned {view}.'
            views.append(view)
        columns = {key: [view[key] for view in views] for key in views[0]}
        return {
            key: LazyList(values) if any(isinstance(one, Lazy) for one in values) else values
            for key, values in columns.items()
        }

    def _last_steps(self) -> list[Any]:
        return [adapter_for(view.transforms[-1]) for view in self.subroutines]
