"""The `mmgpuaug` scope. It holds the device twins, under the names of the stock transforms.

New names go in mmengine's root registries too, so that they resolve from any scope.
"""

from collections.abc import Callable
from typing import TypeVar

from mmengine.registry import TRANSFORMS as ROOT_TRANSFORMS
from mmengine.registry import Registry

from . import compat

T = TypeVar('T', bound=type)

TRANSFORMS = Registry('transform', parent=ROOT_TRANSFORMS, scope='mmgpuaug')


def offered(registry: Registry) -> Callable[[T], T]:
    """Register a class. A user's own of that name wins, whichever is imported first."""

    def register(cls: T) -> T:
        if cls.__name__ not in registry.module_dict:
            registry.register_module(module=cls)
            compat.yielding_entries(registry).add(cls)
        return cls

    return register


def new_transform(cls: T) -> T:
    """Register a transform that stock lacks. ``'mmgpuaug.NAME'`` always means this one."""
    TRANSFORMS.register_module(module=cls)
    return offered(ROOT_TRANSFORMS)(cls)
