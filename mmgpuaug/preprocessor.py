"""Batch in, model input out."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank
from mmengine.logging import MessageHub
from mmengine.registry import MODELS
from mmpretrain.models.utils import ClsDataPreprocessor
from mmpretrain.structures import DataSample, MultiTaskDataSample

from . import compat, log
from .errors import UsageError, require_choice
from .kernels import KERNEL_SETS, select_kernels
from .loading import RawImage, pack_images, stage
from .structures import Finish, Mix, PackedBatch
from .transforms import BatchPlan, ModelCrop, Pipeline
from .transforms.labels import Labels, given_scores
from .transforms.mixing import check_mixing, draw_mix, paste_targets
from .transforms.samples import set_columns
from .transforms.seeding import global_seed
from .transforms.targets import move_targets

OUTPUT_DTYPES = ('float32', 'float16', 'bfloat16', 'autocast')


@MODELS.register_module()
class GpuDataPreprocessor(ClsDataPreprocessor):
    """``ClsDataPreprocessor`` that also runs pipelines of transforms, on the model's device.

    A batch from ``PackRawInputs`` names its pipeline. Any other batch is treated as
    ``ClsDataPreprocessor`` treats it, so nothing is augmented twice.

    Args:
        mean, std, pad_size_divisor, pad_value, to_rgb, to_onehot, num_classes, batch_augments: As
            in ``ClsDataPreprocessor``. One-hot targets are float.
        pipelines: Lists of steps, by name. Stock names mean their device twins.
        kernels: ``'auto'``, ``'triton'``, ``'cpu'`` or ``'reference'``.
        mix_per_image: Draw Mixup and CutMix for each image, not once for the batch.
        channels_last: Give the input that memory format.
        output_dtype: ``'float32'``, ``'float16'``, ``'bfloat16'``, or ``'autocast'``: autocast's
            dtype while it is on, and float32 otherwise.
        seg_pad_val: The value of ``gt_seg_map`` where there is no image.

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
    ) -> None:
        augments = compat.unshared_batch_augments(batch_augments)
        super().__init__(
            mean, std, pad_size_divisor, pad_value, to_rgb, to_onehot, num_classes, augments
        )
        require_choice('kernels', kernels, KERNEL_SETS)
        require_choice('output_dtype', output_dtype, OUTPUT_DTYPES)
        check_mixing(self.batch_augments, mix_per_image)
        if not isinstance(pipelines or {}, Mapping):
            raise UsageError(
                'pipelines must name its lists of steps: dict(train=[...], test=[...]).'
            )
        self.kernels, self.mix_per_image, self.seg_pad_val = kernels, mix_per_image, seg_pad_val
        self.channels_last, self.output_dtype = channels_last, output_dtype
        self.pipelines = {name: Pipeline(name, steps) for name, steps in (pipelines or {}).items()}
        # Host copies: reading the buffers back would wait for the device.
        self._gain = np.ones(1) if mean is None or std is None else 1 / np.ravel(std)
        self._bias = np.zeros(1) if mean is None else -np.ravel(mean) * self._gain
        self._moment: tuple[int, ...] = ()
        self._calls: Counter[str] = Counter()
        self._unnamed_is_expected = not self.pipelines
        for crop in self.crops:
            crop.load()

    @property
    def crops(self) -> list[ModelCrop]:
        """The model-driven crops of all pipelines."""
        return [crop for pipeline in self.pipelines.values() for crop in pipeline.crops]

    @torch.compiler.disable
    def forward(self, data: dict, training: bool = False) -> dict:
        batch, dtype = data['inputs'], self._dtype()
        if isinstance(batch, list | tuple) and batch and isinstance(batch[0], RawImage):
            batch = pack_images(batch)
        if isinstance(batch, PackedBatch):
            self._unnamed_is_expected = True
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                return self._run(
                    stage(batch, self.device), data.get('data_samples'), training, dtype
                )
        if not self._unnamed_is_expected:
            self._unnamed_is_expected = True
            log.warn(
                f'the preprocessor has pipelines {list(self.pipelines)}, but no batch so far has '
                'named one, so they have not run. To use one, end the dataset pipeline with '
                "dict(type='PackRawInputs', pipeline=NAME)."
            )
        result = super().forward(data, training)
        for sample in result['data_samples'] or ():
            if 'gt_score' in sample:  # stock's one-hot is int64, which its losses refuse
                sample.gt_score = sample.gt_score.float()
        return {**result, 'inputs': self._formatted(result['inputs'], dtype)}

    def _run(self, batch: PackedBatch, given: Any, training: bool, dtype: torch.dtype) -> dict:
        samples = [DataSample() for _ in range(len(batch))] if given is None else given
        if isinstance(samples[0], MultiTaskDataSample):
            samples = self.cast_data(samples)
        plan = self.plan(batch, samples)
        divisor = self.pad_size_divisor
        height, width = (-(-plan.sizes.max(axis=0) // divisor) * divisor).tolist()

        mix = augment = None
        labelled = 'gt_score' in samples[0] or (self.to_onehot and 'gt_label' in samples[0])
        if training and self.batch_augments is not None and (labelled or plan.target_keys):
            check_mixing(self.batch_augments, self.mix_per_image, plan.target_keys)
            mix, augment = draw_mix(
                self.batch_augments, plan.rng, len(batch), (height, width), self.mix_per_image
            )
        fields, scores = self._labels(samples, mix, training)
        inputs = self._finish(plan, (height, width), mix, torch.float32 if augment else dtype)
        if augment is not None:
            with global_seed(int(plan.rng.integers(1 << 32)), self.device):
                inputs, scores = augment(inputs, scores)
            inputs = self._formatted(inputs, dtype)

        metainfo = plan.metainfo()
        if scores is not None:
            fields['gt_score'] = scores.unbind()
            metainfo['num_classes'] = [scores.shape[1]] * len(batch)
        set_columns(samples, fields, metainfo)
        if any(batch.extras):
            self._set_targets(plan, samples, (height, width), mix)
        return {'inputs': inputs, 'data_samples': None if given is None else samples}

    def empty_plan(self, batch: PackedBatch, samples: Sequence[Any]) -> BatchPlan:
        """A Plan for a staged batch, with this call's generator and no steps yet."""
        rng = self._generator('+'.join(sorted(set(batch.pipelines))))
        return BatchPlan(batch, samples, select_kernels(self.kernels, self.device), rng)

    def plan(self, batch: PackedBatch, samples: Sequence[Any]) -> BatchPlan:
        """Draw the parameters of a staged batch."""
        names, plan = sorted(set(batch.pipelines)), self.empty_plan(batch, samples)
        for name in plan.branches(names):
            if name not in self.pipelines:
                raise UsageError(
                    f"PackRawInputs names the pipeline {name!r}, and the model's data_preprocessor "
                    f'has {list(self.pipelines)}. Add it to pipelines, or mend the name.'
                )
            index = np.arange(len(batch))
            if len(names) > 1:  # a ConcatDataset of datasets with their own pipelines
                index = index[np.array(batch.pipelines) == name]
            plan.apply(self.pipelines[name].steps, index)
        return plan

    def _generator(self, pipeline: str) -> np.random.Generator:
        """Keyed by seed, rank, iteration, pipeline, and calls within that iteration."""
        hub = MessageHub.get_current_instance()
        seed = hub.get_info('seed')
        seed = int(torch.initial_seed() if seed is None else seed)
        moment = (seed, seed >> 32, get_rank(), hub.get_info('iter') or 0)
        if moment != self._moment:
            self._moment, self._calls = moment, Counter()
        key = [*moment, zlib.crc32(pipeline.encode()), self._calls[pipeline]]
        self._calls[pipeline] += 1
        # Words of fixed width: NumPy would give the keys (1, 0) and (1,) one stream.
        return np.random.default_rng(np.array([word & 0xFFFFFFFF for word in key], dtype=np.uint32))

    def _labels(
        self, samples: Sequence[Any], mix: Mix | None, training: bool
    ) -> tuple[dict[str, Sequence], torch.Tensor | None]:
        first, fields, scores = samples[0], {}, None
        if 'gt_score' in first:
            scores = given_scores(samples, mix, self.device)
        if 'gt_label' in first:
            labels, one_hot = Labels(samples), self.to_onehot and scores is None
            num_classes = self.num_classes or first.get('num_classes')
            if one_hot and not num_classes:
                raise UsageError(
                    'One-hot targets, which Mixup and CutMix also use, need the number of classes. '
                    'Set data_preprocessor.num_classes.'
                )
            if num_classes and (one_hot or (training and scores is None)):
                labels.check(num_classes, allow_ignore=not one_hot)
            fields['gt_label'] = labels.on(self.device)
            if one_hot:
                scores = labels.one_hot(num_classes, mix, self.device)
        return fields, scores

    def _finish(
        self, plan: BatchPlan, size: tuple[int, int], mix: Mix | None, dtype: torch.dtype
    ) -> torch.Tensor:
        execution, op = plan.run(), self._finish_stage(plan.channels, size, mix, dtype)
        images = execution.images
        if len(op.gain) > images.channels:  # stock broadcasts a grey image over three means
            execution.images = replace(images, channels=3, strides=images.strides * (1, 1, 0))
        return execution.finish(op, reverse_channels=self.to_rgb)

    def _finish_stage(
        self, channels: int, size: tuple[int, int], mix: Mix | None, dtype: torch.dtype
    ) -> Finish:
        channels = max(channels, len(self._bias))
        gain, bias = (np.broadcast_to(values, channels) for values in (self._gain, self._bias))
        return Finish(size, gain, bias, self.pad_value, mix, dtype, self.channels_last)

    def _set_targets(
        self, plan: BatchPlan, samples: Sequence[Any], size: tuple[int, int], mix: Mix | None
    ) -> None:
        targets = move_targets(plan, size, self.seg_pad_val)
        if mix is not None:
            paste_targets(targets, mix)
        for sample, found, extras in zip(samples, targets, plan.batch.extras, strict=True):
            sample.set_data(found)
            for key in (key for key in ('flip_indices', 'flip_pairs') if key in (extras or ())):
                if key not in sample:  # to_source reads them
                    sample.set_field(extras[key], key, field_type='metainfo')  # type: ignore[index]

    def _dtype(self) -> torch.dtype:
        if self.output_dtype != 'autocast':
            return getattr(torch, self.output_dtype)
        on = torch.is_autocast_enabled(self.device.type)
        return torch.get_autocast_dtype(self.device.type) if on else torch.float32

    def _formatted(self, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        inputs = inputs.to(dtype)
        return (
            inputs.contiguous(memory_format=torch.channels_last) if self.channels_last else inputs
        )
