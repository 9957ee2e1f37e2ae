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
from ..structures import Facts, Images, Jpeg, Layers, Pixel, Plane, Shortcut, Sources
from ..structures.pixel import DTYPE_NAMES, ITEM_SIZES, MOST_CHANNELS
from .decode import BadFileError, EncodedImage

# In a results dict: how many channels the image had when MaskBySeg appended some, and how many.
MASK_CHANNELS = '_mask_channels'
PACKABLE = f'uint8, uint16 or float32 with 1 to {MOST_CHANNELS} channels'


class Loaded(NamedTuple):
    """One sample's image, H x W x C, and what travels with it.

    Attributes:
        digest: Whether to hash the image.
        masks: How many of its channels, at the end, are masks.
    """

    image: np.ndarray | EncodedImage
    extras: dict[str, Any] | None = None
    digest: bool = False
    masks: int = 0

    @property
    def kind(self) -> tuple[Any, int, int, bool]:
        """What the images of a batch must have in common."""
        image = self.image
        return image.dtype, image.shape[2], self.masks, getattr(image, 'to_float', False)

    @property
    def file_digest(self) -> bytes | None:
        return self.image.digest if isinstance(self.image, EncodedImage) else None


def is_packable(image: Any) -> bool:
    """Whether the kernels take it."""
    if isinstance(image, EncodedImage):
        return True
    if not isinstance(image, np.ndarray) or image.dtype not in DTYPE_NAMES:
        return False
    shaped = image.ndim == 2 or (image.ndim == 3 and image.shape[2] <= MOST_CHANNELS)
    return shaped and 0 < image.nbytes <= MAX_IMAGE_BYTES


def pixel_of(results: dict) -> Pixel:
    """That of its packable image, as the next step is to find it."""
    image = results['img']
    depth = image.shape[2] if len(image.shape) == 3 else 1
    known, masks = results.get(MASK_CHANNELS, (0, 0))
    masks *= known == depth  # another step may have dropped them
    dtype = 'float32' if getattr(image, 'to_float', False) else DTYPE_NAMES[image.dtype]
    return Pixel(dtype, depth - masks, masks)


def note_masks(results: dict, pixel: Pixel) -> None:
    """Tell the steps that get ``results`` next which channels of its image are masks."""
    if pixel.masks:
        results[MASK_CHANNELS] = pixel.depth, pixel.masks


def mixed_kinds(samples: Sequence[Loaded]) -> str:
    """Two kinds of image that cannot share a batch, if there are such."""
    kinds = list({sample.kind: None for sample in samples})
    if len(kinds) == 1:
        return ''
    if {kind[:2] for kind in kinds} == {(np.dtype('uint8'), 1), (np.dtype('uint8'), 3)}:
        return 'grey and colour images'
    names = [
        f'{Pixel(dtype.name, depth)}{" to be made float32" * f}' for dtype, depth, _, f in kinds
    ]
    return ' and '.join(names[:2])


def unpackable(results: dict, user: str) -> UsageError:
    image: Any = results.get('img')
    found = f'{image.dtype} of shape {image.shape}' if hasattr(image, 'dtype') else type(image)
    return UsageError(
        f"{user} needs results['img'] as an array of {PACKABLE}, under 2 GiB, but "
        f'{describe(results)} has {found}. Put it after the load step and before any step that '
        'converts or packs the image.'
    )


class Layout:
    """Where each sample of a batch will lie. It is known from the headers alone.

    This one holds every image whole, decoded and upright. A subclass holds less.

    Attributes:
        sizes, held: (N, 2) the size of each whole image, and of what is held of it.
        pixel: As they are held.
        to_float: Whether the first step is to find them as float32.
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
        if mixed := mixed_kinds(samples):
            raise UsageError(
                f'A batch mixes {mixed}. Load them all alike, for example with '
                "LoadImageFromFile(color_type='color')."
            )
        dtype, depth, masks, self.to_float = samples[0].kind
        self.samples, self.sizes = samples, shapes[:, :2].copy()
        self.pixel = Pixel(DTYPE_NAMES[dtype], depth - masks, masks)
        self.held = self.mask_sizes = self.sizes
        self.mask_corners, self.turns = np.zeros_like(self.sizes), np.ones(n, dtype=np.int64)
        self.encoded, self.hashed = np.zeros(n, bool), np.array([one.digest for one in samples])

    def facts(self, fields: Sequence[Any] = (), target_keys: Sequence[str] = ()) -> Facts:
        pixel = self.pixel._replace(dtype='float32') if self.to_float else self.pixel
        return Facts(self.sizes, pixel, fields, target_keys=target_keys, to_float=self.to_float)

    @cached_property
    def image_lengths(self) -> np.ndarray:
        lengths = self.held.prod(axis=1) * self.pixel.nbytes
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
        return starts_of(lengths, self.pixel)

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
        images = Images.stored(data, self.starts[:-1], self.held, self.pixel, self.turns)
        empty: list[Any] = [None] * n
        digests, files, extras, jpegs = (empty.copy() for _ in range(4))
        sources = Sources(
            images,
            self.sizes,
            self.starts,
            digests,
            files,
            extras,
            jpegs,
            self.shortcut,
            to_float=self.to_float,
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
            space.view(image.dtype).reshape(image.shape)[...] = image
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


def starts_of(lengths: np.ndarray, pixel: Pixel) -> np.ndarray:
    """(N + 1,) where samples of these lengths lie, if each must start on a whole value."""
    size = ITEM_SIZES[pixel.dtype]
    return np.concatenate([[0], (-(-lengths // size) * size).cumsum()])


def _digest(content: np.ndarray, shape: tuple[int, ...], jpeg: Jpeg | None) -> bytes:
    # The seed tells apart images that have the same bytes in another shape.
    return xxhash.xxh3_128_digest(content.data, seed=shape[0] << 32 | shape[1] << 1 | bool(jpeg))
