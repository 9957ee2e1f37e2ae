"""Batch in, model input out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS
from mmpretrain.models.utils import ClsDataPreprocessor
from mmpretrain.structures import DataSample, MultiTaskDataSample

from .. import compat, log
from ..errors import UsageError, require_choice
from ..feed import Keys, PackedBatch
from ..feed.claims import require_no_placeholders, require_unchanged
from ..feed.columns import set_columns
from ..feed.host import HostRun
from ..feed.pack import RawImage, pack_images
from ..feed.steps import DevicePipeline
from ..kernels import KERNEL_SETS, Execution, Kernels, select_kernels
from ..networks import BuiltSteps, HostStep, ModelCrop, NetworkStep, model_crops, steps_in
from ..structures import Finish, Mix, Plan, global_seed
from ..targets import metainfo, move_targets, moving_keys
from ..targets.kinds import MIRROR_KEYS
from .barriers import Job
from .findings import Findings
from .labels import Labels, given_scores
from .mixing import check_mixing, draw_mix, is_mixed, paste_targets

_HOST = torch.device('cpu')
OUTPUT_DTYPES = ('float32', 'float16', 'bfloat16', 'autocast')


@MODELS.register_module()
class GpuDataPreprocessor(ClsDataPreprocessor):
    """``ClsDataPreprocessor`` that also runs pipelines of transforms, on the model's device.

    A batch from ``GpuAugRunner``'s loader brings its own plan, and one from ``PackRawInputs`` names
    a pipeline. Any other is treated as ``ClsDataPreprocessor`` treats it, so nothing is augmented
    twice.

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
        self.check_labels = check_labels
        self.pipelines = {
            name: DevicePipeline(name, steps) for name, steps in (pipelines or {}).items()
        }
        # Host copies: reading the buffers back would wait for the device.
        self._gain = np.ones(1) if mean is None or std is None else 1 / np.ravel(std)
        self._bias = np.zeros(1) if mean is None else -np.ravel(mean) * self._gain
        self._keys = Keys('train')
        self.tally: Counter[str] = Counter()  # of the crops that workers have planned
        self._unnamed_is_expected = not self.pipelines
        self.findings, built = Findings(), BuiltSteps()
        for step in steps_in(step for one in self.pipelines.values() for step in one.steps):
            if isinstance(step, HostStep):
                step.load(built)
        for network in self.networks:
            network.load()

    @property
    def networks(self) -> list[NetworkStep]:
        """The steps of its own pipelines that run a network."""
        steps = steps_in(step for one in self.pipelines.values() for step in one.steps)
        return [step for step in steps if isinstance(step, NetworkStep)]

    @property
    def crops(self) -> list[ModelCrop]:
        return model_crops(self.networks)

    @torch.compiler.disable
    def forward(self, data: dict, training: bool = False) -> dict:
        batch, dtype = data['inputs'], self._dtype()
        if isinstance(batch, list | tuple) and batch and isinstance(batch[0], RawImage):
            batch = pack_images(batch)
        if isinstance(batch, PackedBatch):
            self._unnamed_is_expected, batch = True, batch.or_plain()
        if isinstance(batch, PackedBatch):
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                given = data.get('data_samples')
                job = self.last_job(batch, self._samples(batch, given), training)
                if isinstance(job, Job):
                    return self._run(job, given is not None, training, dtype)
                batch = job
        if not self._unnamed_is_expected:
            self._unnamed_is_expected = True
            log.warn(
                f'the preprocessor has pipelines {list(self.pipelines)}, but no batch so far has '
                'named one, so they have not run. To use one, end the dataset pipeline with '
                "dict(type='PackRawInputs', pipeline=NAME)."
            )
        require_no_placeholders(data.get('data_samples') or ())
        samples = [one for one in data.get('data_samples') or () if isinstance(one, DataSample)]
        lacking = [one for one in samples if self.check_labels or 'gt_score' not in one]
        result = super().forward({**data, 'inputs': batch}, training)
        for sample in lacking:
            if 'gt_score' in sample:  # stock's one-hot is int64, which its losses refuse
                sample.gt_score = sample.gt_score.float()
        return {**result, 'inputs': self._formatted(result['inputs'], dtype)}

    def job(self, batch: PackedBatch, samples: Sequence[Any], training: bool = False) -> Job:
        """Bring a batch to the device. One that has no random key gets it here."""
        key = batch.key or self._keys.for_batch(training)
        self.tally.update(batch.plan.tally)
        self.findings.note_masks(batch.plan.tally, self.seg_pad_val)
        kernels = select_kernels('cpu', _HOST) if batch.starts_on_host else self.new_kernels()
        return Job.of(batch, samples, self.pipelines, key, kernels, training)

    def job_after_host_steps(self, job: Job) -> Job | list[torch.Tensor]:
        """The job after its next ordinary transforms, or the images if they are not uint8."""
        run = HostRun(job.key, self.device, job.batch.room)
        result = job.through_host_steps(run)
        job.batch.note_finished(result)
        self.findings.note_times(run.seconds)
        if run.room is not None:
            run.room.use.update(hits=run.hits, images=run.lookups)
        if isinstance(result, PackedBatch):
            return self.job(result, job.facts.fields, job.facts.training)
        return result

    def new_kernels(self) -> Kernels:
        """An instance of its kernel set, for one batch."""
        return select_kernels(self.kernels, self.device)

    def _samples(self, batch: PackedBatch, given: Any) -> Sequence[Any]:
        samples = [DataSample() for _ in range(len(batch))] if given is None else given
        if len(samples) != len(batch):
            mend = "drop their inputs too: data_batch['inputs'] = inputs[rows]"
            if batch.unplanned or moving_keys(batch.sources.extras):
                mend = "have stock's batches, as this one is not finished: set gpuaug.offload=False"
            raise UsageError(
                f'The batch has {len(batch)} images and {len(samples)} data samples. A hook that '
                f'drops samples must {mend}.'
            )
        return samples

    def last_job(self, batch: PackedBatch, samples: Sequence[Any], training: bool = False) -> Any:
        """The job after all ordinary transforms, or the finished images if they are not uint8."""
        job: Any = self.job(batch, samples, training)
        while isinstance(job, Job) and job.has_host_steps:
            job = self.job_after_host_steps(job)
        if isinstance(job, Job) and isinstance(samples[0], MultiTaskDataSample):
            job.facts = job.facts._replace(fields=self.cast_data(samples))
        return job

    def _run(self, job: Job, has_samples: bool, training: bool, dtype: torch.dtype) -> dict:
        batch, samples = job.batch, job.facts.fields
        (plan, execution), targets = job.run(), job.facts.target_keys
        divisor = self.pad_size_divisor
        height, width = (-(-plan.sizes.max(axis=0) // divisor) * divisor).tolist()

        mix = augment = None
        labelled = 'gt_score' in samples[0] or (self.to_onehot and 'gt_label' in samples[0])
        if training and is_mixed(self.batch_augments, labelled, targets):
            rng = job.key.generator('mixing')
            mix, augment = draw_mix(
                self.batch_augments, rng, len(batch), (height, width), self.mix_per_image
            )
        fields, scores = self._labels(samples, mix, training)
        inputs = self._finish(execution, (height, width), mix, torch.float32 if augment else dtype)
        if augment is not None:
            with global_seed(job.key.number('batch augment'), self.device):
                inputs, scores = augment(inputs, scores)
            inputs = self._formatted(inputs, dtype)

        meta = {}
        if plan is not batch.plan:  # otherwise the worker has written it
            meta = metainfo(plan, job.sources)
            batch.note_finished(plan)
        if scores is not None:
            fields['gt_score'] = scores.unbind()
            meta['num_classes'] = [scores.shape[1]] * len(batch)
        if fields or meta:
            set_columns(samples, fields, meta)
        if any(job.sources.extras):
            self._set_targets(job, plan, (height, width), mix)
        return {'inputs': inputs, 'data_samples': samples if has_samples else None}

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

    def _finish(
        self, execution: Execution, size: tuple[int, int], mix: Mix | None, dtype: torch.dtype
    ) -> torch.Tensor:
        images = execution.images
        channels = max(images.channels, len(self._bias))
        if channels > images.channels:  # stock broadcasts a grey image over three means
            execution.images = replace(images, channels=3, strides=images.strides * (1, 1, 0))
        gain, bias = (np.broadcast_to(values, channels) for values in (self._gain, self._bias))
        op = Finish(size, gain, bias, self.pad_value, mix, dtype, self.channels_last)
        return execution.finish(op, reverse_channels=self.to_rgb)

    def _set_targets(self, job: Job, plan: Plan, size: tuple[int, int], mix: Mix | None) -> None:
        targets = move_targets(plan, job.sources, job.kernels, size, self.seg_pad_val)
        samples, claims, rows = job.facts.fields, job.batch.claims, list(range(len(targets)))
        if claims is not None:  # a hook may have moved the samples, or put its own targets on them
            claimed = claims.of(samples, len(targets))
            if mix is not None or job.batch.unplanned:
                require_unchanged(claimed, targets, any_order=not job.batch.unplanned)
            targets = [{key: targets[c.row][c.key] for key, c in one.items()} for one in claimed]
            rows = [next((c.row for c in one.values()), i) for i, one in enumerate(claimed)]
        if mix is not None:
            paste_targets(targets, mix)
        if claims is not None:
            claims.note_given(claimed, targets)
        for sample, found, row in zip(samples, targets, rows, strict=True):
            sample.set_data(found)
            extras = job.sources.extras[row]
            for key in MIRROR_KEYS if extras else ():  # to_source reads them
                if key in extras and key not in sample:  # type: ignore[operator]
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
