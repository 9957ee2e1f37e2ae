"""An image whose pixels are not made yet, for stock's own steps to work on.

mmseg's and mmdet's steps keep their boxes, labels and metainfo in step with the image, and may drop
a sample. So they run in the worker as ever, with their own draws, and only the pixels wait: the
image notes what is asked of it, and the notes of a batch become its Plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..files import EncodedImage, Loaded, pixel_of
from ..structures import Border, Interp, Pixel, Plan


@dataclass(eq=False)
class Source:
    """A loaded image.

    Attributes:
        reused: Whether a step keeps it for later samples.
    """

    loaded: Loaded
    reused: bool = False

    def keep_decoded(self) -> None:
        """Decode its file now, and never again."""
        file = self.loaded.image
        if isinstance(file, EncodedImage) and (file.pixels is None or file.header is not None):
            kept = EncodedImage(file.data, file.path, file.settings, shape=file.shape)
            kept.pixels, kept.dtype, kept.to_float = file.decode(), file.dtype, file.to_float
            self.loaded = Loaded(kept)


class Canvas(NamedTuple):
    """Images, each with its top and left, on a ground of one colour; see ``Paste``."""

    pieces: Sequence[tuple[Traced, int, int]]
    fill: Any
    size: tuple[int, int]


class Tinted(NamedTuple):
    """An image, and its row of a ``Tint``."""

    image: Traced
    amounts: tuple


@dataclass(frozen=True, eq=False)
class Traced:
    """It has an array's ``shape`` and can be sliced, which is all that crops and flips need.

    Attributes:
        flat: Whether stock's array would have no channel axis.
        notes: What follows ``base``: methods of a Plan, each with its arguments after ``index``,
            for this one image.

    Example:
        >>> image = Traced.of(np.zeros((30, 40, 3), np.uint8)).resized((20, 10))[5:, ::-1]
        >>> image.shape, [method.__name__ for method, _ in image.notes]
        ((15, 10, 3), ['scale', 'crop', 'flip'])
    """

    base: Source | Canvas | Tinted
    size: tuple[int, int]
    pixel: Pixel
    flat: bool = False
    notes: tuple[tuple[Callable, tuple], ...] = ()

    @classmethod
    def of(cls, image: Traced | np.ndarray | EncodedImage) -> Traced:
        """The image must be packable."""
        if isinstance(image, Traced):
            return image
        pixel, (height, width) = pixel_of(dict(img=image)), image.shape[:2]
        if isinstance(image, EncodedImage):
            return cls(Source(Loaded(image)), (height, width), pixel, pixel.channels == 1)
        return cls(Source(Loaded(np.atleast_3d(image))), (height, width), pixel, image.ndim == 2)

    @classmethod
    def pasted(cls, pieces: Sequence[tuple[Traced, int, int]], size: Any, fill: Any = 0) -> Traced:
        size = int(size[0]), int(size[1])
        return cls(Canvas(pieces, fill, size), size, Pixel())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size if self.flat else (*self.size, self.pixel.channels)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_bgr(self) -> bool:
        return self.pixel == Pixel()

    def __deepcopy__(self, memo: dict) -> Traced:
        return self

    def __getitem__(self, key: tuple) -> Traced:
        """Only slices of rows and of columns, with a step of 1 or -1."""
        down, across = (range(n)[part] for n, part in zip(self.size, key, strict=False))
        whole = all(part in (..., slice(None)) for part in key[2:])
        if not (whole and down and across and abs(down.step) == abs(across.step) == 1):
            raise IndexError(f'{key} is no crop or flip that leaves a pixel.')
        image, size = self, (len(down), len(across))
        if size != self.size:
            corner = min(down[0], down[-1]), min(across[0], across[-1])
            image = image.noted(Plan.crop, corner, size, size=size)
        mirrored = down.step < 0, across.step < 0
        return image.noted(Plan.flip, mirrored) if any(mirrored) else image

    def noted(self, method: Callable, *arguments: Any, size: Any = None) -> Traced:
        size = self.size if size is None else (int(size[0]), int(size[1]))
        return replace(self, size=size, notes=(*self.notes, (method, arguments)))

    def resized(self, size: tuple[int, int], interp: Interp = Interp.CV2_BILINEAR) -> Traced:
        size = max(size[0], 1), max(size[1], 1)
        resized = self if size == self.size else self.noted(Plan.scale, size, interp, size=size)
        return resized._as_opencv_returns_it()

    def padded(
        self, size: Any, fill: Any, corner: Any = (0, 0), border: Border = Border.CONSTANT
    ) -> Traced:
        """At ``corner`` of an image that is no smaller than ``size``."""
        size = np.maximum(size, np.add(corner, self.size))
        if tuple(size) != self.size:
            after = size - corner - self.size
            return self.noted(
                Plan.pad, corner, after, np.resize(fill, self.pixel.channels), border, size=size
            )._as_opencv_returns_it()
        return self._as_opencv_returns_it()

    def sources(self) -> list[Source]:
        if isinstance(self.base, Source):
            return [self.base]
        if isinstance(self.base, Tinted):
            return self.base.image.sources()
        return [source for image, _, _ in self.base.pieces for source in image.sources()]

    def _as_opencv_returns_it(self) -> Traced:
        return replace(self, flat=True) if self.pixel.channels == 1 else self
