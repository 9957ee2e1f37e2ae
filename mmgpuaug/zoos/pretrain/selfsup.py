"""The preprocessors of mmpretrain's self-supervised models."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS
from mmpretrain.models.utils import SelfSupDataPreprocessor, TwoNormDataPreprocessor
from torch.utils.data import default_collate

from ...compat import pytorch
from ...errors import UsageError
from ...kernels import Execution
from ...plan import Finish
from ...preprocessor import Made, Norm, PlanPreprocessor
from ...preprocessor.columns import on_device
from ...preprocessor.targets import packed_keys


class _ViewsPreprocessor(PlanPreprocessor):
    """Like stock's, it gives a tensor or a list with one for each view, and pads to no divisor."""

    def _norms(self, views: int) -> list[Norm]:
        """That of each view that the model gets. ``views`` is 0 for a batch of plain images."""
        raise NotImplementedError

    def _collated(self, inputs: list) -> Any:
        return default_collate(inputs)

    def _run(self, made: Made, training: bool, dtype: torch.dtype) -> dict:
        views, samples = made.batch.plan.views, made.samples
        count = len(made.sizes) // (views or 1)
        inputs = self._views(made.execution, count, self._norms(views), dtype)
        if samples is not None and packed_keys(samples):
            self._set_targets(made, made.sizes.max(axis=0).tolist())
        if samples is not None:
            samples = on_device(samples, self.device) or self.cast_data(samples)
        return {'inputs': inputs if views else inputs[0], 'data_samples': samples}

    def _views(
        self, execution: Execution, n: int, norms: list[Norm], dtype: torch.dtype
    ) -> list[torch.Tensor]:
        """Views of one size and normalisation are finished together."""
        images = execution.images
        sizes, groups = images.sizes.reshape(-1, n, 2).max(axis=1).tolist(), defaultdict(list)
        for view, norm in enumerate(norms):
            groups[tuple(sizes[view]), norm].append(view)
        inputs: dict[int, torch.Tensor] = {}
        for (size, norm), views in groups.items():
            rows = (n * np.array(views)[:, None] + np.arange(n)).ravel()
            op = Finish(size, *norm, dtype=dtype, channels_last=self.channels_last)
            both = self._finish_as_mmengine(Execution(execution.kernels, images.take(rows)), op)
            # Autograd must not take an edit of one view for an edit of the others.
            inputs.update(zip(views, pytorch.split_untracked(both, [n] * len(views)), strict=True))
        return [inputs[view] for view in range(len(norms))]


@MODELS.register_module()
class GpuSelfSupDataPreprocessor(_ViewsPreprocessor, SelfSupDataPreprocessor):
    """``SelfSupDataPreprocessor`` that also runs pipelines of transforms, on the model's device.

    It takes that one's arguments, and ``pipelines``, ``kernels``, ``channels_last``,
    ``output_dtype`` and ``seg_pad_val`` as ``GpuDataPreprocessor`` does.

    Example:
        >>> steps = [dict(type='RandomResizedCrop', scale=96)]
        >>> views = dict(type='MultiView', num_views=2, transforms=[steps])
        >>> preprocessor = GpuSelfSupDataPreprocessor(pipelines=dict(train=[views]))
    """

    def _norms(self, views: int) -> list[Norm]:
        return [self._norm()] * max(views, 1)


@MODELS.register_module()
class GpuTwoNormDataPreprocessor(_ViewsPreprocessor, TwoNormDataPreprocessor):
    """``TwoNormDataPreprocessor``, with what ``GpuSelfSupDataPreprocessor`` adds.

    Example:
        >>> preprocessor = GpuTwoNormDataPreprocessor([0] * 3, [255] * 3, [128] * 3, [128] * 3)
    """

    def _norms(self, views: int) -> list[Norm]:
        two = hasattr(self, 'mean')
        if not views or (views < 2 and two):
            raise UsageError(
                'TwoNormDataPreprocessor needs two views of each image. Give the two-picture crop '
                'a second_size, or use MultiView.'
            )
        return [self._norm(), self._norm('second_')] if two else [self._norm()] * views
