"""The Plan that a transform is handed: it also knows the batch that it is for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ..errors import UsageError
from ..kernels import Execution, Kernels
from ..loading.extras import PLANE_KEYS, SHAPE_KEYS, describe
from ..structures import Interp, PackedBatch, Plan, Resample

T = TypeVar('T')
_DIRECTIONS = (None, 'horizontal', 'vertical', 'diagonal')


class BatchPlan(Plan):
    """A Plan for one staged batch.

    Attributes:
        history: The steps that the current branch has been through, or None after a random one.
        flips: For each image, RandomFlip's net flip: bit 0 is horizontal and bit 1 vertical. None
            until a RandomFlip has run.
        common_size: What RandomBatchResize has drawn for the batch.
        label_swaps: Images whose segmentation labels change places, and the pairs that do.
        target_keys: The kinds of mask and shape that the batch has.
    """

    def __init__(
        self, batch: PackedBatch, samples: Sequence[Any], kernels: Kernels, rng: np.random.Generator
    ) -> None:
        super().__init__(batch.images.sizes, batch.images.channels, rng)
        self.batch, self.samples = batch, samples
        self.execution = Execution(kernels, batch.images)
        self.history: tuple | None = ()
        self.flips: np.ndarray | None = None
        self.common_size: np.ndarray | None = None
        self.label_swaps: list[tuple[np.ndarray, Sequence[Sequence[int]]]] = []
        present = {key for extras in batch.extras if extras for key in extras}
        self.target_keys = [key for key in PLANE_KEYS + SHAPE_KEYS if key in present]

    def apply(self, steps: Iterable[Any], index: np.ndarray) -> None:
        """Plan ``steps``, in order, for the images ``index``."""
        for step in steps:
            step.plan(self, index)
            known = self.history
            self.history = None if step.random or known is None else (*known, step)

    def branches(self, alternatives: Iterable[T]) -> Iterator[T]:
        history = self.history
        for alternative in super().branches(alternatives):
            self.history = history
            yield alternative

    def describe(self, i: int) -> str:
        """Names image ``i`` in a message."""
        return describe(self.samples[i])

    def values(self, key: str, index: np.ndarray, width: int = 1) -> np.ndarray:
        """(n, width) the numbers that the samples ``index`` hold under ``key``."""
        values = np.empty((len(index), width))
        for row, i in zip(values, index.tolist(), strict=True):
            value = self.samples[i].get(key)
            try:
                row[:] = np.asarray(value, dtype=np.float64).reshape(width)
            except (TypeError, ValueError):
                row[:] = np.nan
            if not np.isfinite(row).all():
                raise UsageError(
                    f'from_key={key!r} needs {width} finite number(s), but {self.describe(i)} has '
                    f"{value!r}. The dataset must give the key, and the pack step's meta_keys must "
                    'list it.'
                )
        return values

    def run(self) -> Execution:
        """Queue the stages that have not run yet."""
        pending, self.done = self.stages[self.done :], len(self.stages)
        return self.execution.run(pending)

    def settle(self) -> None:
        """Run what has been planned, unless :meth:`look` can do it in its own resample."""
        pending = self.stages[self.done :]
        if len(pending) != 1 or not isinstance(pending[0], Resample) or not _is_view(pending[0]):
            self.run().result()

    def look(self, index: np.ndarray, size: Sequence[int], interp: Interp) -> Execution:
        """After :meth:`settle`, the images ``index`` as planned so far, scaled to ``size``."""
        op = self.stages[-1] if self.done < len(self.stages) else Resample(self.sizes)
        assert isinstance(op, Resample)
        op = op.take(index)
        op.scale(slice(None), np.asarray(size), interp)
        kernels = self.execution.kernels  # a new instance: a failed look must leave nothing queued
        return Execution(type(kernels)(kernels.device), self.execution.images.take(index)).run([op])

    def metainfo(self) -> dict[str, list]:
        """For each key that a sample's metainfo gets, the value of every image."""
        matrices, factors = self.matrices(), self.scale_factors[:, ::-1].copy()
        sources = _pairs(self.batch.images.sizes)
        flips = None if self.flips is None else self.flips.copy()
        for i, extras in enumerate(self.batch.extras):
            if extras:  # what steps in the worker have done comes first
                matrices[i] = matrices[i] @ extras.get('homography_matrix', np.eye(3))
                factors[i] *= np.ravel(extras.get('scale_factor', 1))[:2]
                sources[i] = extras.get('source_shape', sources[i])
                if flips is not None:
                    flips[i] ^= _DIRECTIONS.index(extras.get('flip_direction'))
        meta: dict[str, list] = dict(
            img_shape=_pairs(self.sizes),
            source_shape=sources,
            scale_factor=_pairs(factors),
            homography_matrix=list(matrices),
        )
        if flips is not None:
            meta['flip'] = (flips > 0).tolist()
            meta['flip_direction'] = [_DIRECTIONS[code] for code in flips.tolist()]
        return meta


def _pairs(array: np.ndarray) -> list[tuple]:
    return list(zip(*array.T.tolist(), strict=True))


def _is_view(op: Resample) -> bool:
    """Whether ``op`` only crops, flips and turns, so that a scaling can still join it."""
    return bool(((op.scaled == op.length) & (op.low <= 0) & (op.high >= op.size)).all())
