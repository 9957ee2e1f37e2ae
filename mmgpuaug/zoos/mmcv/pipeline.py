"""OpenMMLab's pipelines and collate functions, as our loader knows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mmcv
import mmengine.dataset
from mmcv.transforms import BaseTransform

from ...errors import UsageError, type_name
from ...lazy import LazyTensor, Run, Walker, adapter_for
from ...lazy.adapters import Walk
from ...lazy.results import taken_back
from ...loader.collating import STANDARD_COLLATES, ExplicitSample, Uncollated
from ...loader.datasets import PIPELINE_CLASSES
from ...loader.pipeline import Pipeline
from ...registry import new_transform
from .adapting import adapts
from .containers import Container


class Compose(Pipeline, mmengine.dataset.Compose):
    """mmengine's ``Compose``. In our loader, the pixels of its steps wait."""


class MMCVCompose(Pipeline, mmcv.Compose):
    """mmcv's ``Compose``. In our loader, the pixels of its steps wait."""


PIPELINE_CLASSES.update({mmengine.dataset.Compose: Compose, mmcv.Compose: MMCVCompose})
STANDARD_COLLATES.update(
    {mmengine.dataset.default_collate: False, mmengine.dataset.pseudo_collate: True}
)


def for_any_loader(sample: Any) -> Any:
    """A packed sample whose pixels go on waiting in whichever DataLoader collates it."""
    if type(sample) is not dict or type(sample.get('inputs')) is not LazyTensor:
        return sample
    return ExplicitSample(sample, inputs=Uncollated(sample['inputs'].image))


@new_transform
class DeferPixels(BaseTransform):
    """Ends an mmseg or mmdet pipeline in the explicit form: the pixels of its steps wait.

    The model needs ``GpuSegDataPreProcessor`` or ``GpuDetDataPreprocessor``, which makes them.

    Args:
        transforms: Stock's steps, ending in ``PackSegInputs`` or ``PackDetInputs``.

    Example:
        >>> steps = [dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')]
        >>> step = dict(type='DeferPixels', transforms=steps)
    """

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = mmengine.dataset.Compose(transforms).transforms
        pack = adapter_for(self.transforms[-1]) if self.transforms else None
        if pack is None or not pack.packs or pack.makes_views:
            last = type_name(self.transforms[-1]) if self.transforms else 'nothing'
            raise UsageError(
                f'DeferPixels ends with {last}, not with PackSegInputs or PackDetInputs. Put the '
                "pack step last, and list 'mmgpuaug.zoos.seg' or 'mmgpuaug.zoos.det' in "
                'custom_imports.'
            )

    def transform(self, results: dict) -> Any:
        with Run().active() as run:
            walker = Walker(run, pipeline=self.transforms)
            return for_any_loader(walker.at_once(walker.walk_from(0, taken_back(results))))

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self.transforms})'


@adapts(DeferPixels)
class _DeferPixels(Container):
    draws, packs = False, True

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        return walker.walk_all(self.transforms, results, at)
