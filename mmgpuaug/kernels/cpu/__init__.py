"""The primitives as SIMD library calls (OpenCV, torch's uint8 resize), on threads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ...plan import (
    Clahe,
    Colour,
    Fill,
    Filter,
    Finish,
    Images,
    Paste,
    Resample,
    Rescale,
    Tint,
    Warp,
)
from ..base import Kernels
from ..memory import host_buffer
from ..reference.local import patch
from . import colour, finish, geometry, intensity, warping
from .threads import for_each

_IMAGES_AT_A_TIME = 4


class CpuKernels(Kernels):
    """Runs on the host, on ``torch.get_num_threads()`` threads.

    Work is queued, and a thread then takes a few images through all of it. So their pixels stay in
    its cache, and no thread waits for another between two primitives.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._queue: list[tuple[Callable[[int], None], list[bool]]] = []

    def empty(self, size: int) -> torch.Tensor:
        return host_buffer(size)

    def flush(self) -> None:
        queue, self._queue = self._queue, []
        n = len(queue[0][1]) if queue else 0
        group = max(min(_IMAGES_AT_A_TIME, n // (4 * torch.get_num_threads())), 1)

        def work(start: int) -> None:
            for step, active in queue:
                for i in range(start, min(start + group, n)):
                    if active[i]:
                        step(i)

        for_each(work, range(0, n, group))

    def resample(self, source: Images, op: Resample, out: Images) -> None:
        if geometry.can_gather(source, op):
            self.flush()
            geometry.gather(source.window(op), op, out)
            return
        step = geometry.resampler(source.window(op).arrays(), op, out.arrays())
        self._enqueue(step, [True] * len(source))

    def warp(self, source: Images, op: Warp, out: Images) -> None:
        self._add(warping.warp, source, op, out, op.active)

    def paste(self, source: Images, op: Paste, out: Images) -> None:
        self.flush()  # a piece may be any image
        pieces, outs = source.arrays(), out.arrays()
        self._enqueue(lambda i: geometry.paste(pieces, op, i, outs[i]), [True] * len(out))

    def tint(self, source: Images, op: Tint, out: Images) -> None:
        self._add(colour.tint, source, op, out, np.ones(len(out), dtype=bool))

    def filter(self, source: Images, op: Filter, out: Images) -> None:
        self._add(colour.box_filter, source, op, out, op.active)

    def colour(self, images: Images, op: Colour) -> None:
        self._add(colour.recolour, images, op, images, op.kind > 0)

    def rescale(self, source: Images, op: Rescale, out: Images) -> None:
        self._add(intensity.rescale, source, op, out, np.ones_like(op.active))

    def clahe(self, images: Images, op: Clahe) -> None:
        self._add(intensity.clahe, images, op, images, op.active)

    def fill(self, images: Images, op: Fill) -> None:
        self._add(_paint, images, op, images, op.active)

    def finish(self, images: Images, op: Finish, out: torch.Tensor) -> None:
        self.flush()  # an image's partner may be any other
        finish.finish(images, op, out)

    def _add(
        self, work: Callable[..., None], source: Images, op: object, out: Images, active: np.ndarray
    ) -> None:
        """Queue ``work(image, op, i, out)`` for the ``active`` images."""
        index = np.flatnonzero(active)
        pairs = zip(source.take(index).arrays(), out.take(index).arrays(), strict=True)
        views = dict(zip(index.tolist(), pairs, strict=True))
        self._enqueue(lambda i: work(views[i][0], op, i, views[i][1]), active.tolist())

    def _enqueue(self, step: Callable[[int], None], active: list[bool]) -> None:
        if self._queue and len(self._queue[0][1]) != len(active):  # these are views of those images
            self.flush()
        self._queue.append((step, active))


def _paint(_: np.ndarray, op: Fill, i: int, out: np.ndarray) -> None:
    top, left, height, width = op.box[i].tolist()
    out[top : top + height, left : left + width] = patch(op, i, out.shape[2])
