"""Walks a dataset: through its wrappers, to its pipelines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from ..compat import pytorch
from ..lazy import ADAPTERS, steps_in
from ..lazy.adapters import instance_of
from .own_steps import OwnSteps
from .pipeline import Pipeline

_LIBRARIES = (
    'mmengine', 'mmcv', 'mmpretrain', 'mmseg', 'mmdet', 'mmgpuaug', 'torchvision', 'torch',
)  # fmt: skip
_ROUND_A_PIPELINE = ('__getitem__', '__getitems__', '__iter__', 'prepare_data')
_FETCHING = (*_ROUND_A_PIPELINE, 'get_data_info')
# Where stock has such methods. Users add datasets of their own to a clone of mmpretrain, mmseg or
# mmdet, so those packages do not count as a whole.
_STOCK_FETCHING = (
    'mmengine.', 'mmgpuaug.', 'torch.', 'torchvision.', 'mmpretrain.datasets.dataset_wrappers',
    'mmpretrain.datasets.multi_task', 'mmseg.datasets.dataset_wrappers',
    'mmdet.datasets.dataset_wrappers', 'mmdet.datasets.base_video_dataset',
    'mmdet.datasets.reid_dataset',
)  # fmt: skip
_CONTAINERS = (list, tuple, dict)
_HOLDING = frozenset({'pipeline', 'transforms', 'dataset', 'datasets'})  # names of attributes
_MOST_MEMBERS = 100  # a longer list or dict holds records or images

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
    return all(map(_fetches_as_stock, methods))


def sees_its_samples(kind: type) -> bool:
    """Whether code of a user's in this class of dataset gets what a pipeline returns."""
    return not all(_fetches_as_stock(getattr(kind, name, None)) for name in _ROUND_A_PIPELINE)


def fetches_batches(dataset: Any) -> bool:
    """Whether it has a ``__getitems__`` that is more than the loop of torch's ``Subset``."""
    methods = [getattr(one, '__getitems__', None) for one in datasets_in(dataset)]
    return bool(methods[0]) and not all(map(_fetches_as_stock, methods))


def _fetches_as_stock(method: Any) -> bool:
    return method is None or str(getattr(method, '__module__', '')).startswith(_STOCK_FETCHING)


def pipelines_of(dataset: Any) -> list[Any]:
    """Each dataset's ``pipeline``, and any other Compose or OwnSteps that it holds, once each."""
    found = {
        id(getattr(value, '__dict__', value)): value
        for holder in _holders_in(dataset)
        for name, value in _members(holder).items()
        if value is not None
        and (name == 'pipeline' or _is_compose(value) or type(value) is OwnSteps)
    }
    return [one for one in found.values() if not _is_compose(one) or one.transforms]


def steps_of(dataset: Any) -> list[Any]:
    """All the steps of its pipelines, with those inside them, each once."""
    found = [getattr(one, 'transforms', one) for one in pipelines_of(dataset)]
    lists = (one if isinstance(one, list) else [one] for one in found)
    return list({id(step): step for one in lists for step in steps_in(one)}.values())


def adopt(dataset: Any) -> None:
    """Put our subclass in the place of each Compose or, if it has none, of each list of steps."""
    for holder in _holders_in(dataset):
        _replace_members(holder, adopted)
        if type(holder) in DATASET_ADOPTERS:
            DATASET_ADOPTERS[type(holder)](holder)
    if not any(map(_is_compose, pipelines_of(dataset))):  # such a list might be that one's own
        for holder in _holders_in(dataset):
            _replace_members(holder, lambda one: OwnSteps(one) if _lists_steps(one) else one)


def adopted(pipeline: Any) -> Any:
    """Ours has the attributes of the Compose itself, so whoever holds that can still edit it."""
    if type(pipeline) not in PIPELINE_CLASSES:
        return pipeline
    return instance_of(PIPELINE_CLASSES[type(pipeline)], pipeline.__dict__)


def _is_compose(value: Any) -> bool:
    return type(value) in PIPELINE_CLASSES or issubclass(type(value), Pipeline)


def _lists_steps(value: Any) -> bool:
    is_short = type(value) is list and len(value) <= _MOST_MEMBERS
    return is_short and any(type(one) in ADAPTERS for one in value)


def _holders_in(dataset: Any) -> list[Any]:
    """The datasets in it, and all that they keep pipelines in, under whichever names."""
    holders = list({id(one): one for one in datasets_in(dataset)}.values())
    seen = set(map(id, holders))
    for holder in holders:
        for member in _members(holder).values():
            if id(member) not in seen and _may_hold_pipelines(member):
                seen.add(id(member))
                holders.append(member)
    return holders


def _may_hold_pipelines(value: Any) -> bool:
    """A list or a dict is judged by its first member."""
    if type(value) not in _CONTAINERS:
        return _is_holder(value)
    first = next(iter(value.values() if type(value) is dict else value), None)
    return len(value) <= _MOST_MEMBERS and (_is_compose(first) or _is_holder(first))


def _is_holder(value: Any) -> bool:
    """Whether it is a dataset, a wrapper of one, or a Compose of the user's own."""
    if _is_compose(value) or type(value) in ADAPTERS:
        return False
    names = getattr(value, '__dict__', ())
    return issubclass(type(value), Dataset) or not _HOLDING.isdisjoint(names)


def _members(holder: Any) -> Mapping:
    if type(holder) not in _CONTAINERS:
        return getattr(holder, '__dict__', {})
    return holder if type(holder) is dict else dict(enumerate(holder))


def _replace_members(holder: Any, change: Callable[[Any], Any]) -> None:
    """Those of a tuple or a class stay as they are."""
    members = _members(holder) if type(holder) is not list else holder
    for key, value in list(_members(holder).items()):
        if (new := change(value)) is not value and isinstance(members, list | dict):
            members[key] = new
