"""What a kernel set provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..plan import (
    Clahe,
    Colour,
    Fill,
    Filter,
    Finish,
    Images,
    Paste,
    Pixel,
    Plan,
    Resample,
    Rescale,
    Sources,
    Tint,
    Warp,
)

# Kernels count bytes within an image in 32 bits, and bytes between images in 64.
MAX_IMAGE_BYTES = (1 << 31) - (1 << 20)
# Added before a truncation, so that a result that is whole on paper does not drop a level.
NUDGE = 1e-3
# What OpenCV's float HSV adds to a divisor.
EPSILON = float(np.finfo(np.float32).eps)
# The grey of OpenCV and of Pillow, as 16-bit weights of B, G and R.
GREY_WEIGHTS = ((7470, 38470, 19596), (7471, 38470, 19595))
# Likewise torchvision's on tensors, which is rounded down.
TENSOR_GREY_WEIGHTS = (7471, 38470, 19589)
# torchvision takes a float from 0 to 1 to a byte by 255.999, and not by 255.
TO_BYTE = 255.999 / 255
# Multipliers of the integer hash that picks noise from a palette.
HASH = (0x21F0AAAD, 0x735A2D97)


class Kernels(ABC):
    """The primitives, on one device. An instance serves one batch.

    A primitive may only queue its work: results are valid after :meth:`flush`. All but
    ``resample``, ``paste``, ``tint``, ``rescale`` and ``finish`` need writable images.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def resample(self, source: Images, op: Resample, out: Images) -> None:
        """Write the resampled ``source`` to ``out``."""

    @abstractmethod
    def warp(self, source: Images, op: Warp, out: Images) -> None:
        """Write the active images, warped, to ``out``."""

    @abstractmethod
    def paste(self, source: Images, op: Paste, out: Images) -> None:
        """Write the contiguous ``source``'s images into those of ``out``."""

    @abstractmethod
    def tint(self, source: Images, op: Tint, out: Images) -> None:
        """Write the contiguous ``source``, distorted, to ``out``."""

    @abstractmethod
    def filter(self, source: Images, op: Filter, out: Images) -> None:
        """Write the active images, filtered, to ``out``."""

    @abstractmethod
    def colour(self, images: Images, op: Colour) -> None:
        """Change colours in place, taking the statistics that this needs."""

    @abstractmethod
    def rescale(self, source: Images, op: Rescale, out: Images) -> None:
        """Write the contiguous ``source``, rescaled, to ``out``, taking the percentiles needed."""

    @abstractmethod
    def clahe(self, images: Images, op: Clahe) -> None:
        """Equalise the active images in place."""

    @abstractmethod
    def fill(self, images: Images, op: Fill) -> None:
        """Paint boxes in place."""

    @abstractmethod
    def finish(self, images: Images, op: Finish, out: torch.Tensor) -> None:
        """Write the model's N x C x H x W input to ``out``."""

    def flush(self) -> None:  # noqa: B027
        """Issue whatever has been queued."""

    @staticmethod
    def record(plan: Plan, sources: Sources) -> Any:
        """The host's share of running ``plan``, if this set can do that ahead with no device.

        It reads no pixel, so a worker can do it. The plan must hold no function.
        """
        return None

    def replay(self, recording: Any, source: torch.Tensor) -> Images | None:
        """Queue what :meth:`record` gave, on the images in ``source``. None if this set cannot."""
        return None

    def empty(self, size: int) -> torch.Tensor:
        """Uninitialised bytes on the device."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def allocate(self, sizes: np.ndarray, pixel: Pixel, spare: bool = False) -> Images:
        """Writable images, one after the other, with a second slot each if ``spare``."""
        lengths = sizes[:, 0] * sizes[:, 1] * pixel.nbytes
        if lengths.max() > MAX_IMAGE_BYTES:
            height, width = sizes[lengths.argmax()]
            raise UsageError(
                f'A step would make a {width} x {height} image, past the limit of 2 GiB an image. '
                'Crop it or resize its long edge first.'
            )
        total, offsets = int(lengths.sum()), lengths.cumsum() - lengths
        images = Images.contiguous(self.empty(total * (1 + spare)), offsets, sizes, pixel)
        return replace(images, writable=True, spare=offsets + total if spare else None)
