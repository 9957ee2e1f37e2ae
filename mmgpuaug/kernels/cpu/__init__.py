"""The primitives as SIMD library calls (OpenCV, torch's uint8 resize), an image per thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ...structures import Colour, ColourKind, Fill, Filter, Finish, Images, Resample, Warp
from ..base import Kernels
from ..memory import host_buffer
from ..reference.local import patch
from . import colour, finish, geometry
from .threads import for_each


class CpuKernels(Kernels):
    """Runs on the host, on ``torch.get_num_threads()`` threads."""

    def empty(self, size: int) -> torch.Tensor:
        return host_buffer(size)

    def resample(self, source: Images, op: Resample, out: Images) -> None:
        for_each(
            geometry.resampler(source.window(op).arrays(), op, out.arrays()), range(len(source))
        )

    def warp(self, source: Images, op: Warp, out: Images) -> None:
        _each(geometry.warp, source, op, out, np.flatnonzero(op.active))

    def filter(self, source: Images, op: Filter, out: Images) -> None:
        _each(colour.box_filter, source, op, out, np.flatnonzero(op.active))

    def colour(self, images: Images, op: Colour) -> None:
        recolour = partial(colour.recolour, colour.tables_of(images, op))
        _each(recolour, images, op, images, np.flatnonzero(op.kind != ColourKind.NONE))

    def fill(self, images: Images, op: Fill) -> None:
        # On this thread alone: its many short NumPy calls are slower on two.
        index = np.flatnonzero(op.active)
        for i, image in zip(index.tolist(), images.take(index).arrays(), strict=True):
            top, left, height, width = op.box[i].tolist()
            image[top : top + height, left : left + width] = patch(op, i, images.channels)

    def finish(self, images: Images, op: Finish, out: torch.Tensor) -> None:
        finish.finish(images, op, out)


def _each(
    work: Callable[..., None], source: Images, op: object, out: Images, index: np.ndarray
) -> None:
    """Call ``work(image, op, i, out)`` for the images ``index``."""
    sources, outs = source.take(index).arrays(), out.take(index).arrays()
    for_each(lambda k: work(sources[k], op, int(index[k]), outs[k]), range(len(index)))
