"""What all our preprocessors add to a stock one: they run a batch's plan, and normalise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from mmpretrain.structures import DataSample, MultiTaskDataSample
from torch.utils.data import default_collate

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
from ..structures import Finish, Mix, Pixel, Plan
from ..targets import metainfo, move_targets, moving_keys
from ..targets.kinds import MIRROR_KEYS
from .barriers import Job
from .findings import Findings
from .mixing import paste_targets

_HOST = torch.device('cpu')
OUTPUT_DTYPES = ('float32', 'float16', 'bfloat16', 'autocast')


class Norm(NamedTuple):
    """A mean and std as ``pixel * gain + bias``. Stock's buffers could be read only with a wait."""

    gain: tuple[float, ...]
    bias: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> Norm:
        gain = np.ones(1) if mean is None or std is None else 1 / np.ravel(std)
        bias = np.zeros(1) if mean is None else -np.ravel(mean) * gain
        return cls(tuple(gain.tolist()), tuple(bias.tolist()))


class PlanPreprocessor(BaseDataPreprocessor):
    """Comes before a stock preprocessor among the bases. Subclasses write :meth:`_run`.

    See ``GpuDataPreprocessor`` for the arguments.

    Attributes:
        takes_traces: Whether its batches come from mmseg's or mmdet's steps.
    """

    takes_traces = False

    def __init__(
        self,
        *stock_args: Any,
        pipelines: Mapping[str, Sequence[Any]] | None = None,
        kernels: str = 'auto',
        channels_last: bool = False,
        output_dtype: str = 'float32',
        seg_pad_val: int = 255,
        **stock_kwargs: Any,
    ) -> None:
        super().__init__(*stock_args, **stock_kwargs)
        require_choice('kernels', kernels, KERNEL_SETS)
        require_choice('output_dtype', output_dtype, OUTPUT_DTYPES)
        if not isinstance(pipelines or {}, Mapping):
            raise UsageError(
                'pipelines must name its lists of steps: dict(train=[...], test=[...]).'
            )
        self.kernels, self.seg_pad_val = kernels, seg_pad_val
        self.channels_last, self.output_dtype = channels_last, output_dtype
        self.pipelines = {
            name: DevicePipeline(name, steps) for name, steps in (pipelines or {}).items()
        }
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
                batch = self._collated(job)
        if not self._unnamed_is_expected:
            self._unnamed_is_expected = True
            log.warn(
                f'the preprocessor has pipelines {list(self.pipelines)}, but no batch so far has '
                'named one, so they have not run. To use one, end the dataset pipeline with '
                "dict(type='PackRawInputs', pipeline=NAME)."
            )
        require_no_placeholders(data.get('data_samples') or ())
        return self._as_stock({**data, 'inputs': batch}, training, dtype)

    def job(self, batch: PackedBatch, samples: Sequence[Any], training: bool = False) -> Job:
        """Bring a batch to the device. One that has no random key gets it here."""
        key = batch.key or self._keys.for_batch(training)
        self.tally.update(batch.plan.tally)
        self.findings.note_masks(batch.plan.tally, self.seg_pad_val)
        kernels = (
            partial(select_kernels, 'cpu', _HOST) if batch.starts_on_host else self.new_kernels
        )
        return Job.of(batch, samples, self.pipelines, key, kernels, training)

    def job_after_host_steps(self, job: Job) -> Job | list[torch.Tensor]:
        """The job after its next ordinary transforms, or else each sample's finished input."""
        run = HostRun(job.key, self.device, job.batch.room)
        result = job.through_host_steps(run)
        job.batch.note_finished(result)
        self.findings.note_times(run.seconds)
        if run.room is not None:
            run.room.use.update(hits=run.hits, images=run.lookups)
        if isinstance(result, PackedBatch):
            return self.job(result, job.facts.fields, job.facts.training)
        return result

    def new_kernels(self, deep: bool = False) -> Kernels:
        """An instance of its kernel set, for one batch."""
        return select_kernels(self.kernels, self.device, deep)

    def _samples(self, batch: PackedBatch, given: Any) -> Sequence[Any]:
        count = len(batch.plan)
        samples = [DataSample() for _ in range(count)] if given is None else given
        if len(samples) != count:
            mend = "drop their inputs too: data_batch['inputs'] = inputs[rows]"
            if batch.unplanned or moving_keys(batch.sources.extras):
                mend = "have stock's batches, as this one is not finished: set gpuaug.offload=False"
            raise UsageError(
                f'The batch has {count} images and {len(samples)} data samples. A hook that '
                f'drops samples must {mend}.'
            )
        return samples

    def last_job(self, batch: PackedBatch, samples: Sequence[Any], training: bool = False) -> Any:
        """The job after all ordinary transforms, or else each sample's finished input."""
        job: Any = self.job(batch, samples, training)
        while isinstance(job, Job) and job.has_host_steps:
            job = self.job_after_host_steps(job)
        if isinstance(job, Job) and isinstance(samples[0], MultiTaskDataSample):
            job.facts = job.facts._replace(fields=self.cast_data(samples))
        return job

    def _run(self, job: Job, has_samples: bool, training: bool, dtype: torch.dtype) -> dict:
        """The result of ``forward``, for a batch that has no ordinary transform left."""
        raise NotImplementedError

    def _as_stock(self, data: dict, training: bool, dtype: torch.dtype) -> dict:
        """The result of ``forward``, for a batch of tensors."""
        result = super().forward(data, training)
        return {**result, 'inputs': self._formatted(result['inputs'], dtype)}

    def _collated(self, inputs: list) -> Any:
        """What stock's ``forward`` is to get of each sample's finished input."""
        return default_collate(inputs) if isinstance(inputs[0], list) else inputs

    def _finish(self, execution: Execution, op: Finish, to_rgb: bool) -> torch.Tensor:
        """Run ``op``, whose gain and bias are a Norm's."""
        images, given = execution.images, len(op.bias)
        if images.channels == 1 < given:  # stock broadcasts a grey image over the means
            pixel = Pixel(images.pixel.dtype, given)
            execution.images = replace(images, pixel=pixel, strides=images.strides * (1, 1, 0))
        elif given not in (1, images.channels):
            masks = ", MaskBySeg's among them" * bool(images.pixel.masks)
            raise UsageError(
                f'data_preprocessor has a mean and std for {given} channels, and the images have '
                f'{images.channels}{masks}. Give one value, or one for each channel.'
            )
        channels = execution.images.channels
        if to_rgb and images.pixel.masks and channels != 3:
            log.warn_once(
                f"to_rgb has no effect on {channels} channels, as in stock. With MaskBySeg's, the "
                'model gets B, G, R and the mask, so give mean and std in that order.'
            )
        op.gain, op.bias = np.broadcast_to(op.gain, channels), np.broadcast_to(op.bias, channels)
        return execution.finish(op, reverse_channels=to_rgb)

    def _finish_as_mmengine(self, execution: Execution, op: Finish) -> torch.Tensor:
        """For an ``ImgDataPreprocessor``, which turns to RGB by picking channels 2, 1 and 0."""
        to_rgb = compat.converts_channels(self)
        if to_rgb and execution.images.channels > 3:
            execution.images = execution.images.first_channels(3)
        return self._finish(execution, op, to_rgb)

    def _note_plan(self, job: Job, plan: Plan) -> None:
        """Tell the samples and the hooks of the steps that the workers have not planned."""
        if plan is not job.batch.plan:
            set_columns(job.facts.fields, {}, metainfo(plan, job.sources))
            job.batch.note_finished(plan)

    def _set_targets(
        self, job: Job, plan: Plan, size: tuple[int, int] | None, mix: Mix | None
    ) -> None:
        if not any(job.sources.extras):
            return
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

    def _formatted(self, inputs: Any, dtype: torch.dtype) -> Any:
        if isinstance(inputs, list):
            return [self._formatted(view, dtype) for view in inputs]
        last = self.channels_last and inputs.ndim == 4
        return (
            inputs.to(dtype).contiguous(memory_format=torch.channels_last)
            if last
            else inputs.to(dtype)
        )
