"""The primitives in plain torch, one image at a time: the definition that the others must meet."""

from __future__ import annotations

import numpy as np
import torch

from ...structures import Colour, ColourKind, Fill, Filter, Finish, Images, Mix, Resample, Warp
from ..base import Kernels
from ..memory import upload
from . import colour, geometry, local


class ReferenceKernels(Kernels):
    """Runs on any torch device."""

    def resample(self, source: Images, op: Resample, out: Images) -> None:
        windows = source.window(op)
        for i in range(len(source)):
            out.tensor(i).copy_(geometry.resample(windows.tensor(i), op, i))

    def warp(self, source: Images, op: Warp, out: Images) -> None:
        for i in np.flatnonzero(op.active).tolist():
            out.tensor(i).copy_(geometry.warp(source.tensor(i), op, i))

    def filter(self, source: Images, op: Filter, out: Images) -> None:
        for i in np.flatnonzero(op.active).tolist():
            out.tensor(i).copy_(local.box_filter(source.tensor(i), op, i))

    def colour(self, images: Images, op: Colour) -> None:
        for i in np.flatnonzero(op.kind != ColourKind.NONE).tolist():
            image = images.tensor(i)
            image.copy_(colour.recolour(image, op, i))

    def fill(self, images: Images, op: Fill) -> None:
        for i in np.flatnonzero(op.active).tolist():
            local.paint(images.tensor(i), op, i)

    def finish(self, images: Images, op: Finish, out: torch.Tensor) -> None:
        gain, bias = upload(np.array([op.gain, op.bias], dtype=np.float32), self.device)
        plain = torch.full(out.shape, float(op.pad_value), dtype=torch.float32, device=self.device)
        for i, (height, width) in enumerate(images.sizes.tolist()):
            region = plain.select(0, i).narrow(1, 0, height).narrow(2, 0, width)
            region.copy_((images.tensor(i) * gain + bias).permute(2, 0, 1))
        mix = op.mix or Mix.none(len(images))
        for i, (y0, x0, y1, x1) in enumerate(mix.box.tolist()):
            own, partner = plain.select(0, i), plain.select(0, int(mix.partner[i]))
            weight = torch.full_like(own, float(mix.weight[i]))
            weight.narrow(1, y0, y1 - y0).narrow(2, x0, x1 - x0).zero_()
            out.select(0, i).copy_(weight * own + (1 - weight) * partner)
