"""What is particular to self-supervised, mmseg and mmdet recipes.

``seg`` and ``det`` import their libraries, so they are imported only when a config needs them.
"""

from .deferring import DeferPixels
from .loader import TracedLoader
from .selfsup import GpuSelfSupDataPreprocessor, GpuTwoNormDataPreprocessor

__all__ = [
    'DeferPixels',
    'GpuSelfSupDataPreprocessor',
    'GpuTwoNormDataPreprocessor',
    'TracedLoader',
]
