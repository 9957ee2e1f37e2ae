"""Offload, the runner, samplers and metrics."""

from . import hooks, metrics  # noqa: F401
from .offload import offload
from .runner import GpuAugRunner

__all__ = ['GpuAugRunner', 'offload']
