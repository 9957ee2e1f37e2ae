"""The preprocessors of mmdet's trackers, of its re-identification models, and of BoxInst.

Each takes its stock class's arguments, and ``kernels``, ``channels_last`` and ``output_dtype`` as
``GpuDataPreprocessor`` does.
"""

from __future__ import annotations

import torch
from mmdet.models import BoxInstDataPreprocessor, ReIDDataPreprocessor, TrackDataPreprocessor
from mmengine.registry import MODELS

from ...preprocessor import Made, PlanPreprocessor


class _ThenStock(PlanPreprocessor):
    """It makes stock's batch on the model's device, and leaves all the rest to stock's code."""

    def _run(self, made: Made, training: bool, dtype: torch.dtype) -> dict:
        data = {'inputs': made.batch.tensors(made.execution), 'data_samples': made.samples}
        return self._as_stock(data, training, dtype)


@MODELS.register_module()
class GpuBoxInstDataPreprocessor(_ThenStock, BoxInstDataPreprocessor):
    """``BoxInstDataPreprocessor`` that also makes a batch's pixels."""


@MODELS.register_module()
class GpuReIDDataPreprocessor(_ThenStock, ReIDDataPreprocessor):
    """``ReIDDataPreprocessor`` that also makes a batch's pixels."""


@MODELS.register_module()
class GpuTrackDataPreprocessor(_ThenStock, TrackDataPreprocessor):
    """``TrackDataPreprocessor`` that also makes a batch's pixels."""
