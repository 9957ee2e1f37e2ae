"""mmdetection's adapters and preprocessors. Importing this package imports mmdet."""

from mmdet import models

from . import copy_paste, datasets, frames, loading, mixing, policies, steps  # noqa: F401
from .other_preprocessors import (
    GpuBoxInstDataPreprocessor,
    GpuReIDDataPreprocessor,
    GpuTrackDataPreprocessor,
)
from .preprocessor import GpuDetDataPreprocessor

PREPROCESSORS = {
    models.DetDataPreprocessor: GpuDetDataPreprocessor,
    models.BoxInstDataPreprocessor: GpuBoxInstDataPreprocessor,
    models.ReIDDataPreprocessor: GpuReIDDataPreprocessor,
    models.TrackDataPreprocessor: GpuTrackDataPreprocessor,
}
