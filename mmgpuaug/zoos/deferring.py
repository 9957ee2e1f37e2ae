"""Where an image begins to be traced. The explicit form of these recipes names that place."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose

from ..errors import StaysStockError, UsageError
from ..feed import pipelines_of
from ..files import is_packable
from ..registry import new_transform
from .split import TracedSplit, name_of
from .traced import Traced


class _Shared(list):
    """A sample's raw annotations. Mixing steps copy whole samples, and no step edits these."""

    def __deepcopy__(self, memo: dict) -> _Shared:
        return self

    def __reduce__(self) -> tuple:
        return list, (list(self),)


def run_traced(steps: Sequence[Any], results: dict | None) -> Any:
    """Run steps that all take a traced image. One that the device cannot take stays an array."""
    if results is not None and is_packable(results.get('img')):
        image = results['img']  # the step that made an array may use it again for the next sample
        results['img'] = Traced.of(image.copy() if isinstance(image, np.ndarray) else image)
        if type(results.get('instances')) is list:
            results['instances'] = _Shared(results['instances'])
    for step in steps:
        results = results and step(results)
    return results


def require_traceable(steps: Sequence[Any], user: str) -> None:
    try:
        split = TracedSplit.of(steps)
    except StaysStockError as error:
        raise UsageError(f'{user} cannot leave the pixels to the device: {error}.') from error
    if split.head:
        raise UsageError(
            f'{user}: {name_of(split.head[-1])} cannot move, since {split.why}. Put it, and the '
            'steps before it, before DeferPixels.'
        )


@new_transform
class DeferPixels(BaseTransform):
    """Ends an mmseg or mmdet pipeline in the explicit form: its steps only note the pixel work.

    The model needs ``GpuSegDataPreProcessor`` or ``GpuDetDataPreprocessor``, which does that work.

    Args:
        transforms: Stock's steps, ending in ``PackSegInputs`` or ``PackDetInputs``.

    Example:
        >>> steps = [dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')]
        >>> step = dict(type='DeferPixels', transforms=steps)
    """

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = Compose(transforms).transforms
        require_traceable(self.transforms, 'DeferPixels')

    def transform(self, results: dict) -> Any:
        return run_traced(self.transforms, results)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self.transforms})'


class DeferringDataset:
    """Comes before a mixing dataset among the bases, and does for it what DeferPixels does."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_traceable(self.pipeline, type(self).__name__)
        for inner in pipelines_of(self.dataset):
            inner.transforms.append(partial(run_traced, ()))
