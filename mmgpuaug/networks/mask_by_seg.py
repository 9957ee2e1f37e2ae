"""Blanks what a segmentation network does not find, or appends its mask."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from .. import log
from ..errors import UsageError, describe, require_choice
from ..lazy import LazyImage
from ..lazy.bases import Origin
from ..lazy.ops import fill_value
from ..lazy.pausing import Call
from ..lazy.results import MASK_CHANNELS
from ..lazy.run import NewKernels
from ..plan import Attach, Blank, Plan
from ..plan.pixel import MOST_CHANNELS
from ..transforms.base import checked_fill
from .segmenting import Segmenting
from .viewing import Look, cache_key

_FINEST_SIDE = 1024  # a longer image gets its mask's edge worked out at this size
_MOST_BYTES = 1 << 30  # of compressed masks
_ENTRY_BYTES = 300  # what Python's objects add to each mask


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
        **kwargs: The other arguments of ``CropBySeg``, less ``margin``, ``square`` and
            ``background``.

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
        self._masks: dict[bytes, tuple[tuple[int, ...], bytes]] = {}
        self._bytes = 0

    def signature(self) -> str:
        fill = self.fill if self.mode == 'blank' else self.mode
        return repr((self._key, fill, self.dilate, self.feather, self.on_empty))

    def needs_pixel_hash(self, has_file: bool) -> bool:
        return bool(self.cache) and not has_file

    def for_a_worker(self) -> Any:
        light = super().for_a_worker()
        light._masks = {}
        return light

    def changed(self, calls: Sequence[Call], looks: Sequence[Look]) -> list[LazyImage]:
        masks, images = self._find(looks, calls[0].walker.run.new_kernels), []
        empty = [call for call, mask in zip(calls, masks, strict=True) if not mask.any()]
        self.counts.update(seen=len(calls), empty=len(empty))
        if empty:
            self._report_empty(describe(empty[0].results))
        name = self.signature() if self.cache else None
        for call, look, mask in zip(calls, looks, masks, strict=True):
            image, whole = call.results['img'], look.image.size
            if name is None:  # with no key for its network, no later step may cache by its ops
                image = image.but(random=True)
            placed = _Placed(self._share(mask, whole), whole, look.corner)
            if self.mode == 'blank':
                settings = name, bool(self.feather), fill_value(image.pixel, self.fill)
                image = image.then(_blank, settings, placed)
            else:
                image = _with_channel(image.then(_attach, (name, bool(self.feather)), placed))
                call.results[MASK_CHANNELS] = image.pixel.depth, image.pixel.masks
            images.append(image)
        return images

    def _find(self, looks: Sequence[Look], new_kernels: NewKernels) -> list[np.ndarray]:
        origins = [look.origin if self.cache else Origin() for look in looks]
        network = self._key if self.cache else ''
        keys: list[Any] = [
            cache_key(network, one.history, one.file or one.pixels) for one in origins
        ]
        masks: list[Any] = [_unpacked(*self._masks[k]) if k in self._masks else None for k in keys]
        missing = [k for k, mask in enumerate(masks) if mask is None]
        self.counts.update(predicted=len(missing))
        if missing:
            self._refuse_in_a_worker('needs its network', 'Or set num_workers=0.')
        found = self.reduced([looks[k] for k in missing], new_kernels)
        for k, reduced in zip(missing, found, strict=True):
            masks[k] = self.mask(reduced)
            if keys[k] and self._bytes < _MOST_BYTES:
                packed = zlib.compress(np.packbits(masks[k]).data, level=1)
                self._masks[keys[k]] = reduced.shape, packed
                self._bytes += len(packed) + _ENTRY_BYTES
            elif keys[k]:
                log.warn_once(f'MaskBySeg keeps no more than {log.amount(_MOST_BYTES)} of masks.')
        return masks

    def _share(self, mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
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


@dataclass(repr=False)
class _Placed:
    """A mask of an image of size ``whole``, of which the part from ``corner`` on is left."""

    share: np.ndarray
    whole: tuple[int, int]
    corner: tuple[int, int]

    def __repr__(self) -> str:
        """Part of an op's signature, whose settings say which network has made the mask."""
        return f'mask{self.whole}{self.corner}'


def _masked(index: np.ndarray, placed: Any, soft: bool) -> tuple:
    wholes, corners = [list(one.whole) for one in placed], [list(one.corner) for one in placed]
    return index.tolist(), [one.share for one in placed], wholes, corners, soft


def _blank(plan: Plan, index: np.ndarray, _: Any, soft: bool, fill: tuple, placed: Any) -> None:
    plan.add(Blank(*_masked(index, placed, soft), list(fill)))  # type: ignore[call-arg]


def _attach(plan: Plan, index: np.ndarray, _: Any, soft: bool, placed: Any) -> None:
    op = Attach(*_masked(index, placed, soft))
    plan.convert(index, op, plan.pixel._replace(masks=plan.pixel.masks + 1))
    plan.is_deep = True


def _with_channel(image: LazyImage) -> LazyImage:
    if image.pixel.depth == MOST_CHANNELS:
        raise UsageError(
            f"MaskBySeg: mode='channel' would pass the limit of {MOST_CHANNELS} channels. Drop one."
        )
    return image.but(pixel=image.pixel._replace(masks=image.pixel.masks + 1), flat=False)


def _unpacked(shape: tuple[int, ...], packed: bytes) -> np.ndarray:
    bits = np.frombuffer(zlib.decompress(packed), np.uint8)
    return np.unpackbits(bits, count=shape[0] * shape[1]).reshape(shape)
