"""The steps that are ours alone, and the base of a user's own device step."""

from . import batch_resize, intensity, layout  # noqa: F401
from .device import DeviceTransform

__all__ = ['DeviceTransform']
