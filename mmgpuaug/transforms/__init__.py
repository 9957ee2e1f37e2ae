"""Transforms that draw their parameters into a Plan, a file per family."""

from . import affine, colour, crop, flip, layout, local, pad, policies, resize  # noqa: F401
from .base import TWINS, DeviceTransform, Hosting, as_twin
from .planner import Track, make_plan

__all__ = ['TWINS', 'DeviceTransform', 'Hosting', 'Track', 'as_twin', 'make_plan']
