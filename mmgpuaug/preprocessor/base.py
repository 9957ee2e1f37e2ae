"""What all our preprocessors add to a stock one: they run a batch's plan, and normalise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from mmpretrain.structures import DataSample
from torch.utils.data import default_collate

from .. import log
from ..bindings import BuiltSteps
from ..compat import openmmlab, pytorch
from ..compat.functions import is_replaced
from ..errors import UsageError, require_choice
from ..kernels import KERNEL_SETS, Execution, Kernels, select_kernels
from ..lazy import PausingStep, Run, steps_in
from ..loader import Batch, Keys, PackedBatch
from ..loader.collating import Uncollated, pack_uncollated, unequal_sizes
from ..networks import ModelCrop, NetworkStep, model_crops
from ..plan import Finish, Key, Mix, Pixel
from . import explicit, targets
from .building import build_pipeline
from .findings import Findings
from .mixing import paste_targets
from .moment import moment

OUTPUT_DTYPES = ('float32', 'float16', 'bfloat16', 'autocast')


class Norm(NamedTuple):
    """A mean and std as ``pixel * gain + bias``."""

    gain: tuple[float, ...]
    bias: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> Norm:
        gain = np.ones(1) if mean is None or std is None else 1 / np.ravel(std)
        bias = np.zeros(1) if mean is None else -np.ravel(mean) * gain
        return cls(tuple(gain.tolist()), tuple(bias.tolist()))


class Made(NamedTuple):
    """A batch whose plan is queued on the device.

    Attributes:
        samples: Its data samples. None if it came without any.
    """

    batch: PackedBatch
    execution: Execution
    samples: Any
    key: Key

    @property
    def sizes(self) -> np.ndarray:
        return self.batch.plan.sizes


class PlanPreprocessor(BaseDataPreprocessor):
    """Comes before a stock preprocessor among the bases. Subclasses write :meth:`_run`.

    See ``GpuDataPreprocessor`` for the arguments.
    """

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
            name: build_pipeline(name, steps) for name, steps in (pipelines or {}).items()
        }
        self._keys, self._unnamed_is_expected = Keys(partial(moment, 'train')), not self.pipelines
        self._read_norms: dict[str, tuple[list, list, Norm]] = {}
        self.findings, built = Findings(), BuiltSteps()
        for step in self._steps():
            if isinstance(step, NetworkStep):
                step.load()
            elif isinstance(step, PausingStep):
                step.prepare('', 0, built)

    @property
    def pausing_steps(self) -> list[PausingStep]:
        return [step for step in self._steps() if isinstance(step, PausingStep)]

    @property
    def networks(self) -> list[NetworkStep]:
        """The steps of its own pipelines that run a network."""
        return [step for step in self._steps() if isinstance(step, NetworkStep)]

    @property
    def crops(self) -> list[ModelCrop]:
        return model_crops(self.networks)

    @torch.compiler.disable
    def forward(self, data: dict, training: bool = False) -> dict:
        key, dtype = getattr(data, 'key', None), self._dtype()
        is_ours = isinstance(data, Batch)
        data = data.on_device(self.device) if isinstance(data, Batch) else data
        batch, samples = data['inputs'], data.get('data_samples')
        if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Uncollated):
            batch = pack_uncollated(batch, listed=True)
        if isinstance(batch, PackedBatch) and batch.made is not None:
            batch = batch.made
        self._unnamed_is_expected |= is_ours or isinstance(batch, PackedBatch)
        if isinstance(batch, PackedBatch):
            key = key or self._keys.for_batch(training)
        if isinstance(batch, PackedBatch) and batch.remainders:
            own = batch.resume  # our loader's keeps its record, and has its image cache
            batch = own(batch) if own else self.resume(samples, key, batch, training)
        if is_replaced(super().forward):  # then only that knows what is to be done
            if isinstance(batch, PackedBatch):
                batch = batch.tensors(batch.execute(self.new_kernels))
        elif is_ours and not isinstance(batch, PackedBatch):
            batch, key = self._repacked(batch, samples), key or self._keys.for_batch(training)
        if isinstance(batch, PackedBatch):
            self._require_one_each(batch, samples)
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                made = Made(batch, batch.execute(self.new_kernels), samples, key or Key())
                return self._run(made, training, dtype)
        if not self._unnamed_is_expected:
            self._unnamed_is_expected = True
            log.warn(
                f'the preprocessor has pipelines {list(self.pipelines)}, but no batch so far has '
                'named one, so they have not run. To use one, end the dataset pipeline with '
                "dict(type='PackRawInputs', pipeline=NAME)."
            )
        return self._as_stock({**data, 'inputs': batch}, training, dtype)

    def resume(
        self,
        samples: Any,
        key: Key | None,
        batch: PackedBatch,
        training: bool,
        run: Run | None = None,
    ) -> Any:
        """In the explicit form: the batch after its pipeline's steps. They run once."""
        if batch.resumed is None:
            self._require_one_each(batch, samples)
            samples = [DataSample() for _ in batch.stubs] if samples is None else samples
            settings = dict(
                new_kernels=self.new_kernels, training=training, ignore=self.seg_pad_val
            )
            key = key or self._keys.for_batch(training)
            run = replace(run or Run(), key=key, resumed=True, **settings)  # type: ignore[arg-type]
            found = explicit.resumed(batch, samples, self.pipelines, run)
            batch.resumed = found if isinstance(found, PackedBatch) else self._collated(found)
            if isinstance(found, PackedBatch) and not (found.listed or found.plan.views):
                run.warnings.add(unequal_sizes(found.plan.sizes))
            self.findings.warn_once_each(run.warnings)
        return batch.resumed

    def new_kernels(self, deep: bool = False) -> Kernels:
        """An instance of its kernel set, for one batch."""
        return select_kernels(self.kernels, self.device, deep)

    def _norm(self, prefix: str = '') -> Norm:
        """That of stock's buffers, which a hook may set. Reading them waits for the device."""
        buffers: list = [getattr(self, prefix + name, None) for name in ('mean', 'std')]
        if not all(map(torch.is_tensor, buffers)):
            return Norm.of(None, None)
        state = [(id(one), pytorch.write_count(one)) for one in buffers]
        if prefix not in self._read_norms or self._read_norms[prefix][0] != state:
            norm = Norm.of(*(one.flatten().tolist() for one in buffers))
            self._read_norms[prefix] = state, buffers, norm  # no other tensor must get their ids
        return self._read_norms[prefix][2]

    def _steps(self) -> list[Any]:
        return list(steps_in(step for steps in self.pipelines.values() for step in steps))

    def _require_one_each(self, batch: PackedBatch, samples: Any) -> None:
        count = len(batch.plan) // (batch.plan.views or 1)
        if samples is not None and len(samples) != count:
            raise UsageError(
                f'The batch has {count} images and {len(samples)} data samples. A hook that drops '
                "samples must drop their inputs too: data_batch['inputs'] = inputs[rows]."
            )

    def _run(self, made: Made, training: bool, dtype: torch.dtype) -> dict:
        """The result of ``forward``, for a batch whose pixels have waited."""
        raise NotImplementedError

    def _repacked(self, inputs: Any, samples: Any) -> Any:
        """For our loader's batch whose pixels are made: a PackedBatch, if :meth:`_run` must."""
        return inputs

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
        to_rgb = openmmlab.converts_channels(self)
        if to_rgb and execution.images.channels > 3:
            execution.images = execution.images.first_channels(3)
        return self._finish(execution, op, to_rgb)

    def _set_targets(self, made: Made, size: Sequence[int], mix: Mix | None = None) -> None:
        """Put masks, boxes and keypoints on the device, with maps padded to the batch's size."""
        samples = made.samples
        self.findings.note_masks(samples, self.seg_pad_val)
        found = targets.on_device(samples, made.sizes, size, self.seg_pad_val, self.device)
        if mix is not None:
            paste_targets(found, mix)
        for sample, own in zip(samples, found, strict=True):
            sample.set_data(own)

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
