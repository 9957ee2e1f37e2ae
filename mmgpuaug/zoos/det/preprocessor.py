"""The preprocessor of an mmdet model."""

from __future__ import annotations

from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine.model import ImgDataPreprocessor
from mmengine.registry import MODELS

from ...plan import Finish
from ...preprocessor import Made, PlanPreprocessor

_MADE = 'made inputs'


class _Pixels(ImgDataPreprocessor):
    """Stands where ``DetDataPreprocessor`` asks its base class for the pixels."""

    def forward(self, data: dict, training: bool = False) -> Any:
        return {**data, 'inputs': data[_MADE]} if _MADE in data else super().forward(data, training)


@MODELS.register_module()
class GpuDetDataPreprocessor(PlanPreprocessor, DetDataPreprocessor, _Pixels):
    """``DetDataPreprocessor`` that also makes a batch's pixels, on the model's device.

    It takes that one's arguments, and ``kernels``, ``channels_last`` and ``output_dtype`` as
    ``GpuDataPreprocessor`` does. The rest is stock's code: metainfo, masks and batch augments.
    """

    def _run(self, made: Made, training: bool, dtype: torch.dtype) -> dict:
        samples, divisor = self.cast_data(made.samples), self.pad_size_divisor
        size = (-(-made.sizes.max(axis=0) // divisor) * divisor).tolist()
        written = torch.float32 if training and self.batch_augments else dtype
        op = Finish(tuple(size), *self._norm(), self.pad_value, None, written, self.channels_last)
        inputs = self._finish_as_mmengine(made.execution, op)
        empty = [torch.empty(0, *size) for size in made.sizes.tolist()]  # it reads their sizes
        return self._as_stock(
            {'inputs': empty, 'data_samples': samples, _MADE: inputs}, training, dtype
        )
