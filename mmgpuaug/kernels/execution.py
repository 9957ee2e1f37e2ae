"""Runs the stages of a Plan on a kernel set."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import torch

from ..plan import (
    Attach,
    Blank,
    Call,
    Clahe,
    Colour,
    Fill,
    Filter,
    Finish,
    Images,
    Interp,
    Narrow,
    Paste,
    Pick,
    Plan,
    Resample,
    Rescale,
    Shortcut,
    Stage,
    Tint,
    Warp,
    Widen,
)
from ..plan.pixel import movable
from .base import Kernels
from .blank import blank, shares
from .memory import upload

# These treat a mask's channel as any other. The rest of the stages leave it as it is.
_REACH_MASKS = (Resample, Warp, Fill, Pick, Attach)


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

    def stacked(self, plan: Plan, index: np.ndarray) -> torch.Tensor:
        """Run and close all of ``plan``. Returns the like-sized images ``index``, with no mask."""
        plan.sealed = len(plan.stages)
        images = self.follow(plan).images
        if (images.sizes == images.sizes[0]).all():
            rows = upload(index.astype(np.int64), self.kernels.device)
            pixels = movable(self.dense()).index_select(0, rows)
        else:
            pixels = torch.stack([movable(self.result().tensor(i)) for i in index.tolist()])
        return pixels.view(self.images.dtype).narrow(3, 0, plan.channels)

    def views(self, count: int) -> list[Images]:
        """Of a plan with ``count`` views: all first views, all second ones, and so on."""
        n = len(self.images) // count
        return [self.images.take(slice(start, start + n)) for start in range(0, n * count, n)]

    def run(self, stages: Sequence[Stage]) -> Execution:
        """Queue ``stages``; :meth:`finish`, :meth:`dense` and :meth:`result` issue them."""
        for position, op in enumerate(stages):
            if self.images.pixel.masks and not isinstance(op, _REACH_MASKS):
                self._beside_masks(op)
            elif isinstance(op, Resample):
                self._resample_before(op, stages[position + 1 :])
            elif isinstance(op, Narrow):
                self.images = self.images.first_channels(1)
            elif isinstance(op, Widen):
                self.images = self.images.widened()
            elif isinstance(op, Pick):
                self.images = self.images.take(op.rows)
            elif isinstance(op, Rescale | Tint | Paste) or (isinstance(op, Warp) and op.resizes):
                self._write_anew(op, _needs_spare(stages[position + 1 :]))
            elif isinstance(op, Attach):
                self._attach(op)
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
        images = self.images
        return self._pixels().view(len(images), *images.sizes[0].tolist(), images.channels)

    def finish(self, op: Finish, reverse_channels: bool = False) -> torch.Tensor:
        """The model's input, N x C x H x W, in memory of its own.

        Args:
            reverse_channels: Turn BGR into RGB. As in stock, only three channels are taken for BGR.
        """
        reverses = reverse_channels and self.images.channels == 3
        images = self.images.channels_reversed() if reverses else self.images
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
        pixel = self.images.pixel._replace(dtype='float32') if op.to_float else self.images.pixel
        out = self.kernels.allocate(op.size, pixel, spare)
        self.kernels.resample(self.images, op, out)
        self.images = out

    def _resample_before(self, op: Resample, later: Sequence[Stage]) -> None:
        if later and isinstance(later[0], Pick) and op.is_view() and not op.to_float:
            op = op.take(np.arange(len(op.size)))  # the views can read through the crop or flip
            op.scale(slice(None), op.size, Interp.CV2_NEAREST)
            self.images = self.images.window(op)
        else:
            self._resample(op, _needs_spare(later))

    def _write_anew(self, op: Rescale | Tint | Paste | Warp, spare: bool) -> None:
        """Run a stage whose result has other sizes, or another type."""
        if not self.images.is_contiguous():
            self._resample(Resample(self.images.sizes), spare=False)
        source, kernels = self.images, self.kernels
        if isinstance(op, Rescale):
            self.images = kernels.allocate(
                source.sizes, source.pixel._replace(dtype=op.dtype), spare
            )
            kernels.rescale(source, op, self.images)
        elif isinstance(op, Tint):
            self.images = kernels.allocate(
                source.sizes, source.pixel._replace(dtype='float32'), spare
            )
            kernels.tint(source, op, self.images)
        elif isinstance(op, Paste):
            self.images = kernels.allocate(op.size, source.pixel, spare)
            kernels.paste(source, op, self.images)
        else:  # the identity, with nearest sampling, copies the images that it leaves alone
            op = copy.copy(op)
            op.size = np.where(op.active[:, None], op.size, source.sizes)
            op.active, self.images = (
                np.ones_like(op.active),
                kernels.allocate(op.size, source.pixel, spare),
            )
            kernels.warp(source, op, self.images)

    def _pixels(self) -> torch.Tensor:
        """A writable view with a row for each pixel of each image in turn."""
        images, lengths = self.images, self.images.sizes.prod(axis=1) * self.images.pixel.nbytes
        if not images.writable or (images.offsets != lengths.cumsum() - lengths).any():
            self._resample(Resample(images.sizes), spare=False)
        data = self.result().data[: int(lengths.sum())]
        return data.view(images.dtype).view(-1, images.channels)

    def _append_masks(self, masks: torch.Tensor) -> None:
        pixels, pixel = self._pixels(), self.images.pixel
        pixel = pixel._replace(masks=pixel.masks + masks.shape[1])
        self.images = self.kernels.allocate(self.images.sizes, pixel)
        old, new = self._pixels().split([pixels.shape[1], masks.shape[1]], dim=1)
        old.copy_(pixels)
        new.copy_(masks)

    def _attach(self, op: Attach) -> None:
        pixels, pixel = self._pixels(), self.images.pixel
        self._append_masks(pixels.new_zeros((len(pixels), 1), dtype=torch.uint8))
        for i, share in zip(op.index, shares(self.images, op), strict=True):
            self.images.tensor(i).select(2, pixel.depth).copy_((255 * share).round())

    def _beside_masks(self, op: Stage) -> None:
        pixel = self.images.pixel
        masks = self._pixels().narrow(1, pixel.channels, pixel.masks)
        colours = Execution(self.kernels, self.images.first_channels(pixel.channels))
        colours.run([op])._append_masks(masks)
        self.images = colours.images

    def _change(self, op: Stage) -> None:
        if isinstance(op, Colour):
            self.kernels.colour(self.images, op)
        elif isinstance(op, Fill):
            self.kernels.fill(self.images, op)
        elif isinstance(op, Clahe):
            self.kernels.clahe(self.images, op)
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

        def changed(pixels: torch.Tensor) -> torch.Tensor:
            return movable(op.function(pixels.view(self.images.dtype)))

        if (self.images.sizes == self.images.sizes[0]).all():
            pixels = movable(self.dense())
            rows = upload(np.asarray(op.index, dtype=np.int64), pixels.device)
            pixels.index_copy_(0, rows, changed(pixels.index_select(0, rows)))
            return
        self._resample(Resample(self.images.sizes), spare=False)  # other branches have other sizes
        views = [movable(self.result().tensor(i)) for i in op.index]
        for view, new in zip(views, changed(torch.stack(views)).unbind(), strict=True):
            view.copy_(new)


def _needs_spare(stages: Sequence[Stage]) -> bool:
    """Whether a stage that cannot work in place comes before the next resample."""
    for op in stages:
        if isinstance(op, Resample | Rescale | Tint | Paste) or getattr(op, 'resizes', False):
            break
        if isinstance(op, Warp | Filter):
            return True
    return False
