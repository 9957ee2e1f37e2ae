"""mmcv's private way of giving several images the same draws.

While a step has ``_cache_enabled``, each of its ``@cache_randomness`` methods keeps its first
result in ``_cache``. mmcv's own ``cache_random_params`` also replaces the step's methods, which
would make it look like a step of the user's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mmcv.transforms.utils import cache_randomness


def repeatable(method: Callable, name: str) -> Callable:
    """What ``@cache_randomness`` makes of the method ``name``, at a fraction of its cost."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if '_cache_enabled' not in self.__dict__:
            return method(self, *args, **kwargs)
        drawn = self.__dict__.setdefault('_cache', {})
        if name not in drawn:
            drawn[name] = method(self, *args, **kwargs)
        return drawn[name]

    return call


@contextlib.contextmanager
def repeating(step: Any) -> Iterator[None]:
    """Meanwhile, the step and its adapter repeat their first draws."""
    step._cache_enabled = True
    try:
        yield
    finally:
        for name in ('_cache_enabled', '_cache'):
            vars(step).pop(name, None)


def tidy(step: Any) -> None:
    """``cache_random_params`` leaves a step's own methods on the instance. Take them off again."""
    for name in ('transform', *getattr(step, '_methods_with_randomness', ())):
        left = vars(step).get(name)
        own = next((vars(cls)[name] for cls in type(step).__mro__ if name in vars(cls)), None)
        if isinstance(left, cache_randomness) and isinstance(own, cache_randomness):
            is_own = left.func is own.func
        else:
            is_own = left is not None and getattr(left, '__func__', left) is own
        if is_own:
            delattr(step, name)
