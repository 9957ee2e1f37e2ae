"""mmsegmentation's twins and preprocessor. Importing this module imports mmseg."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmengine import fileio
from mmengine.registry import MODELS
from mmseg import models
from mmseg.datasets import transforms as stock
from mmseg.utils import stack_batch
from numpy import random

from ..errors import UsageError
from ..plan import Finish, Plan
from ..preprocessor import Norm, PlanPreprocessor
from ..preprocessor.barriers import Job
from ..transforms.colour import LEVELS
from .twins import (
    HOLDERS,
    PIXEL_FREE,
    SLICING,
    Packing,
    Resizing,
    Twin,
    is_bgr,
    traced_only,
    tracing_twin,
)

_EXACT_COUNT = 1 << 24  # OpenCV returns counts as float32
_TRIES = 10  # of a crop, for one in which no class is too large

SLICING.add(stock.RandomFlip)
PIXEL_FREE.update((stock.LoadDepthAnnotation, stock.GenerateEdge))
HOLDERS[stock.ResizeShortestEdge] = 'resize'


@tracing_twin
class LoadAnnotations(Twin, stock.LoadAnnotations):
    """mmseg's ``LoadAnnotations``. It renumbers all classes in one pass."""

    is_pixel_free = True

    @traced_only()
    def _load_seg_map(self, results: dict) -> None:
        if self.reduce_zero_label != results['reduce_zero_label']:  # its first sample, or an error
            super()._load_seg_map(results)
            return
        content = fileio.get(results['seg_map_path'], backend_args=self.backend_args)
        labels = mmcv.imfrombytes(content, 'unchanged', backend=self.imdecode_backend).squeeze()
        table = np.where(LEVELS % 255, LEVELS - 1, 255) if self.reduce_zero_label else LEVELS
        renumbered = table.astype(np.uint8)
        for old, new in (results.get('label_map') or {}).items():
            renumbered[table == old] = new
        labels = labels.astype(np.uint8, copy=False)
        results['gt_seg_map'] = cv2.LUT(labels, renumbered).reshape(labels.shape)
        results['seg_fields'].append('gt_seg_map')


@tracing_twin
class Resize(Resizing, stock.Resize):
    """mmseg's ``Resize``."""


@tracing_twin
class PackSegInputs(Packing, stock.PackSegInputs):
    """mmseg's ``PackSegInputs``."""


@tracing_twin
class RandomCrop(Twin, stock.RandomCrop):
    """mmseg's ``RandomCrop``. It counts a map's classes, where stock sorts its pixels."""

    @traced_only()
    def crop_bbox(self, results: dict) -> tuple:
        size, labels = np.array(self.crop_size), results.get('gt_seg_map')
        fits = np.prod(size) <= _EXACT_COUNT and getattr(labels, 'dtype', None) == np.uint8
        if self.cat_max_ratio >= 1 or not (fits and getattr(labels, 'ndim', 0) == 2):
            return super().crop_bbox(results)
        slack = np.maximum(results['img'].size - size, 0).tolist()
        for tried in range(_TRIES + 1):
            top, left = (random.randint(0, most + 1) for most in slack)
            box = top, top + self.crop_size[0], left, left + self.crop_size[1]
            if tried == _TRIES or self._is_mixed(self.crop(labels, box)):
                break
        return box

    def _is_mixed(self, labels: np.ndarray) -> bool:
        counts = cv2.calcHist([labels], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        counts = counts[(counts > 0) & (self.ignore_index != LEVELS)]
        return len(counts) > 1 and counts.max() / counts.sum() < self.cat_max_ratio


@tracing_twin
class PhotoMetricDistortion(Twin, stock.PhotoMetricDistortion):
    """mmseg's ``PhotoMetricDistortion``. Stock's own arithmetic makes its tables."""

    @traced_only(is_bgr)
    def transform(self, results: dict) -> dict:
        first, contrast_is_first = self.brightness(LEVELS), random.randint(2) == 1
        first, changes = self.contrast(first) if contrast_is_first else first, []
        if random.randint(2):
            gain = random.uniform(self.saturation_lower, self.saturation_upper)
            changes.append([LEVELS, self.convert(LEVELS, alpha=gain), LEVELS])
        if random.randint(2):
            turned = (np.arange(256) + random.randint(-self.hue_delta, self.hue_delta)) % 180
            changes.append([turned, LEVELS, LEVELS])
        last, image = LEVELS if contrast_is_first else self.contrast(LEVELS), results['img']
        image = image if first is LEVELS else image.noted(Plan.table, first[None])
        for tables in changes:  # stock goes back to BGR in between
            image = image.noted(Plan._hsv_tables, tables)
        results['img'] = image if last is LEVELS else image.noted(Plan.table, last[None])
        return results


@MODELS.register_module()
class GpuSegDataPreProcessor(PlanPreprocessor, models.SegDataPreProcessor):
    """``SegDataPreProcessor`` that also makes a traced batch's pixels, on the model's device.

    It takes that one's arguments, and ``kernels``, ``channels_last`` and ``output_dtype`` as
    ``GpuDataPreprocessor`` does.
    """

    takes_traces = True

    def __init__(
        self,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        *args: Any,
        seg_pad_val: int = 255,
        **kwargs: Any,
    ) -> None:
        super().__init__(mean, std, *args, seg_pad_val=seg_pad_val, **kwargs)
        self._norm = Norm.of(mean, std)

    def _run(self, job: Job, has_samples: bool, training: bool, dtype: torch.dtype) -> dict:
        samples = self.cast_data(job.facts.fields) if has_samples else None
        plan, execution = job.run()
        size = self._pad_samples(plan.sizes.tolist(), samples, training)
        augments = self.batch_augments if training else None
        written = torch.float32 if augments else dtype
        op = Finish(size, *self._norm, self.pad_val, None, written, self.channels_last)
        swaps = vars(self).get('channel_conversion') or vars(self).get('_channel_conversion')
        inputs = self._finish(execution, op, bool(swaps))  # the onedl fork has the second name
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


STOCK_PREPROCESSOR, PREPROCESSOR = models.SegDataPreProcessor, GpuSegDataPreProcessor
