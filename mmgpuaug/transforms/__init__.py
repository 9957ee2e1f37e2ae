"""Transforms that draw their parameters into a Plan, a file per family."""

from . import (  # noqa: F401
    affine,
    colour,
    crop,
    flip,
    intensity,
    layout,
    local,
    pad,
    pillow,
    policies,
    resize,
    views,
)
from .base import TWINS, DeviceTransform, Hosting, as_twin
from .planner import Track, make_plan

__all__ = ['TWINS', 'DeviceTransform', 'Hosting', 'Track', 'as_twin', 'make_plan']
