"""Runs the stages of a Plan on a kernel set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..structures import (
    Blank,
    Call,
    Colour,
    Fill,
    Filter,
    Finish,
    Images,
    Interp,
    Narrow,
    Plan,
    Resample,
    Shortcut,
    Stage,
    Warp,
)
from .base import Kernels
from .blank import blank
from .memory import upload


class Execution:
    """A batch on its way through the stages. The images that it starts with are never written.

    Args:
        done: How many stages of their Plan the images have been through.
        shortcut: If the images are not the whole sources, what they are.
    """

    def __init__(
        self, kernels: Kernels, images: Images, done: int = 0, shortcut: Shortcut | None = None
    ) -> None:
        self.kernels = kernels
        self.images = images
        self.done, self._shortcut = done, shortcut

    def follow(self, plan: Plan, stop: int | None = None) -> Execution:
        """Queue the stages of ``plan`` that have not run, up to ``stop``. It draws nothing."""
        stages = plan.stages[self.done : stop]
        left = [self._left_of(op, position) for position, op in enumerate(stages, self.done)]
        self.done += len(stages)
        return self.run([op for op in left if op is not None])

    def preview(
        self, plan: Plan, index: np.ndarray, size: Sequence[int], interp: Interp
    ) -> Execution:
        """The images ``index`` as a sealed ``plan`` leaves them, scaled to ``size``."""
        images = self.follow(plan, plan.sealed).result().take(index)
        op: Stage | None = Resample(plan.sizes)
        if plan.sealed < len(plan.stages):
            op = self._left_of(plan.stages[-1], plan.sealed)
        assert isinstance(op, Resample)
        op = op.take(index)
        op.scale(slice(None), np.asarray(size), interp)
        # New kernels: a preview that fails must leave nothing queued on the batch's own.
        return Execution(type(self.kernels)(self.kernels.device), images).run([op])

    def stacked(self, plan: Plan, index: np.ndarray) -> torch.Tensor:
        """Run and close all of ``plan``. Returns the images ``index``, which have one size."""
        plan.sealed = len(plan.stages)
        images = self.follow(plan).images
        if (images.sizes == images.sizes[0]).all():
            return self.dense().index_select(0, upload(index.astype(np.int64), self.kernels.device))
        return torch.stack([self.result().tensor(i) for i in index.tolist()])

    def run(self, stages: Sequence[Stage]) -> Execution:
        """Queue ``stages``; :meth:`finish`, :meth:`dense` and :meth:`result` issue them."""
        for position, op in enumerate(stages):
            if isinstance(op, Resample):
                self._resample(op, _needs_spare(stages[position + 1 :]))
            elif isinstance(op, Narrow):
                self.images = replace(self.images, channels=1, writable=False, spare=None)
            elif isinstance(op, Call):
                self._call(op)
            else:
                spare = _needs_spare(stages[position:])
                if not self.images.writable or (spare and self.images.spare is None):
                    self._resample(Resample(self.images.sizes), spare)
                self._change(op)
        return self

    def result(self) -> Images:
        self.kernels.flush()
        return self.images

    def dense(self) -> torch.Tensor:
        """A view, N x H x W x C, of images that have one size."""
        images, lengths = self.images, self.images.sizes.prod(axis=1) * self.images.channels
        if not images.writable or (images.offsets != lengths.cumsum() - lengths).any():
            self._resample(Resample(images.sizes), spare=False)
        images = self.result()
        shape = (len(images), *images.sizes[0].tolist(), images.channels)
        return images.data[: int(lengths.sum())].view(shape)

    def finish(self, op: Finish, reverse_channels: bool = False) -> torch.Tensor:
        """The model's input, N x C x H x W, in memory of its own."""
        images = self.images.channels_reversed() if reverse_channels else self.images
        n, channels, (height, width) = len(images), images.channels, op.size
        out = self.kernels.empty(n * channels * height * width * op.dtype.itemsize).view(op.dtype)
        if op.channels_last:
            out = out.view(n, height, width, channels).permute(0, 3, 1, 2)
        else:
            out = out.view(n, channels, height, width)
        self.kernels.finish(images, op, out)
        self.kernels.flush()
        return out

    def _left_of(self, op: Stage, position: int) -> Stage | None:
        return op if self._shortcut is None else self._shortcut.adapt(op, position)

    def _resample(self, op: Resample, spare: bool) -> None:
        out = self.kernels.allocate(op.size, self.images.channels, spare)
        self.kernels.resample(self.images, op, out)
        self.images = out

    def _change(self, op: Stage) -> None:
        if isinstance(op, Colour):
            self.kernels.colour(self.images, op)
        elif isinstance(op, Fill):
            self.kernels.fill(self.images, op)
        elif isinstance(op, Blank):
            blank(self.result(), op)
        elif isinstance(op, Warp):
            source, self.images = self.images, self.images.swapped(op.active)
            self.kernels.warp(source, op, self.images)
        else:
            assert isinstance(op, Filter)
            source, self.images = self.images, self.images.swapped(op.active)
            self.kernels.filter(source, op, self.images)

    def _call(self, op: Call) -> None:
        if not len(op.index):
            return
        if (self.images.sizes == self.images.sizes[0]).all():
            pixels = self.dense()
            rows = upload(np.asarray(op.index, dtype=np.int64), pixels.device)
            pixels.index_copy_(0, rows, op.function(pixels.index_select(0, rows)))
            return
        self._resample(Resample(self.images.sizes), spare=False)  # other branches have other sizes
        views = [self.result().tensor(i) for i in op.index]
        for view, changed in zip(views, op.function(torch.stack(views)).unbind(), strict=True):
            view.copy_(changed)


def _needs_spare(stages: Sequence[Stage]) -> bool:
    """Whether a stage that cannot work in place comes before the next resample."""
    for op in stages:
        if isinstance(op, Resample):
            break
        if isinstance(op, Warp | Filter):
            return True
    return False
