"""The adapters of mmpretrain's pack steps, and the pack step of the explicit form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmpretrain.datasets.transforms import PackInputs, PackMultiTaskInputs

from ...compat import openmmlab
from ...files import unpackable
from ...lazy import Adapter, LazyImage, Run, adapter_for, current_run
from ...lazy.record import Outcome
from ...lazy.results import guarded, lift, put_down, taken_back
from ...lazy.together import saved_state
from ...loader.batch import Remainder
from ...loader.collating import ExplicitSample, Uncollated
from ...preprocessor.explicit import unfinished
from ...preprocessor.packing import as_inputs, extra_metainfo, tasks_of
from ...registry import new_transform
from ...targets import MIRROR_KEYS, MOVING_KEYS, TARGET_KEYS, Targets
from ..mmcv import adapts


class _Packing(Adapter):
    draws = needs_image = False
    packs, outcome = True, Outcome.PACKED

    def declines(self, image: LazyImage) -> str:
        return ''


@adapts(PackInputs, PackMultiTaskInputs)
class Pack(_Packing):
    """The data sample is stock's own, with what ``to_source`` needs."""

    def packs_targets(self) -> bool:
        return not set(self._packed_keys()).isdisjoint(MOVING_KEYS)

    def transform(self, results: dict) -> dict:
        if self.input_key != 'img' or 'img' not in results or self._reads_the_image():
            return super().transform(guarded(results))  # type: ignore[misc]
        lift(results, current_run(), carry=False)
        put_down(results)
        rest = dict(results)
        image = rest.pop('img')
        if type(rest.get('gt_label')) is int and 'gt_label' not in self._packed_keys():
            rest['gt_label'] = _label(rest['gt_label'])
        sample = super().transform(rest)['data_samples']  # type: ignore[misc]
        for holder in tasks_of(sample):
            openmmlab.set_metainfo(holder, extra_metainfo(results, holder))
        return {'inputs': as_inputs(image), 'data_samples': sample}

    def unfinished(self, results: dict, step: Any, recipe: Any, position: int) -> dict:
        """A sample for the preprocessor to take from ``position`` through the pack ``step``."""
        image = lift(results, Run(), carry=False)
        if image is None:
            raise unpackable(results, 'A network')
        rest, sample = unfinished(results, step)
        inputs = Uncollated(image, Remainder(recipe, position, rest), hash_pixels=True)
        return ExplicitSample(inputs=inputs, data_samples=sample)

    def _reads_the_image(self) -> bool:
        """A task's handler of the user's may."""
        handlers = vars(self).get('task_handlers')
        is_users = handlers is not None and not all(map(adapter_for, handlers.values()))
        return is_users or 'img' in self._packed_keys()

    def _packed_keys(self) -> Sequence[str]:
        if 'task_handlers' not in vars(self):
            return _keys_of(self)
        return [key for pack in self.task_handlers.values() for key in _keys_of(pack)]


def _label(number: int) -> torch.Tensor:
    """What stock makes of it with ``torch.LongTensor``, which takes five times as long."""
    return torch.from_numpy(np.array([number], np.int64))


def _keys_of(pack: Any) -> Sequence[str]:
    return (*getattr(pack, 'algorithm_keys', ()), *getattr(pack, 'meta_keys', ()))


@new_transform
class PackRawInputs(PackInputs):
    """Ends a worker pipeline: hands the image, as it is, to a pipeline of the preprocessor.

    Args:
        pipeline: A key of ``GpuDataPreprocessor(pipelines=...)``.
        algorithm_keys: As in ``PackInputs``. Masks, depth maps, boxes and keypoints among them
            follow the image. By default, those that the sample has.
        meta_keys: As in ``PackInputs``.
        digest: Whether to hash the image, which the box cache of a model-driven crop needs.
        fallback: Stock steps, ending in a pack step, for all but 8-bit grey and colour images.
        multi_task_fields, task_handlers: As in ``PackMultiTaskInputs``.
        keep_results: Send the whole results dict, which a ``RunInPreprocessor`` needs.

    Example:
        >>> step = dict(type='PackRawInputs', pipeline='train')
    """

    def __init__(
        self,
        pipeline: str,
        algorithm_keys: Sequence[str] | None = None,
        meta_keys: Sequence[str] = PackInputs.DEFAULT_META_KEYS,
        digest: bool = True,
        fallback: list | None = None,
        multi_task_fields: Sequence[str] | None = None,
        task_handlers: dict | None = None,
        keep_results: bool = False,
    ) -> None:
        super().__init__(
            'img', TARGET_KEYS if algorithm_keys is None else algorithm_keys, meta_keys
        )
        self.pipeline, self.digest, self.keep_results = pipeline, digest, keep_results
        self.fallback = Compose(fallback) if fallback else None
        self.tasks = None
        if multi_task_fields is not None:
            self.tasks = PackMultiTaskInputs(multi_task_fields, task_handlers=task_handlers or {})

    def transform(self, results: dict) -> dict:
        run, own = current_run(), dict(taken_back(results))
        image = lift(own, run, carry=False)
        if self.fallback is not None and not (image and image.pixel.is_plain):
            return self.fallback(guarded(own))
        if image is None:
            raise unpackable(results, 'PackRawInputs')
        put_down(own)
        pack = self.tasks or PackInputs('img', self.algorithm_keys, self.meta_keys)
        image, rest = own.pop('img'), None
        if self.keep_results:
            rest, sample = unfinished(own, pack)
        else:
            sample = self._checked(pack, own, image)
        state = None if run.seed is None else saved_state(run.seed)
        remainder = Remainder(self.pipeline, 0, rest, state)
        inputs = Uncollated(image, remainder, self.digest and run.hashes)
        return ExplicitSample(inputs=inputs, data_samples=sample)

    def _checked(self, pack: Any, results: dict, image: LazyImage) -> Any:
        """The data sample, with targets that can follow the image."""
        packed = {
            key: results[key]
            for key in TARGET_KEYS
            if key in results and key in self.algorithm_keys
        }
        if packed:
            named = {key: results.get(key) for key in ('img_path', 'sample_idx')}
            results = results | Targets.of(named | packed, image.size).values
        sample = pack(results)['data_samples']
        mirrors = {key: results[key] for key in MIRROR_KEYS if key in results}
        for holder in tasks_of(sample) if mirrors else ():
            openmmlab.set_metainfo(holder, mirrors)
        return sample

    def __repr__(self) -> str:
        return f'{type(self).__name__}(pipeline={self.pipeline!r})'


@adapts(PackRawInputs)
class _PackRaw(_Packing):
    """Its own code takes a lazy image. Before it, targets are treated as in stock."""
