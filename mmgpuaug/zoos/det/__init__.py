"""mmdetection's adapters and preprocessor. Importing this package imports mmdet."""

from mmdet.models import DetDataPreprocessor

from . import datasets, loading, mixing, steps  # noqa: F401
from .preprocessor import GpuDetDataPreprocessor

STOCK_PREPROCESSOR, PREPROCESSOR = DetDataPreprocessor, GpuDetDataPreprocessor
PREPROCESSORS = {DetDataPreprocessor: GpuDetDataPreprocessor}
