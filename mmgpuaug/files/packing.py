"""Puts a batch's images in one buffer. Files are decoded straight into it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import UnlikeImagesError, UsageError, describe
from ..kernels.base import MAX_IMAGE_BYTES
from ..plan import Images, Jpeg, Pixel, Shortcut, Sources
from ..plan.pixel import DTYPE_NAMES, MOST_CHANNELS
from .decode import BadFileError, EncodedImage

PACKABLE = f'uint8, uint16 or float32 with 1 to {MOST_CHANNELS} channels'


class Loaded(NamedTuple):
    """One source image, H x W x C, of whose channels the last ``masks`` are masks."""

    image: np.ndarray | EncodedImage
    masks: int = 0

    @property
    def kind(self) -> tuple[Any, int, int, bool]:
        """What the images of a batch must have in common."""
        image = self.image
        return image.dtype, image.shape[2], self.masks, getattr(image, 'to_float', False)


def is_packable(image: Any) -> bool:
    """Whether the kernels take it."""
    if isinstance(image, EncodedImage):
        return True
    if not isinstance(image, np.ndarray) or image.dtype not in DTYPE_NAMES:
        return False
    shaped = image.ndim == 2 or (image.ndim == 3 and image.shape[2] <= MOST_CHANNELS)
    return shaped and 0 < image.nbytes <= MAX_IMAGE_BYTES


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
        to_float: Whether the first op is to find them as float32.
        turns: The EXIF orientation in which each is held.
        encoded: Which are held as their files.
    """

    shortcut: Shortcut | None = None

    def __init__(self, samples: Sequence[Loaded]) -> None:
        if mixed := mixed_kinds(samples):
            raise UnlikeImagesError(f'it has {mixed}')
        dtype, depth, masks, self.to_float = samples[0].kind
        self.samples, self.pixel = samples, Pixel(DTYPE_NAMES[dtype], depth - masks, masks)
        self.sizes = self.held = np.array([one.image.shape[:2] for one in samples], dtype=np.int64)
        self.turns, self.encoded = np.ones(len(samples), np.int64), np.zeros(len(samples), bool)

    @cached_property
    def lengths(self) -> np.ndarray:
        """(N,) the bytes that each image takes."""
        lengths = self.held.prod(axis=1) * self.pixel.nbytes
        for row in np.flatnonzero(self.encoded).tolist():
            lengths[row] = len(self.samples[row].image.data)
        return lengths

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum())

    def write(self, data: torch.Tensor, on_bad_file: Callable[[int, BadFileError], Any]) -> Sources:
        """Fill ``data``, of ``nbytes`` bytes.

        Args:
            on_bad_file: Raises the error for a row that cannot be decoded.
        """
        buffer, starts = data.numpy(), np.concatenate([[0], self.lengths.cumsum()])
        jpegs: list[Jpeg | None] = [None] * len(self.samples)
        for row, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
            try:
                jpegs[row] = self.write_image(row, buffer[start:stop])
            except BadFileError as error:
                on_bad_file(row, error)
        images = Images.stored(data, starts[:-1], self.held, self.pixel, self.turns)
        return Sources(images, starts, jpegs, self.shortcut)

    def write_image(self, row: int, space: np.ndarray) -> Jpeg | None:
        """Fill the flat ``space`` with what is held of an image. Returns its record if encoded."""
        image = self.samples[row].image
        if isinstance(image, EncodedImage):
            image.decode(space)
        else:
            space.view(image.dtype).reshape(image.shape)[...] = image
        return None
