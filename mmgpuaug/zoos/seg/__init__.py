"""mmsegmentation's adapters and preprocessor. Importing this package imports mmseg."""

from mmseg.models import SegDataPreProcessor

from . import mixing, steps  # noqa: F401
from .preprocessor import GpuSegDataPreProcessor

PREPROCESSORS = {SegDataPreProcessor: GpuSegDataPreProcessor}
