"""The primitives in plain torch, one image at a time: the definition that the others must meet."""

from __future__ import annotations

import numpy as np
import torch

from ...plan import (
    Clahe,
    Colour,
    ColourKind,
    Fill,
    Filter,
    Finish,
    Images,
    Mix,
    Paste,
    Resample,
    Rescale,
    Tint,
    Warp,
)
from ..base import Kernels
from ..memory import upload
from . import clahe, colour, geometry, intensity, local


class ReferenceKernels(Kernels):
    """Runs on any torch device."""

    def resample(self, source: Images, op: Resample, out: Images) -> None:
        windows = source.window(op)
        for i in range(len(source)):
            out.tensor(i).copy_(geometry.resample(windows.tensor(i), op, i))

    def warp(self, source: Images, op: Warp, out: Images) -> None:
        for i in np.flatnonzero(op.active).tolist():
            out.tensor(i).copy_(geometry.warp(source.tensor(i), op, i, source.pixel))

    def paste(self, source: Images, op: Paste, out: Images) -> None:
        for i in range(len(out)):
            out.tensor(i).copy_(geometry.paste(source, op, i))

    def tint(self, source: Images, op: Tint, out: Images) -> None:
        for i in range(len(out)):
            out.tensor(i).copy_(colour.tint(source.tensor(i), op, i))

    def filter(self, source: Images, op: Filter, out: Images) -> None:
        for i in np.flatnonzero(op.active).tolist():
            out.tensor(i).copy_(local.box_filter(source.tensor(i), op, i))

    def colour(self, images: Images, op: Colour) -> None:
        for i in np.flatnonzero(op.kind != ColourKind.NONE).tolist():
            image = images.tensor(i)
            image.copy_(colour.recolour(image, op, i))

    def rescale(self, source: Images, op: Rescale, out: Images) -> None:
        for i, active in enumerate(op.active.tolist()):
            image = source.tensor(i)
            out.tensor(i).copy_(intensity.rescale(image.float(), op) if active else image)

    def clahe(self, images: Images, op: Clahe) -> None:
        for i in np.flatnonzero(op.active).tolist():
            image = images.tensor(i)
            image.copy_(clahe.clahe(image, op))

    def fill(self, images: Images, op: Fill) -> None:
        for i in np.flatnonzero(op.active).tolist():
            local.paint(images.tensor(i), op, i)

    def finish(self, images: Images, op: Finish, out: torch.Tensor) -> None:
        gain, bias = upload(np.array([op.gain, op.bias], dtype=np.float32), self.device)
        whole = images.stacked() if (images.sizes == op.size).all() else None
        if whole is not None:
            plain = (whole.float() * gain + bias).permute(0, 3, 1, 2)
        else:
            plain = torch.full(out.shape, op.pad_value, dtype=torch.float32, device=self.device)
            for i, (height, width) in enumerate(images.sizes.tolist()):
                region = plain.select(0, i).narrow(1, 0, height).narrow(2, 0, width)
                region.copy_((images.tensor(i).float() * gain + bias).permute(2, 0, 1))
        out.copy_(plain if op.mix is None else _mixed(plain, op.mix))


def _mixed(images: torch.Tensor, mix: Mix) -> torch.Tensor:
    y0, x0, y1, x1 = upload(mix.box[:, :, None, None, None], images.device).unbind(1)
    y, x = (torch.arange(length, device=images.device) for length in images.shape[2:])
    inside = (y.unsqueeze(1) >= y0) & (y.unsqueeze(1) < y1) & (x >= x0) & (x < x1)
    weight = upload(mix.weight.astype(np.float32)[:, None, None, None], images.device) * ~inside
    partners = images.index_select(0, upload(mix.partner, images.device))
    # An image with no weight must not pass its NaNs on.
    own, other = images.masked_fill(weight == 0, 0), partners.masked_fill(weight == 1, 0)
    return weight * own + (1 - weight) * other
