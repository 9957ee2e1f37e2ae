"""The `mmgpuaug` scope. It holds our steps, and those of stock's that we adapt.

New names go in mmengine's root registries too, so that they resolve from any scope.
"""

from collections.abc import Callable
from typing import TypeVar

from mmengine.logging import print_log
from mmengine.registry import TRANSFORMS as ROOT_TRANSFORMS
from mmengine.registry import Registry

from . import log
from .compat import openmmlab

T = TypeVar('T', bound=type)

TRANSFORMS = Registry('transform', parent=ROOT_TRANSFORMS, scope='mmgpuaug')

log.write_with(lambda level, line: print_log(line, 'current', level))


def offered(registry: Registry) -> Callable[[T], T]:
    """Register a class. A user's own of that name wins, whichever is imported first."""

    def register(cls: T) -> T:
        if cls.__name__ not in registry.module_dict:
            registry.register_module(module=cls)
            openmmlab.yielding_entries(registry).add(cls)
        return cls

    return register


def new_transform(cls: T) -> T:
    """Register a transform that stock lacks. ``'mmgpuaug.NAME'`` always means this one."""
    TRANSFORMS.register_module(module=cls)
    return offered(ROOT_TRANSFORMS)(cls)
