"""One size for all the images of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..lazy import LazyImage, current_run
from .base import OpStep, Scaling, op_step, require_positive, scaled, width_height

_TURNS = '_batch_resizes'  # how many of these steps a sample has had


@op_step
class RandomBatchResize(Scaling, OpStep):
    """Resize all images of a batch to one size, drawn for the batch.

    Args:
        sizes: The ``(width, height)`` pairs, or sides, to draw from. By default it takes the size
            of the first of the batch's images to reach it.
        interpolation, backend: As in ``Resize``.

    Example:
        >>> step = dict(type='RandomBatchResize', sizes=[160, 192, (256, 224)])
    """

    random = True

    def __init__(
        self,
        sizes: Sequence[int | Sequence[int]] | None = None,
        interpolation: str = 'bilinear',
        backend: str = 'cv2',
    ) -> None:
        if sizes is not None and (np.isscalar(sizes) or not len(sizes)):
            raise UsageError(f'RandomBatchResize: sizes must be a list of sizes, not {sizes!r}.')
        self.sizes = [width_height('RandomBatchResize: a size', s)[::-1] for s in sizes or ()]
        self._set_filter(interpolation, backend)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), 'sizes': [size[::-1] for size in self.sizes] or None}

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        # The steps of concatenated datasets must agree on a batch's size, so the draw is named
        # after the sizes. The turn is in its name too, so that two steps in a row draw apart.
        turn = results[_TURNS] = results.get(_TURNS, 0) + 1
        run, use = current_run(), f'batch size {turn} from {self.sizes}'
        if not self.sizes:
            size = run.shared.setdefault(use, image.size)
        else:
            number = np.random.randint(1 << 30) if run.key is None else run.key.number(use)
            size = self.sizes[number % len(self.sizes)]
        require_positive(self, size[::-1], 'size')
        return scaled(image, size, self.interp, results)
