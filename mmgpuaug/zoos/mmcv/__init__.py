"""mmcv's steps, which all of OpenMMLab's libraries use, and mmengine's pipeline."""

from . import broadcasting, containers, loading, pipeline, steps  # noqa: F401
from .adapting import adapts

__all__ = ['adapts']
