"""Notices what a dataset does around its pipeline that a tail, planned later, would miss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import mmcv
import mmengine.dataset
import numpy as np
from mmengine import ConfigDict
from mmengine.structures import BaseDataElement
from mmpretrain.structures import MultiTaskDataSample

from ..transforms import TWINS, DeviceTransform

# The metainfo that a plan writes.
PLANNED_KEYS = (
    'img_shape', 'source_shape', 'scale_factor', 'homography_matrix', 'flip', 'flip_direction',
    'source_crop',
)  # fmt: skip
_HOLDERS = (DeviceTransform, mmcv.Compose, mmengine.dataset.Compose, mmcv.TestTimeAug)
_SCALARS = frozenset((bool, int, float, str, type(None)))
_MOST_ITEMS = 256  # a longer list, dict or array is data: only its replacement is noticed


class Settings:
    """The attributes that some steps have now, with the steps, lists and dicts inside them."""

    def __init__(self, steps: Iterable[Any]) -> None:
        self._live: list[Any] = []
        self._saved: list[Any] = []
        self._arrays: list[np.ndarray] = []
        todo, seen = [vars(step) for step in steps], set()
        for value in todo:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, _HOLDERS) or type(value) in TWINS:  # as torchvision's steps are
                todo.append(vars(value))
            elif type(value) in (dict, ConfigDict, list, tuple) and len(value) <= _MOST_ITEMS:
                todo += [item for item in self._keep(value) if type(item) not in _SCALARS]
            elif isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS:
                self._arrays.append(value)
        self._bytes = [array.tobytes() for array in self._arrays]

    def _keep(self, value: Any) -> Iterable[Any]:
        """Copy a container, and return the items that are to be searched."""
        if isinstance(value, tuple):
            return value
        if isinstance(value, ConfigDict):  # its own comparison is slow
            self._live.append(dict.items(value))
            self._saved.append(dict(dict.items(value)).items())
            return dict.values(value)
        self._live.append(value)
        self._saved.append(value.copy())
        if isinstance(value, list):
            return value
        # Stock has built its `transforms` from `policies`, and never reads those again.
        built = '_was_stock' in value and 'transforms' in value
        return [item for key, item in value.items() if not (built and key == 'policies')]

    def changed(self) -> bool:
        """It is asked for each sample. Lists and dicts compare their items by identity first."""
        try:
            return self._live != self._saved or self._bytes != [a.tobytes() for a in self._arrays]
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return True


class Seals:
    """Data samples that refuse all use of the keys that their tails have yet to write.

    Args:
        refuse: Called with the name of what was used.
    """

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self._sealed: list[tuple[Any, type]] = []

    def add(self, sample: Any, targets: tuple[str, ...]) -> None:
        cls: type = type(sample)
        if cls is MultiTaskDataSample:  # its metainfo lives in each task's sample
            for task in sample.values():
                self.add(task, targets)
        elif isinstance(sample, BaseDataElement):
            self._sealed.append((sample, cls))
            object.__setattr__(sample, '__class__', _sealed_class(cls, targets, self._refuse))

    def remove(self) -> None:
        while self._sealed:
            sample, cls = self._sealed.pop()
            object.__setattr__(sample, '__class__', cls)


@functools.cache
def _sealed_class(base: Any, targets: tuple[str, ...], refuse: Callable[[str], NoReturn]) -> type:
    keys = {*PLANNED_KEYS, *targets}

    def refusing(name: str) -> Any:
        return lambda *_, **__: refuse(name)

    def checking(method: Callable) -> Callable:
        return lambda self, key, *rest: refuse(key) if key in keys else method(self, key, *rest)

    members: dict[str, Any] = {key: property(*[refusing(key)] * 3) for key in keys}
    members.update({name: checking(getattr(base, name)) for name in ('__contains__', 'pop')})
    # Whatever lists or copies a sample goes through one of these.
    members.update(dict.fromkeys(('metainfo_keys', 'new', '__reduce_ex__'), refusing('metainfo')))
    if targets:
        members['keys'] = refusing('fields')
    return type(base.__name__, (base,), members)
