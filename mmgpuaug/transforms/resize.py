"""Resizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from ..errors import UsageError
from ..registry import new_transform
from ..structures import Interp, Pixel, Plan
from ..structures.geometry import is_smooth_pillow
from .base import TWINS, DeviceTransform, twin, unsupported_filter


class Scaling(DeviceTransform):
    """A transform that scales, with mmcv's ``interpolation`` and ``backend`` arguments."""

    interpolation: str
    backend: str

    @property
    def interp(self) -> Interp:
        return Interp.named(self.interpolation, self.backend)

    def obstacle(self) -> str | None:
        return unsupported_filter(self.interpolation, self.backend, resizing=True)

    def uniform_size(self, before: bool) -> bool:
        return True

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        return (
            None
            if weighs_by_opacity(pixel, self.interp) and type(self) in TWINS.values()
            else pixel
        )

    def _set_filter(self, interpolation: str, backend: str) -> None:
        """For transforms that have no stock version to fall back on."""
        self.interpolation, self.backend = interpolation, backend
        if self.obstacle():
            raise UsageError(
                f'{type(self).__name__}: {self.obstacle()}. Use nearest, bilinear, bicubic or '
                'lanczos, with cv2 or pillow; or area, with cv2.'
            )


def weighs_by_opacity(pixel: Pixel, interp: Interp) -> bool:
    """Pillow takes the last of two or four bytes for opacity, which our kernels do not."""
    return pixel.dtype == 'uint8' and pixel.channels in (2, 4) and bool(is_smooth_pillow(interp))


def width_height(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    """A checked ``(width, height)`` argument; one number stands for both."""
    pair = np.ravel([size, size] if np.ndim(size) == 0 else size)
    if len(pair) != 2 or pair.dtype.kind != 'i' or (pair < 1).any():
        raise UsageError(f'{name} must be one or two positive whole numbers, not {size!r}.')
    return int(pair[0]), int(pair[1])


def require_positive(step: DeviceTransform, size: Any, name: str = 'scale') -> None:
    """The Plan would make every image one pixel. Call it in ``plan``: a hook may edit the size."""
    if np.min(size) <= 0:
        message = f'{type(step).__name__}: the {name} {size} must be positive.'
        if name == 'scale':
            message += " To fix only the short edge, write dict(type='ResizeEdge', scale=256)."
        raise UsageError(message)


@twin
class Resize(Scaling, mmcv_stock.Resize):
    """Resize to ``scale``, a (width, height), or by ``scale_factor``.

    It takes the arguments of mmcv's ``Resize``.

    Example:
        >>> step = Resize(scale=(20, 10))
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (10, 20, 3)
    """

    random = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive(self, self.scale or self.scale_factor)

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.scale or self.scale_factor)
        sizes = plan.sizes[index]
        if self.scale:
            size = np.broadcast_to(self.scale[::-1], sizes.shape)
        else:
            size = (sizes * self.scale_factor[::-1] + 0.5).astype(np.int64)
        if self.keep_ratio:
            factor = np.minimum(size.max(1) / sizes.max(1), size.min(1) / sizes.min(1))
            size = (sizes * factor[:, None] + 0.5).astype(np.int64)
        plan.scale(index, size, self.interp, Interp.named('nearest', self.backend))

    def uniform_size(self, before: bool) -> bool:
        return before or bool(self.scale and not self.keep_ratio)

    def obstacle(self) -> str | None:
        return super().obstacle() if self.clip_object_border else 'the device always clips boxes'


@twin
class ResizeEdge(Scaling, stock.ResizeEdge):
    """Resize so that one ``edge`` has the length ``scale``, keeping the aspect ratio.

    It takes the arguments of mmpretrain's ``ResizeEdge``.

    Example:
        >>> step = ResizeEdge(scale=15)
        >>> step(dict(img=np.zeros((30, 40, 3), np.uint8)))['img'].shape
        (15, 20, 3)
    """

    random = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive(self, self.scale)

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        require_positive(self, self.scale)
        sizes = plan.sizes[index]
        height, width = sizes.T
        by_width = {'short': width < height, 'long': width > height}.get(
            self.edge, self.edge == 'width'
        )
        edge = np.where(by_width, width, height)
        plan.scale(index, (self.scale * sizes / edge[:, None]).astype(np.int64), self.interp)

    def uniform_size(self, before: bool) -> bool:
        return before


@new_transform
class RandomBatchResize(Scaling):
    """Resize all images of a batch to one size, drawn for the batch.

    Args:
        sizes: The ``(width, height)`` pairs, or sides, to draw from. By default it takes the size
            of one of the batch's own images.
        interpolation, backend: As in ``Resize``.

    Example:
        >>> step = dict(type='RandomBatchResize', sizes=[160, 192, (256, 224)])
    """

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

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if plan.batch_resizes is None:
            plan.batch_resizes = np.zeros(len(plan), dtype=np.int64)
        # Pipelines that share a batch share the draw, for like steps in the same turn.
        turn = int(plan.batch_resizes[index].max(initial=0))
        sizes = np.array(self.sizes) if self.sizes else plan.sizes[index if len(index) else [0]]
        size = sizes[plan.rng.integers(len(sizes))]
        if len(index):
            size = plan.batch_sizes.setdefault((turn, *np.ravel(self.sizes).tolist()), size)
        require_positive(self, size[::-1], 'size')
        plan.batch_resizes[index] = turn + 1
        plan.scale(index, size, self.interp)
