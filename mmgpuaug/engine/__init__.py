"""Offload, the runner, samplers and metrics."""

from . import (  # noqa: F401
    hooks,
    inferencer,
    metrics,
)
from .offload import offload
from .runner import GpuAugRunner

__all__ = ['GpuAugRunner', 'offload']
