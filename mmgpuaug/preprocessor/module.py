"""Batch in, model input out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from mmpretrain.models.utils import ClsDataPreprocessor
from mmpretrain.structures import DataSample, MultiTaskDataSample

from ..compat import openmmlab
from ..errors import UsageError
from ..loader import PackedBatch
from ..plan import Finish, Mix, global_seed
from .base import Made, PlanPreprocessor
from .columns import set_columns
from .labels import Labels, given_scores
from .mixing import check_mixing, draw_mix, is_mixed
from .targets import packed_keys


@MODELS.register_module()
class GpuDataPreprocessor(PlanPreprocessor, ClsDataPreprocessor):
    """``ClsDataPreprocessor`` that also runs pipelines of transforms, on the model's device.

    A batch from ``GpuAugRunner``'s loader brings its own plan, and one from ``PackRawInputs`` names
    a pipeline. Any other is treated as ``ClsDataPreprocessor`` treats it, so nothing is augmented
    twice.

    Args:
        mean, std, pad_size_divisor, pad_value, to_rgb, to_onehot, num_classes, batch_augments: As
            in ``ClsDataPreprocessor``. One-hot targets are float.
        pipelines: Lists of steps, by name. See docs/moving-a-config.md.
        kernels: ``'auto'``, ``'triton'``, ``'cpu'`` or ``'reference'``.
        mix_per_image: Draw Mixup and CutMix for each image, not once for the batch.
        channels_last: Give the input that memory format.
        output_dtype: ``'float32'``, ``'float16'``, ``'bfloat16'``, or ``'autocast'``: autocast's
            dtype while it is on, and float32 otherwise.
        seg_pad_val: The value of ``gt_seg_map`` where there is no image.
        check_labels: Whether the loss takes class indices, so that a training label outside
            ``num_classes`` is an error. Labels that become one-hot are always checked.

    Example:
        >>> preprocessor = GpuDataPreprocessor(pipelines=dict(train=[
        ...     dict(type='RandomResizedCrop', scale=224), dict(type='RandomFlip', prob=0.5)]))
    """

    def __init__(
        self,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        pad_size_divisor: int = 1,
        pad_value: float = 0,
        to_rgb: bool = False,
        to_onehot: bool = False,
        num_classes: int | None = None,
        batch_augments: dict | None = None,
        pipelines: Mapping[str, Sequence[Any]] | None = None,
        kernels: str = 'auto',
        mix_per_image: bool = False,
        channels_last: bool = False,
        output_dtype: str = 'float32',
        seg_pad_val: int = 255,
        check_labels: bool = False,
    ) -> None:
        augments = openmmlab.unshared_batch_augments(batch_augments)
        super().__init__(
            mean, std, pad_size_divisor, pad_value, to_rgb, to_onehot, num_classes, augments,
            pipelines=pipelines, kernels=kernels, channels_last=channels_last,
            output_dtype=output_dtype, seg_pad_val=seg_pad_val,
        )  # fmt: skip
        check_mixing(self.batch_augments, mix_per_image)
        self.mix_per_image, self.check_labels = mix_per_image, check_labels

    def _as_stock(self, data: dict, training: bool, dtype: torch.dtype) -> dict:
        samples = [one for one in data.get('data_samples') or () if isinstance(one, DataSample)]
        lacking = [one for one in samples if self.check_labels or 'gt_score' not in one]
        result = super()._as_stock(data, training, dtype)
        for sample in lacking:
            if 'gt_score' in sample:  # stock's one-hot is int64, which its losses refuse
                sample.gt_score = sample.gt_score.float()
        return result

    def _repacked(self, inputs: Any, samples: Any) -> Any:
        """So a hook that reads the batch changes neither its mixing nor its targets.

        One with more images than samples, which its model must know of, is left to stock's code.
        """
        packed = PackedBatch.of_tensors(inputs, self.device)
        return packed if packed and (samples is None or len(packed) == len(samples)) else inputs

    def _run(self, made: Made, training: bool, dtype: torch.dtype) -> dict:
        plan, execution = made.batch.plan, made.execution
        if plan.views:  # stock takes each view for one image, and only its own code does the same
            data = dict(inputs=made.batch.tensors(execution), data_samples=made.samples)
            return self._as_stock(data, training, dtype)
        samples = [DataSample()] * len(plan) if made.samples is None else made.samples
        if isinstance(samples[0], MultiTaskDataSample):
            samples = self.cast_data(samples)
        targets = [] if isinstance(samples[0], MultiTaskDataSample) else packed_keys(samples)
        divisor = self.pad_size_divisor
        height, width = (-(-plan.sizes.max(axis=0) // divisor) * divisor).tolist()

        mix = augment = None
        labelled = 'gt_score' in samples[0] or (self.to_onehot and 'gt_label' in samples[0])
        if training and is_mixed(self.batch_augments, labelled, targets):
            rng = made.key.generator('mixing')
            mix, augment = draw_mix(
                self.batch_augments, rng, len(samples), (height, width), self.mix_per_image
            )
        fields, scores = self._labels(samples, mix, training)
        written = torch.float32 if augment else dtype
        op = Finish(
            (height, width), *self._norm(), self.pad_value, mix, written, self.channels_last
        )
        inputs = self._finish(execution, op, self.to_rgb)
        if augment is not None:
            with global_seed(made.key.number('batch augment'), self.device):
                inputs, scores = augment(inputs, scores)
            inputs = self._formatted(inputs, dtype)

        meta = {}
        if scores is not None:
            fields['gt_score'] = scores.unbind()
            meta['num_classes'] = [scores.shape[1]] * len(samples)
        if fields or meta:
            set_columns(samples, fields, meta)
        if targets:
            self._set_targets(made, (height, width), mix)
        return {'inputs': inputs, 'data_samples': made.samples and samples}

    def _labels(
        self, samples: Sequence[Any], mix: Mix | None, training: bool
    ) -> tuple[dict[str, Sequence], torch.Tensor | None]:
        first, fields, scores = samples[0], {}, None
        if 'gt_score' in first:
            scores = given_scores(samples, mix, self.device)
            scores = scores.float() if self.check_labels else scores
        if 'gt_label' in first:
            labels, one_hot = Labels(samples), self.to_onehot and scores is None
            num_classes = self.num_classes or first.get('num_classes')
            if one_hot and not num_classes:
                raise UsageError(
                    'One-hot targets, which Mixup and CutMix also use, need the number of classes. '
                    'Set data_preprocessor.num_classes.'
                )
            if num_classes and (one_hot or (self.check_labels and training and scores is None)):
                labels.check(num_classes, allow_ignore=not one_hot)
            if labels.device != self.device:
                fields['gt_label'] = labels.on(self.device)
            if one_hot:
                scores = labels.one_hot(num_classes, mix, self.device)
        return fields, scores
