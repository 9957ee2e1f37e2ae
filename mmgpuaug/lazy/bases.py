"""What a lazy image starts from, and the ops that follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from ..files import BadFileError, EncodedImage, Loaded
from ..plan import Images, Pixel
from ..plan.pixel import DTYPE_NAMES
from .reading import ReadOptions
from .run import NewKernels, current_run

if TYPE_CHECKING:
    from .image import LazyImage

_PLAIN_READING = ReadOptions()


class Op(NamedTuple):
    """One thing that is to happen to one image.

    The ops of a batch that agree in their first three fields are planned by one call:
    ``function(plan, index, *settings, *columns)``, with an array for each of the ``values``.

    Attributes:
        position: Whether a random step has run, the step's place in the recipe, and a count within
            that step. It rises from each op of an image to the next.
        size: That of the image after it.
    """

    position: tuple[bool, tuple[int, ...], int]
    function: Callable
    settings: tuple
    values: tuple
    size: tuple[int, int]

    def signature(self) -> str:
        """Text that differs whenever the result can."""
        values = [one.tolist() if isinstance(one, np.ndarray) else one for one in self.values]
        return f'{self.function.__name__}{self.settings}{values}'


class Origin(NamedTuple):
    """What tells an image from all others, so that a result for it can be cached.

    Attributes:
        file, pixels: Hashes of its source's file and of its source's pixels, where known.
        history: A signature of each thing that has happened to it since. None if one was random.
    """

    file: bytes | None = None
    pixels: bytes | None = None
    history: tuple[str, ...] | None = None


@dataclass(eq=False)
class Source:
    """A file, or an array on the host that nobody else writes to.

    Attributes:
        read: How its loader reads files.
    """

    loaded: Loaded
    read: ReadOptions = _PLAIN_READING

    @property
    def size(self) -> tuple[int, ...]:
        return self.loaded.image.shape[:2]

    @property
    def pixel(self) -> Pixel:
        """As the first op is to find it."""
        dtype, depth, masks, to_float = self.loaded.kind
        return Pixel('float32' if to_float else DTYPE_NAMES[dtype], depth - masks, masks)

    @property
    def is_cacheable(self) -> bool:
        """Whether the cache may keep its pixels. With ``decode='device'`` workers have none.

        A load step keeps a file's pixels out by giving it a ``read`` with no cache.
        """
        keeps = self.read.cache is not None and self.read.device_kinds is not True
        return keeps and isinstance(self.loaded.image, EncodedImage)

    def origin(self, hash_pixels: bool) -> Origin:
        image, pixels = self.loaded.image, None
        if hash_pixels:
            array, (height, width) = np.ascontiguousarray(self.keep_decoded()), self.size
            # The seed tells apart images that have the same bytes in another shape.
            pixels = xxhash.xxh3_128_digest(array.data, seed=height << 32 | width << 1)
        return Origin(image.digest if isinstance(image, EncodedImage) else None, pixels, ())

    def keep_decoded(self) -> np.ndarray:
        """Its pixels, which must not be written. A file is decoded now, and never again."""
        file = self.loaded.image
        if not isinstance(file, EncodedImage):
            return file
        try:
            kept = EncodedImage(file.data, file.path, file.decoder, file.skippable, file.shape)
            kept.pixels, kept.dtype, kept.to_float = file.decode(), file.dtype, file.to_float
        except BadFileError as error:
            current_run().fail(self, error)
        self.loaded = Loaded(kept)
        return kept.pixels

    def __reduce__(self) -> tuple:
        self.keep_decoded()
        return Source, (self.loaded,)


@dataclass(eq=False)
class Resident:
    """An image that kernels have made already: one row of ``images``."""

    images: Images
    row: int
    size: tuple[int, int]
    new_kernels: NewKernels
    known_as: Origin

    @property
    def pixel(self) -> Pixel:
        return self.images.pixel

    def origin(self, hash_pixels: bool) -> Origin:
        return self.known_as


@dataclass(eq=False)
class Shared:
    """An image from which several go on, as views do. It is made once for them all."""

    image: LazyImage

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def origin(self, hash_pixels: bool) -> Origin:
        return self.image.origin(hash_pixels)


@dataclass(eq=False)
class Canvas:
    """Images, each with its top and left, on a ground of one colour; see ``Paste``.

    Attributes:
        stencil: For the last piece, a bool for each pixel. That piece then hides the others where
            it is true, and does not show elsewhere.
        blend: If the pieces lie on each other with unequal weights, those; see ``Paste.blends``.
    """

    pieces: Sequence[tuple[LazyImage, int, int]]
    fill: Any
    size: tuple[int, int]
    stencil: np.ndarray | None = None
    blend: Sequence[int] | None = None

    def origin(self, hash_pixels: bool) -> Origin:
        return Origin()


Root = Source | Resident
Base = Source | Resident | Shared | Canvas
