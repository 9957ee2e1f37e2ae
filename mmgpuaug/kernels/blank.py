"""Blanks the background of images, in torch, for every kernel set."""

from __future__ import annotations

import numpy as np
import torch

from ..structures import Blank, Images
from .memory import upload


def blank(images: Images, op: Blank) -> None:
    """Change the writable ``images`` in place."""
    device = images.data.device
    colour = upload(np.array(op.colour[: images.channels], dtype=np.float32), device)
    for i, mask, whole, corner in zip(op.index, op.masks, op.wholes, op.corners, strict=True):
        image, share = images.tensor(i), upload(mask, device) / 255
        for axis in (0, 1):
            share = _stretched(share, axis, whole[axis], corner[axis], image.shape[axis])
        share = share if op.soft else share.round()
        image.copy_(torch.lerp(colour, image.float(), share.unsqueeze(2)).round_())


def _stretched(mask: torch.Tensor, axis: int, whole: int, start: int, length: int) -> torch.Tensor:
    """``length`` pixels from ``start`` on, of the mask as it is when scaled to ``whole``."""
    last = mask.shape[axis] - 1
    if last + 1 == whole:
        return mask.narrow(axis, start, length)
    at = ((np.arange(start, start + length) + 0.5) * (last + 1) / whole - 0.5).clip(0, last)
    taps = upload(np.stack([np.floor(at), np.ceil(at)]).astype(np.int64), mask.device)
    weight = upload((at % 1).astype(np.float32), mask.device).unsqueeze(1 - axis)
    return torch.lerp(mask.index_select(axis, taps[0]), mask.index_select(axis, taps[1]), weight)
