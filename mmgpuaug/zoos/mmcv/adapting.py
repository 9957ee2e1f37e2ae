"""Makes a stock step's adapter: the step's own code, calling our versions of mmcv's functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from mmcv.transforms.utils import cache_randomness

from ...compat import repeated_draws
from ...compat.functions import with_globals
from ...lazy import Adapter, register
from .functions import LAZY_MMCV
from .scalars import QUICK_NAMES, QUICK_NUMPY

A = TypeVar('A', bound=type[Adapter])


def adapts(*stock_classes: type) -> Callable[[A], A]:
    """Register a class as what differs from each of these stock steps, on a lazy image.

    Whatever it does not override is stock's code, in which ``mmcv.imresize`` and its like add ops.
    """

    def decorate(differences: A) -> A:
        for stock in stock_classes:
            adapter = type(stock.__name__, (differences, _on_lazy_images(stock)), {})
            for name in dir(stock):
                if isinstance(inspect.getattr_static(stock, name, None), cache_randomness):
                    setattr(adapter, name, repeated_draws.repeatable(getattr(adapter, name), name))
            register(stock, adapter)
        return differences

    return decorate


def _on_lazy_images(stock: type) -> type:
    members: dict[str, Any] = {}
    for name in dir(stock):
        method = inspect.getattr_static(stock, name, None)
        if isinstance(method, cache_randomness):
            members[name] = method = method.func
        used = method.__code__.co_names if inspect.isfunction(method) else ()
        if 'mmcv' in used:
            members[name] = method = with_globals(method, mmcv=LAZY_MMCV)
        if 'np' in used and not QUICK_NAMES.isdisjoint(used):
            members[name] = with_globals(method, np=QUICK_NUMPY)
    return type(stock.__name__, (stock,), members)
