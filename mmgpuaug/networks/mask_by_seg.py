"""Blanks what a segmentation network does not find, or appends its mask."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import cv2
import numpy as np

from .. import log
from ..errors import UsageError, require_choice
from ..registry import new_transform
from ..structures import Attach, Blank, Pixel, Plan
from ..structures.pixel import MOST_CHANNELS
from ..transforms.base import checked_fill, colour
from .segmenting import Segmenting
from .viewing import Look

_FINEST_SIDE = 1024  # a longer image gets its mask's edge worked out at this size
_MOST_BYTES = 1 << 30  # of compressed masks
_ENTRY_BYTES = 300  # that Python adds to each


@new_transform
class MaskBySeg(Segmenting):
    """Fill the background of each image, as a frozen segmentation network finds it, or mark it.

    Right before or after a ``CropBySeg`` with the same network and view, both use one mask of the
    whole image.

    Args:
        mode: ``'blank'`` fills the background. ``'channel'`` leaves the image as it is, and appends
            the mask as one more channel, from 0 to 255. Later steps move that with the image, and
            change none of its colours.
        fill: The background's value: a number, or one for each channel in the image's order, BGR.
        dilate: The foreground grows by this many pixels of the image.
        feather: Beyond that, it fades out over this many.
        on_empty: For an empty mask, keep the ``'full'`` image or its ``'center'`` square; or
            ``'error'``.
        cache: Whether to remember masks. They are kept in memory, and never in a file.
        **kwargs: The other arguments of ``CropBySeg``, less ``margin`` and ``square``.

    Example:
        >>> step = dict(type='MaskBySeg', model='my_nets:UNet', checkpoint='unet.pth', feather=8)
    """

    _blanks = True

    def __init__(
        self,
        model: Any,
        checkpoint: str | None = None,
        *,
        mode: str = 'blank',
        fill: int | Sequence[int] = 0,
        dilate: float = 0,
        feather: float = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, checkpoint, **kwargs)
        require_choice('MaskBySeg: mode', mode, ('blank', 'channel'))
        for name, value in (('dilate', dilate), ('feather', feather)):
            if not isinstance(value, int | float) or not 0 <= value < np.inf:
                raise UsageError(f'MaskBySeg: {name}={value!r} must be 0 or more pixels.')
        self.mode, self.fill, self.dilate, self.feather = mode, fill, dilate, feather
        checked_fill(fill)
        self._is_deep = mode == 'channel'
        self._masks: dict[bytes, tuple[tuple[int, ...], bytes]] = {}
        self._bytes = 0

    def signature(self) -> str:
        fill = self.fill if self.mode == 'blank' else self.mode
        return repr((self._key, fill, self.dilate, self.feather, self.on_empty))

    def uniform_size(self, before: bool) -> bool:
        return before

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        return pixel._replace(masks=pixel.masks + (self.mode == 'channel'))

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        look = self.look(plan, index)
        masks, wholes = self._find(look, index), look.plan.sizes[index].tolist()
        empty = [i for i, mask in zip(index.tolist(), masks, strict=True) if not mask.any()]
        self.counts.update(seen=len(index), empty=len(empty))
        if empty:
            self._report_empty(plan.describe(empty[0]))
        shares, corners = list(map(self._share, masks, wholes)), look.corners[index].tolist()
        found = index.tolist(), shares, wholes, corners, bool(self.feather)
        if self.mode == 'blank':
            plan._append(Blank(*found, colour(plan.pixel, self.fill).tolist()))
        else:
            plan._append(Attach(*found, _next_slot(plan, index)))

    def _find(self, look: Look, index: np.ndarray) -> list[np.ndarray]:
        digests = look.plan.planning.facts.digests if self.cache else ()
        keys = look.keys(self._key if self.cache else '', digests, index, methodcaller('signature'))
        masks: list[Any] = [_unpacked(*self._masks[k]) if k in self._masks else None for k in keys]
        missing = [k for k, mask in enumerate(masks) if mask is None]
        self.counts.update(predicted=len(missing))
        if missing:
            self._refuse_in_a_worker('needs its network', 'Or set num_workers=0.')
        for k, reduced in zip(missing, look.reduced(self, index[missing]), strict=True):
            masks[k] = self.mask(reduced)
            if keys[k] and self._bytes < _MOST_BYTES:
                packed = zlib.compress(np.packbits(masks[k]).data, level=1)
                self._masks[keys[k]] = reduced.shape, packed
                self._bytes += len(packed) + _ENTRY_BYTES
            elif keys[k]:
                log.warn_once(f'MaskBySeg keeps no more than {log.amount(_MOST_BYTES)} of masks.')
        return masks

    def _share(self, mask: np.ndarray, size: list[int]) -> np.ndarray:
        """How much of each pixel of an image of this size stays, from 0 to 255."""
        zoom = min(max(_FINEST_SIDE, 2 * max(mask.shape)) / max(size), 1)
        height, width = (max(round(side * zoom), 1) for side in size)
        if not mask.any():
            share, side = np.zeros((height, width), np.uint8), min(height, width)
            top, left = (height - side) // 2, (width - side) // 2
            share[top : top + side, left : left + side] = 255
            return share if self.on_empty == 'center' else np.full_like(share, 255)
        outside = (cv2.resize(mask * 255, (width, height)) < 128).view(np.uint8)
        if not (self.dilate or self.feather):
            return 255 - outside * 255
        beyond = cv2.distanceTransform(outside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) / zoom
        beyond -= self.dilate
        kept = (1 - beyond / self.feather).clip(0, 1) if self.feather else beyond <= 0
        return np.rint(255 * kept).astype(np.uint8)


def _next_slot(plan: Plan, index: np.ndarray) -> int:
    """Which mask channel is next for these images. Other pipelines of the batch share it."""
    if plan.mask_counts is None:
        plan.mask_counts = np.full(len(plan), plan.pixel.masks)
    slot = int(plan.mask_counts[index].max(initial=plan.mask_counts.min()))
    plan.mask_counts[index] = slot + 1
    plan.pixel, plan.is_deep = plan.pixel._replace(masks=max(plan.pixel.masks, slot + 1)), True
    if plan.pixel.depth > MOST_CHANNELS:
        raise UsageError(
            f"MaskBySeg: mode='channel' would pass the limit of {MOST_CHANNELS} channels. Drop one."
        )
    return slot


def _unpacked(shape: tuple[int, ...], packed: bytes) -> np.ndarray:
    bits = np.frombuffer(zlib.decompress(packed), np.uint8)
    return np.unpackbits(bits, count=shape[0] * shape[1]).reshape(shape)
