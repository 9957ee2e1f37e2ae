"""Batch in, model input out: the steps after a barrier, labels, mixing and targets."""

from .base import OUTPUT_DTYPES, Norm, PlanPreprocessor
from .module import GpuDataPreprocessor

__all__ = ['OUTPUT_DTYPES', 'GpuDataPreprocessor', 'Norm', 'PlanPreprocessor']
