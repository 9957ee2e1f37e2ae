"""What MaskBySeg does with its masks, in torch, for every kernel set."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from ..plan import Blank, Images, Masked
from .memory import upload


def blank(images: Images, op: Blank) -> None:
    """Change the writable ``images`` in place."""
    colour = upload(np.array(op.colour[: images.channels], dtype=np.float32), images.data.device)
    for i, share in zip(op.index, shares(images, op), strict=True):
        image = images.tensor(i)
        faded = torch.lerp(colour, image.float(), share.unsqueeze(2))
        if image.is_floating_point():  # a NaN in the background must go too
            image.copy_(torch.where(share.unsqueeze(2) == 0, colour, faded))
        else:
            image.copy_(faded.round_())


def shares(images: Images, op: Masked) -> Iterator[torch.Tensor]:
    """Each mask at the size of its image, from 0 to 1."""
    for i, mask, whole, corner in zip(op.index, op.masks, op.wholes, op.corners, strict=True):
        share = upload(mask, images.data.device) / 255
        for axis, length in enumerate(images.sizes[i].tolist()):
            share = _stretched(share, axis, whole[axis], corner[axis], length)
        yield share if op.soft else share.round()


def _stretched(mask: torch.Tensor, axis: int, whole: int, start: int, length: int) -> torch.Tensor:
    """``length`` pixels from ``start`` on, of the mask as it is when scaled to ``whole``."""
    last = mask.shape[axis] - 1
    if last + 1 == whole:
        return mask.narrow(axis, start, length)
    at = ((np.arange(start, start + length) + 0.5) * (last + 1) / whole - 0.5).clip(0, last)
    taps = upload(np.stack([np.floor(at), np.ceil(at)]).astype(np.int64), mask.device)
    weight = upload((at % 1).astype(np.float32), mask.device).unsqueeze(1 - axis)
    return torch.lerp(mask.index_select(axis, taps[0]), mask.index_select(axis, taps[1]), weight)
