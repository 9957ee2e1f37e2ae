"""Operations on a neighbourhood or a box: filter and fill."""

from __future__ import annotations

import numpy as np
import torch

from ...plan import PALETTE_SIZE, Border, Fill, Filter
from ..base import HASH, NUDGE
from ..memory import upload
from .geometry import fold, rounded


def box_filter(image: torch.Tensor, op: Filter, i: int) -> torch.Tensor:
    """See :class:`Filter`."""
    border = Border.REFLECT if op.reflect[i] else Border.EDGE
    padded = image
    for axis, radius in enumerate(op.radius[i].tolist()):
        at = fold(np.arange(-radius, image.shape[axis] + radius), image.shape[axis], border)
        padded = padded.index_select(axis, upload(at, image.device))
    total = torch.zeros((), device=image.device)
    for (y, x), weight in np.ndenumerate(op.weights(i)):
        shifted = padded.narrow(0, y, image.shape[0]).narrow(1, x, image.shape[1])
        total = total + float(weight) * shifted
    smooth = rounded(total, torch.uint8)
    if op.framed[i]:
        y, x = np.ogrid[: image.shape[0], : image.shape[1]]
        frame = (y == 0) | (y == y.max()) | (x == 0) | (x == x.max())
        smooth = torch.where(upload(frame[..., None], image.device), image, smooth)
    return (smooth + float(op.factor[i]) * (image - smooth) + NUDGE).clamp(0, 255).to(torch.uint8)


def patch(op: Fill, i: int, channels: int) -> np.ndarray:
    """What the box of image ``i`` is painted with, as an array that broadcasts to it."""
    if op.palette[i] < 0:
        return op.colour[i, :channels]
    height, width = op.box[i, 2:].tolist()
    state = np.arange(height * width * channels, dtype=np.uint32)
    state += np.uint32(op.seed[i])
    for shift, multiplier in zip((16, 15), HASH, strict=True):
        state ^= state >> shift
        state *= np.uint32(multiplier)
    state >>= 20
    state += np.tile(np.arange(channels, dtype=np.uint32) * PALETTE_SIZE, height * width)
    return op.palettes[op.palette[i]].ravel().take(state).reshape(height, width, channels)


def paint(image: torch.Tensor, op: Fill, i: int) -> None:
    top, left, height, width = op.box[i].tolist()
    box = image.narrow(0, top, height).narrow(1, left, width)
    box.copy_(upload(patch(op, i, image.shape[2]), image.device))
