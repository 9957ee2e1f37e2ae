"""mmdet's ``MultiImageMixDataset`` under our loader, and in the explicit form."""

from __future__ import annotations

from typing import Any

from mmdet.datasets import MultiImageMixDataset
from mmengine.registry import DATASETS

from ...lazy import LazyDict, Run, current_run
from ...lazy.results import guarded, lift, taken_back
from ...lazy.run import active_run
from ...loader.datasets import DATASET_ADOPTERS, StepList, pipelines_of
from ..mixed_datasets import adopt
from ..mmcv.pipeline import for_any_loader
from .loading import copy_instances_quickly


def _wait_for_mixing(results: dict) -> dict:
    """Ends the inner pipeline in the explicit form, so that copying a sample copies no pixels."""
    if type(results) is not LazyDict:
        lift(results, current_run(), carry=False)
        copy_instances_quickly(results)
    return guarded(results)


@DATASETS.register_module()
class DeferringMixDataset(MultiImageMixDataset):
    """``MultiImageMixDataset`` in the explicit form: its pixels wait under any DataLoader."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self)
        for inner in pipelines_of(self.dataset):
            if hasattr(inner, 'transforms') and not isinstance(inner, StepList):
                inner.transforms.append(_wait_for_mixing)

    def __getitem__(self, index: int) -> Any:
        if active_run() is not None:
            return super().__getitem__(index)
        with Run().active():
            return for_any_loader(taken_back(super().__getitem__(index)))


DATASET_ADOPTERS.update({MultiImageMixDataset: adopt, DeferringMixDataset: adopt})
