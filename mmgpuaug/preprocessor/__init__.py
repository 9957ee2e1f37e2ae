"""Batch in, model input out: the steps after a barrier, labels, mixing and targets."""

from .module import OUTPUT_DTYPES, GpuDataPreprocessor

__all__ = ['OUTPUT_DTYPES', 'GpuDataPreprocessor']
