"""What a dataset finds under ``'img'`` in the dict that it gave its pipeline."""

from __future__ import annotations

from typing import Any

import numpy as np

from .image import LazyImage
from .results import taken_back
from .values import LazyDict, unguarded


class LeftImage(np.lib.mixins.NDArrayOperatorsMixin):
    """That dict is the dataset's own, so it cannot make the pixels. This acts as the array instead.

    OpenCV and torch refuse it. The loader then fetches the sample again, with nothing waiting.
    """

    def __init__(self, image: LazyImage) -> None:
        self.image, self.shape = image, image.shape

    def __getattr__(self, name: str) -> Any:
        return getattr(self.image.value(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.image.value()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.image.value()[key] = value

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if 'out' in options:
            options['out'] = tuple(map(_real, options['out']))
        return getattr(ufunc, method)(*map(_real, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return function(*map(_real, args), **{key: _real(one) for key, one in options.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.image.value().__reduce_ex__(protocol)


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return value.image.value() if type(value) is LeftImage else value


def leave_in(given: dict, results: dict) -> None:
    """Make the dataset's dict what stock's steps, which edit it in place, would have made it."""
    given.clear()
    given.update(unguarded(results))
    if type(given) is dict and type(given.get('img')) is LazyImage:
        given['img'] = LeftImage(given['img'])


def taken_up(given: dict) -> dict:
    """A dataset's dict for the adapters. An earlier pipeline may have left its image there."""
    if type(given) is LazyDict:
        return taken_back(given)
    results = unguarded(given)
    if type(left := results.get('img')) is LeftImage:
        results['img'] = left.image if left.image.made is None else left.image.made
    return results
