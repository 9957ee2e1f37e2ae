"""mmpretrain's steps, its self-supervised preprocessors, and a dataset for typed lists."""

from . import named, pillow, steps, views  # noqa: F401
from .image_list import ImageListDataset
from .packing import PackRawInputs
from .selfsup import GpuSelfSupDataPreprocessor, GpuTwoNormDataPreprocessor

__all__ = [
    'GpuSelfSupDataPreprocessor',
    'GpuTwoNormDataPreprocessor',
    'ImageListDataset',
    'PackRawInputs',
]
