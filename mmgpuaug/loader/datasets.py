"""Walks a dataset: through its wrappers, to its pipelines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..compat import pytorch
from ..lazy import steps_in

_LIBRARIES = (
    'mmengine', 'mmcv', 'mmpretrain', 'mmseg', 'mmdet', 'mmgpuaug', 'torchvision', 'torch',
)  # fmt: skip
_FETCHING = ('__getitem__', '__getitems__', '__iter__', 'prepare_data', 'get_data_info')

# For each library's class of pipeline, our subclass of it; see ``Pipeline``.
PIPELINE_CLASSES: dict[type, type] = {}
# For datasets that call steps themselves, what makes them call those through their adapters.
DATASET_ADOPTERS: dict[type, Callable[[Any], None]] = {}


class StepList(list):
    """What an adopter leaves in place of a list of steps that a dataset calls itself.

    Attributes:
        on_cuda: The steps that the loader has found to use CUDA.
    """

    on_cuda: Sequence[Any] = ()

    @property
    def transforms(self) -> list[Any]:
        return self[:]

    @transforms.setter
    def transforms(self, steps: list[Any]) -> None:
        self[:] = steps


def is_library(code: Any) -> bool:
    """Whether a class or a function is stock's, torch's or ours, and so no user's."""
    return str(getattr(code, '__module__', '')).partition('.')[0] in _LIBRARIES


def datasets_in(dataset: Any) -> Iterator[Any]:
    """The dataset, and those inside it."""
    yield dataset
    for inner in pytorch.wrapped_datasets(dataset):
        yield from datasets_in(inner)


def leaf_datasets(dataset: Any) -> Iterator[Any]:
    """The datasets that hold a pipeline."""
    return (one for one in datasets_in(dataset) if 'pipeline' in getattr(one, '__dict__', {}))


def is_trusted(dataset: Any) -> bool:
    """Whether no code of a user's runs around its pipelines when it fetches a sample."""
    methods = (getattr(one, name, None) for one in datasets_in(dataset) for name in _FETCHING)
    return all(method is None or is_library(method) for method in methods)


def fetches_batches(dataset: Any) -> bool:
    """Whether it has a ``__getitems__`` that is more than the loop of torch's ``Subset``."""
    methods = [getattr(one, '__getitems__', None) for one in datasets_in(dataset)]
    return bool(methods[0]) and not all(one is None or is_library(one) for one in methods)


def pipelines_of(dataset: Any) -> list[Any]:
    """Each dataset's ``pipeline``, and any other Compose that it holds, once each."""
    kinds = (*PIPELINE_CLASSES, *PIPELINE_CLASSES.values())
    found = {
        id(getattr(value, '__dict__', value)): value
        for one in datasets_in(dataset)
        for name, value in getattr(one, '__dict__', {}).items()
        if value is not None and (name == 'pipeline' or type(value) in kinds)
    }
    return [one for one in found.values() if type(one) not in kinds or one.transforms]


def steps_of(dataset: Any) -> list[Any]:
    """All the steps of its pipelines, with those inside them, each once."""
    found = [getattr(one, 'transforms', one) for one in pipelines_of(dataset)]
    lists = (one if isinstance(one, list) else [one] for one in found)
    return list({id(step): step for one in lists for step in steps_in(one)}.values())


def adopt(dataset: Any) -> None:
    """Put our subclass in the place of each Compose."""
    for one in datasets_in(dataset):
        members = getattr(one, '__dict__', {})
        members.update({name: adopted(value) for name, value in members.items()})
        if type(one) in DATASET_ADOPTERS:
            DATASET_ADOPTERS[type(one)](one)


def adopted(pipeline: Any) -> Any:
    """Ours has the attributes of the Compose itself, so whoever holds that can still edit it."""
    if type(pipeline) not in PIPELINE_CLASSES:
        return pipeline
    ours: Any = object.__new__(PIPELINE_CLASSES[type(pipeline)])
    ours.__dict__ = pipeline.__dict__
    return ours
