"""Steps that make several views of each image, for self-supervised training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmpretrain.datasets import transforms as stock
from mmpretrain.datasets.transforms import processing

from ..structures import Interp, Plan
from .base import DeviceTransform, Form, twin, unsupported_filter
from .planner import ask_for_views
from .policies import Container, uniform_size
from .windows import shaped_windows

# They draw which patches the model is not to see, and neither read nor write a pixel.
MASK_GENERATORS = (processing.BEiTMaskGenerator, processing.SimMIMMaskGenerator)


@twin
class MultiView(Container, stock.MultiView):
    """Make ``num_views[k]`` views of each image with the steps ``transforms[k]``.

    It takes the arguments of mmpretrain's ``MultiView``. Each view has its own draws.

    Example:
        >>> step = MultiView([[dict(type='mmgpuaug.Invert', prob=1.0)]], num_views=2)
        >>> [view.tolist() for view in step(dict(img=np.uint8([[0, 100]])))['img']]
        [[[255, 155]], [[255, 155]]]
    """

    __repr__ = stock.MultiView.__repr__  # a line for each step

    def alternatives(self) -> Sequence[Sequence[Any]]:
        return [pipeline.transforms for pipeline in self._distinct()]

    def uniform_size(self, before: bool) -> bool:
        return all(uniform_size(steps, before) for steps in self.alternatives())

    def obstacle(self) -> str | None:
        if not all(hasattr(pipeline, 'transforms') for pipeline in self.transforms):
            return 'one of its pipelines is no list of steps'
        return super().obstacle() if self.transforms else 'it makes no view'

    def children(self) -> Sequence[Any]:
        return [step for one in self._distinct() for step in getattr(one, 'transforms', ())]

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        ask_for_views(plan, index, len(self.transforms), self._draw, self.is_barrier())

    def _form_after(self, form: Form) -> Form | None:
        return Form.VIEWS if form is super()._form_after(form) is Form.ARRAY else None

    def _distinct(self) -> list[Any]:
        """``transforms`` has a pipeline for each view, and so each pipeline several times."""
        return list({id(pipeline): pipeline for pipeline in self.transforms}.values())

    def _draw(self, plan: Plan, rows: np.ndarray) -> None:
        for pipeline in plan.branches(self._distinct()):
            own = [one is pipeline for one in self.transforms]
            plan.apply(pipeline.transforms, rows[own].ravel())


@twin
class RandomResizedCropAndInterpolationWithTwoPic(
    DeviceTransform, processing.RandomResizedCropAndInterpolationWithTwoPic
):
    """Cut a window of random area and shape, and resize it to ``size`` and to ``second_size``.

    It takes the arguments of mmpretrain's step of this name. Sizes are (width, height).

    Example:
        >>> step = RandomResizedCropAndInterpolationWithTwoPic(size=16, second_size=8)
        >>> [view.shape for view in step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img']]
        [(16, 16, 3), (8, 8, 3)]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if self.second_size is None:
            self._draw(plan, index[None])
        else:
            ask_for_views(plan, index, 2, self._draw)

    def uniform_size(self, before: bool) -> bool:
        return True

    def obstacle(self) -> str | None:
        names = [*self._first_filters(), *[self.second_interpolation] * bool(self.second_size)]
        return next(filter(None, (unsupported_filter(n, resizing=True) for n in names)), None)

    def _form_after(self, form: Form) -> Form | None:
        return super()._form_after(form) and (
            Form.ARRAY if self.second_size is None else Form.VIEWS
        )

    def _first_filters(self) -> Sequence[str]:
        return [self.interpolation] if isinstance(self.interpolation, str) else self.interpolation

    def _draw(self, plan: Plan, rows: np.ndarray) -> None:
        # Stock's window never reaches the last row or column.
        windows = shaped_windows(plan, plan.sizes[rows[0]], self.scale, self.ratio, spare=1)
        plan.crop(rows.ravel(), *(np.tile(pairs, (len(rows), 1)) for pairs in windows))
        filters = self._first_filters()
        picks = plan.rng.integers(len(filters), size=rows.shape[1])
        scalings = [(rows[0, picks == k], self.size, name) for k, name in enumerate(filters)]
        scalings += [(second, self.second_size, self.second_interpolation) for second in rows[1:]]
        for index, size, name in plan.branches(scalings):
            plan.scale(index, size[::-1], Interp.named(name))
