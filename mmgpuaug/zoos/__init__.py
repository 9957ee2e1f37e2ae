"""What is particular to recipes other than a classifier's."""

from .selfsup import GpuSelfSupDataPreprocessor, GpuTwoNormDataPreprocessor

__all__ = ['GpuSelfSupDataPreprocessor', 'GpuTwoNormDataPreprocessor']
