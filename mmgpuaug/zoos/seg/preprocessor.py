"""The preprocessor of an mmseg model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from mmseg.models import SegDataPreProcessor
from mmseg.utils import stack_batch

from ...errors import UsageError
from ...plan import Finish
from ...preprocessor import Made, PlanPreprocessor


@MODELS.register_module()
class GpuSegDataPreProcessor(PlanPreprocessor, SegDataPreProcessor):
    """``SegDataPreProcessor`` that also makes a batch's pixels, on the model's device.

    It takes that one's arguments, and ``kernels``, ``channels_last`` and ``output_dtype`` as
    ``GpuDataPreprocessor`` does.
    """

    def __init__(
        self,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        size: tuple[int, int] | None = None,
        size_divisor: int | None = None,
        pad_val: float = 0,
        seg_pad_val: int = 255,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        padding = size, size_divisor, pad_val, seg_pad_val
        super().__init__(mean, std, *padding, *args, seg_pad_val=seg_pad_val, **kwargs)

    def _run(self, made: Made, training: bool, dtype: torch.dtype) -> dict:
        samples = self.cast_data(made.samples)
        size = self._pad_samples(made.sizes.tolist(), samples, training)
        augments = self.batch_augments if training else None
        written = torch.float32 if augments else dtype
        op = Finish(size, *self._norm(), self.pad_val, None, written, self.channels_last)
        swaps = vars(self).get('channel_conversion') or vars(self).get('_channel_conversion')
        inputs = self._finish(made.execution, op, bool(swaps))  # the onedl fork has the second name
        if augments:
            inputs, samples = augments(inputs, samples)
        return dict(inputs=self._formatted(inputs, dtype), data_samples=samples)

    def _pad_samples(self, sizes: list, samples: Any, training: bool) -> tuple[int, int]:
        """The batch's size. Stock's function pads the labels, beside images with no channel."""
        if not training and any(size != sizes[0] for size in sizes):
            raise UsageError(
                "mmseg's preprocessor validates only images of one size in a batch. Set "
                'batch_size=1 in val_dataloader and test_dataloader.'
            )
        if not (training or self.test_cfg):
            return tuple(sizes[0])
        frame = dict(size=self.size, size_divisor=self.size_divisor) if training else self.test_cfg
        frame = {key: frame.get(key) for key in ('size', 'size_divisor')}
        empty = [torch.empty(0, *size) for size in sizes]
        stacked, notes = stack_batch(
            empty, samples if training else None, seg_pad_val=self.seg_pad_val, **frame
        )
        for sample, note in () if training else zip(samples, notes, strict=True):
            sample.set_metainfo(note)
        return tuple(stacked.shape[-2:])
