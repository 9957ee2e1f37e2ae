"""Puts a batch's images and masks in one buffer. Files are decoded straight into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ..errors import UsageError, describe
from ..kernels.base import MAX_IMAGE_BYTES
from ..structures import Images, Jpeg, Layers, Plane, Shortcut, Sources
from .decode import BadFileError, EncodedImage


class Loaded(NamedTuple):
    """One sample's image, H x W x C, and what travels with it.

    Attributes:
        digest: Whether to hash the image.
    """

    image: np.ndarray | EncodedImage
    extras: dict[str, Any] | None = None
    digest: bool = False

    @property
    def file_digest(self) -> bytes | None:
        return self.image.digest if isinstance(self.image, EncodedImage) else None


def is_packable(image: Any) -> bool:
    """Whether the kernels take it: uint8, with one or three channels."""
    if isinstance(image, EncodedImage):
        return True
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
        return False
    return (
        image.ndim >= 2
        and image.shape[2:] in ((), (1,), (3,))
        and 0 < image.size <= MAX_IMAGE_BYTES
    )


def unpackable(results: dict, user: str) -> UsageError:
    image: Any = results.get('img')
    found = f'{image.dtype} of shape {image.shape}' if hasattr(image, 'dtype') else type(image)
    return UsageError(
        f"{user} needs results['img'] as a uint8 array with 1 or 3 channels, under 2 GiB, but "
        f'{describe(results)} has {found}. Put it after the load step and before any step that '
        'converts or packs the image.'
    )


class Layout:
    """Where each sample of a batch will lie. It is known from the headers alone.

    This one holds every image whole, decoded and upright. A subclass holds less.

    Attributes:
        sizes, held: (N, 2) the size of each whole image, and of what is held of it.
        turns: The EXIF orientation in which each is held.
        encoded: Which are held as their files.
        hashed: Which get a hash of their pixels.
        mask_corners, mask_sizes: (N, 2) the window that is held of each one's masks.
    """

    shortcut: Shortcut | None = None

    def __init__(self, samples: Sequence[Loaded]) -> None:
        shapes, n = (
            np.array([sample.image.shape for sample in samples], dtype=np.int64),
            len(samples),
        )
        if (shapes[:, 2] != shapes[0, 2]).any():
            raise UsageError(
                'A batch mixes grey and colour images. Load them all alike, for example with '
                "LoadImageFromFile(color_type='color')."
            )
        self.samples, self.sizes, self.channels = samples, shapes[:, :2].copy(), int(shapes[0, 2])
        self.held = self.mask_sizes = self.sizes
        self.mask_corners, self.turns = np.zeros_like(self.sizes), np.ones(n, dtype=np.int64)
        self.encoded, self.hashed = np.zeros(n, bool), np.array([one.digest for one in samples])

    @cached_property
    def image_lengths(self) -> np.ndarray:
        lengths = self.held.prod(axis=1) * self.channels
        for row in np.flatnonzero(self.encoded).tolist():
            lengths[row] = len(self.samples[row].image.data)
        return lengths

    @cached_property
    def starts(self) -> np.ndarray:
        """(N + 1,) the byte range of each sample."""
        lengths = self.image_lengths.copy()
        for row, sample in enumerate(self.samples):
            if sample.extras:
                lengths[row] += sum(values.nbytes for values in self._masks(row).values())
        return np.concatenate([[0], lengths.cumsum()])

    @property
    def nbytes(self) -> int:
        return int(self.starts[-1])

    def write(
        self, data: torch.Tensor, on_bad_file: Callable[[int, BadFileError], None] | None = None
    ) -> Sources:
        """Fill ``data``, of ``nbytes`` bytes.

        Args:
            on_bad_file: Is told of each row that cannot be decoded, which then holds no image.
                Without it, such a row is an error.
        """
        buffer, n = data.numpy(), len(self.samples)
        images = Images.stored(data, self.starts[:-1], self.held, self.channels, self.turns)
        empty: list[Any] = [None] * n
        digests, files, extras, jpegs = (empty.copy() for _ in range(4))
        sources = Sources(
            images, self.sizes, self.starts, digests, files, extras, jpegs, self.shortcut
        )
        rows = zip(
            self.starts.tolist(), self.image_lengths.tolist(), self.hashed.tolist(), strict=False
        )
        for row, (start, length, hashed) in enumerate(rows):
            sample, space = self.samples[row], buffer[start : start + length]
            try:
                jpeg = sources.jpegs[row] = self.write_image(row, space)
            except BadFileError as error:
                if on_bad_file is None:
                    raise
                on_bad_file(row, error)
                continue
            if hashed:
                sources.digests[row] = _digest(space, sample.image.shape, jpeg)
                sources.files[row] = sample.file_digest
            if sample.extras:
                sources.extras[row] = {
                    **sample.extras,
                    **self._write_masks(row, buffer[start:], length),
                }
        return sources

    def write_image(self, row: int, space: np.ndarray) -> Jpeg | None:
        """Fill the flat ``space`` with what is held of an image. Returns its record if encoded."""
        image = self.samples[row].image
        if isinstance(image, EncodedImage):
            image.decode(space)
        else:
            space.reshape(image.shape)[...] = image
        return None

    def _masks(self, row: int) -> dict[str, np.ndarray]:
        (top, left), (height, width) = self.mask_corners[row], self.mask_sizes[row]
        return {
            key: layers.values[..., top : top + height, left : left + width]
            for key, layers in (self.samples[row].extras or {}).items()
            if isinstance(layers, Layers)
        }

    def _write_masks(self, row: int, space: np.ndarray, offset: int) -> dict[str, Plane]:
        planes, extras = {}, self.samples[row].extras or {}
        window = tuple(self.mask_corners[row].tolist()), tuple(self.mask_sizes[row].tolist())
        for key, values in self._masks(row).items():
            count = len(values) if values.ndim == 3 else 1
            planes[key] = Plane(offset, count, values.dtype.name, extras[key].dtype, *window)
            np.ndarray(values.shape, values.dtype, space, offset)[...] = values
            offset += values.nbytes
        return planes


def _digest(content: np.ndarray, shape: tuple[int, ...], jpeg: Jpeg | None) -> bytes:
    # The seed tells apart images that have the same bytes in another shape.
    return xxhash.xxh3_128_digest(content.data, seed=shape[0] << 32 | shape[1] << 1 | bool(jpeg))
