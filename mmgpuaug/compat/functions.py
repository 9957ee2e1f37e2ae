"""A library's functions: whether a user has replaced one, and running one with other names."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

_LIBRARIES = ('mmengine.', 'mmcv.', 'mmpretrain.', 'mmseg.', 'mmdet.', 'mmgpuaug.')


def is_replaced(function: Any) -> bool:
    """Whether a user's stands in the place of OpenMMLab's, even one that has taken its name."""
    return not getattr(function, '__globals__', {}).get('__name__', '').startswith(_LIBRARIES)


def with_globals(function: Any, **names: Any) -> Callable:
    """A copy of a function that finds ``names`` among its globals. Its module is left as it is.

    The libraries' steps call ``mmcv.imresize``, ``F.resize`` and their like by name, and take no
    argument for them.
    """
    scope = {**function.__globals__, **names}
    copied = FunctionType(
        function.__code__, scope, None, function.__defaults__, function.__closure__
    )
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied
