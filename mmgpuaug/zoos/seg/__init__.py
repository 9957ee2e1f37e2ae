"""mmsegmentation's adapters and preprocessor. Importing this package imports mmseg."""

from mmseg.models import SegDataPreProcessor

from . import steps  # noqa: F401
from .preprocessor import GpuSegDataPreProcessor

STOCK_PREPROCESSOR, PREPROCESSOR = SegDataPreProcessor, GpuSegDataPreProcessor
PREPROCESSORS = {SegDataPreProcessor: GpuSegDataPreProcessor}
