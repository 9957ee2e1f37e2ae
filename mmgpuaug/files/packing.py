"""Puts a batch's images and masks in one buffer. Files are decoded straight into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ..errors import UsageError, describe
from ..kernels.base import MAX_IMAGE_BYTES
from ..structures import Images, Jpeg, Layers, Plane, Sources
from .decode import BadFileError, EncodedImage

_UNUSED_APP_MARKER = 0xEF


class Loaded(NamedTuple):
    """One sample's image, H x W x C, and what travels with it.

    Attributes:
        digest: Whether to hash the image.
    """

    image: np.ndarray | EncodedImage
    extras: dict[str, Any] | None = None
    digest: bool = False

    @property
    def image_bytes(self) -> int:
        if isinstance(self.image, EncodedImage) and self.image.keep:
            return len(self.image.data)
        height, width, channels = self.image.shape
        return height * width * channels

    @property
    def nbytes(self) -> int:
        """What it takes of the buffer."""
        masks = [v for v in self.extras.values() if isinstance(v, Layers)] if self.extras else ()
        return self.image_bytes + sum(layers.values.nbytes for layers in masks)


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
    """Where each sample of a batch will lie. It is known from the headers alone."""

    def __init__(self, samples: Sequence[Loaded]) -> None:
        shapes = np.array([sample.image.shape for sample in samples], dtype=np.int64)
        if (shapes[:, 2] != shapes[0, 2]).any():
            raise UsageError(
                'A batch mixes grey and colour images. Load them all alike, for example with '
                "LoadImageFromFile(color_type='color')."
            )
        self.samples, self.sizes, self.channels = samples, shapes[:, :2].copy(), int(shapes[0, 2])
        self.starts = np.cumsum([0] + [sample.nbytes for sample in samples])
        self.nbytes = int(self.starts[-1])

    def write(
        self, data: torch.Tensor, on_bad_file: Callable[[int, BadFileError], None] | None = None
    ) -> Sources:
        """Fill ``data``, of ``nbytes`` bytes.

        Args:
            on_bad_file: Is told of each row that cannot be decoded, which then holds no image.
                Without it, such a row is an error.
        """
        buffer, n = data.numpy(), len(self.samples)
        images = Images.contiguous(data, self.starts[:-1], self.sizes, self.channels)
        sources = Sources(images, self.starts, [None] * n, [None] * n, [None] * n)
        for row, (sample, start) in enumerate(
            zip(self.samples, self.starts.tolist(), strict=False)
        ):
            space = buffer[start : start + sample.image_bytes]
            try:
                jpeg = sources.jpegs[row] = _write_image(sample.image, space)
            except BadFileError as error:
                if on_bad_file is None:
                    raise
                on_bad_file(row, error)
                continue
            if sample.digest:
                sources.digests[row] = _digest(space, sample.image.shape, jpeg)
            if sample.extras:
                sources.extras[row] = _write_layers(sample.extras, buffer[start:], len(space))
        return sources


def _write_image(image: np.ndarray | EncodedImage, space: np.ndarray) -> Jpeg | None:
    if isinstance(image, np.ndarray):
        space.reshape(image.shape)[...] = image
    elif image.keep:
        space[:] = np.frombuffer(image.data, dtype=np.uint8)
        # Hide the EXIF from the decoder: the turn is free as part of the resample.
        space[image.header.exif_markers] = _UNUSED_APP_MARKER
        return Jpeg(len(space), image.header.orientation, image.path)
    else:
        image.decode(space)
    return None


def _write_layers(extras: dict[str, Any], space: np.ndarray, offset: int) -> dict[str, Any]:
    """``extras`` with a Plane in place of each Layers, which are written from ``offset`` on."""
    written = dict(extras)
    for key, layers in extras.items():
        if isinstance(layers, Layers):
            values = layers.values
            count = len(values) if values.ndim == 3 else 1
            written[key] = Plane(offset, count, values.dtype.name, layers.dtype)
            space[offset : offset + values.nbytes] = values.ravel().view(np.uint8)
            offset += values.nbytes
    return written


def _digest(content: np.ndarray, shape: tuple[int, ...], jpeg: Jpeg | None) -> bytes:
    # The seed tells apart images that have the same bytes in another shape.
    return xxhash.xxh3_128_digest(content.data, seed=shape[0] << 32 | shape[1] << 1 | bool(jpeg))
