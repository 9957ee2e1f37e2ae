"""Batch in, model input out: the explicit form's steps, labels, mixing and targets."""

from .base import OUTPUT_DTYPES, Made, Norm, PlanPreprocessor
from .module import GpuDataPreprocessor

__all__ = ['OUTPUT_DTYPES', 'GpuDataPreprocessor', 'Made', 'Norm', 'PlanPreprocessor']
