"""Runs a library's function with some of the names that it uses replaced."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any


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
