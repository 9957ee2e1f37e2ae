"""Opens a file for a load step: reads its header, and puts its decoding off."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from .. import log
from ..errors import UsageError, printable
from ..kernels.memory import is_out_of_memory
from .backends import Address, Backend
from .decode import BadFileError, Decoder, EncodedImage, bad_file
from .header import JpegHeader, declared_size, jpeg_header
from .packing import is_packable
from .reader import READS_IN_FLIGHT, File, Reader, entry_key

DEFAULT_MAX_PIXELS = 200_000_000
_MOST_NAMED = 10  # in the log, of the bad files in a row
# An image's digest, height, width and channels, and NumPy's letter for its type.
_FORM = struct.Struct('<16sQIHc')
_SMALL_IMAGE = 1024  # bytes. A cache with no room for that has no use for the form of a new file


@dataclass
class LoadOptions:
    """How one dataloader reads its files.

    Attributes:
        max_pixels: Refuse a larger image from its header.
        skip: Skip bad files, whatever the stock step's ``ignore_empty`` says.
        skipped: Counts skipped files, a cell per worker, in shared memory. None where no file may
            be skipped.
        reads_in_flight: How many distant files a worker reads at once.
        tries: After how many bad files in a row the dataset gives up.
        in_a_row: Those that this process has skipped since it last loaded one.
    """

    max_pixels: int = DEFAULT_MAX_PIXELS
    skip: bool = False
    skipped: torch.Tensor | None = None
    reads_in_flight: int = READS_IN_FLIGHT
    tries: float = math.inf
    in_a_row: list[tuple[str, str]] = field(default_factory=list)

    def count_skipped(self, error: BadFileError) -> None:
        self.in_a_row.append((error.path, error.problem))
        if len(self.in_a_row) == self.tries:
            bad, self.in_a_row = self.in_a_row, []
            raise nothing_to_load(bad)
        if len(self.in_a_row) <= _MOST_NAMED:
            log.warn_once(f'skipping {printable(error.path)}: {error.problem}.')
        worker = torch.utils.data.get_worker_info()
        assert self.skipped is not None
        self.skipped[worker.id % len(self.skipped) if worker else 0] += 1


def nothing_to_load(bad: Sequence[tuple[str, str]]) -> UsageError:
    """The error after so many of these paths, each with its problem, that no more are tried."""
    return UsageError(
        f'No usable file was found in {len(bad)} tries, of {len(dict(bad))} different file(s). The '
        f"first was {printable(bad[0][0])}: {bad[0][1]}. Check the dataset's data_root and "
        'data_prefix; `python -m mmgpuaug doctor CONFIG --scan` lists every bad file.'
    )


@dataclass
class Opener:
    """Opens the files of one load step. It refuses an oversized image from its header.

    Attributes:
        to_float, skippable: See ``EncodedImage``.
        turns: Whether the decoder turns a JPEG upright by its EXIF.
    """

    options: LoadOptions
    reader: Reader
    backend: Backend
    decoder: Decoder
    to_float: bool = False
    skippable: bool = False
    turns: bool = True

    def decoded(self, path: str) -> np.ndarray:
        """The image, decoded now."""
        file = self.reader.open(Address(self.backend, path))
        return self._as_asked(self._load(file, defer=False))

    def put_off(self, path: str) -> np.ndarray | EncodedImage:
        """An EncodedImage if the kernels can take it. A file that the cache knows is not read."""
        file = self.reader.open(Address(self.backend, path))
        if file.believed and file.content is None:
            unread = UnreadImage(partial(self._load, file, True), path, self)
            if self._recall_form(file, unread):
                return unread
        return self._as_asked(self._load(file, defer=True))

    def keeps_pixels(self, path: str) -> bool:
        """Whether the cache is to keep the image. If not, it keeps the file."""
        return not self.reader.keeps_bytes_of(Address(self.backend, path))

    def _as_asked(self, image: Any) -> Any:
        return image.astype(np.float32) if self.to_float and type(image) is np.ndarray else image

    def _load(self, file: File, defer: bool) -> np.ndarray | EncodedImage:
        image = EncodedImage(_read(file), file.address.path, self.decoder, self.skippable)
        image.to_float = self.to_float
        try:
            return self._examined(file, image, defer)
        except BadFileError:
            file.forget()
            raise

    def _examined(self, file: File, image: EncodedImage, defer: bool) -> np.ndarray | EncodedImage:
        """The image with its shape, which its header, the cache or else its decoding tells."""
        data, path, header = image.data, image.path, jpeg_header(image.data, self.turns)
        # A JPEG with no end marker is likely to be refused, which costs least before it has a place
        # in a batch.
        if header and self.decoder.is_opencv_colour and data.rfind(b'\xff\xd9') > header.scan:
            self._check_size(header.size, path)
            image.shape, image.header = (*header.size, 3), header
            if not defer:
                return image.decode()
            if file.record is not None and not file.kept_as_bytes:  # next time it may not be read
                self._keep_form(file, image)
            return image
        if defer and self._recall_form(file, image):
            return image
        self._check_size(header.size if header else declared_size(data), path)
        pixels = self.decoder(data, path)
        self._check_size(pixels.shape[:2], path)
        if not (defer and is_packable(pixels)):
            return pixels
        image.pixels = np.atleast_3d(pixels)
        image.shape, image.dtype = image.pixels.shape, image.pixels.dtype
        self._keep_form(file, image)
        return image

    def _form_key(self, file: File) -> bytes:
        return entry_key('form', file.digest, self.decoder, self.to_float)

    def _keep_form(self, file: File, image: EncodedImage) -> None:
        store = self.reader.store
        if store is not None and store.has_room(_SMALL_IMAGE):
            form = _FORM.pack(image.digest, *image.shape, image.dtype.char.encode())
            store.put_bytes(self._form_key(file), form)

    def _recall_form(self, file: File, image: EncodedImage) -> bool:
        """Give the image the digest, shape and type that the cache has for it, if it has them."""
        store = self.reader.store
        form = None if store is None else store.get_bytes(self._form_key(file))
        if form is None:
            return False
        image.digest, *shape, letter = _FORM.unpack(form)
        image.shape, image.dtype = tuple(shape), np.dtype(letter)
        self._check_size(image.shape, image.path)  # an earlier run may have allowed more
        return True

    def _check_size(self, size: tuple[int, ...] | None, path: str) -> None:
        if size is not None and size[0] * size[1] > self.options.max_pixels:
            raise bad_file(
                path,
                f'it has {size[1]} x {size[0]} pixels, and gpuaug.max_pixels is '
                f'{self.options.max_pixels:,}',
            )


class UnreadImage(EncodedImage):
    """A distant file that the cache knows. It is read only if its pixels are not there."""

    def __init__(self, load: Callable[[], Any], path: str, opener: Opener) -> None:
        self._load, self.path, self.decoder = load, path, opener.decoder
        self.skippable, self.to_float = opener.skippable, opener.to_float

    @cached_property
    def _image(self) -> EncodedImage:
        image = self._load()
        if getattr(image, 'digest', None) != self.digest:
            raise bad_file(self.path, 'it changed while its batch was being made')
        return image

    data = property(lambda self: self._image.data)  # type: ignore[assignment]
    pixels = property(lambda self: self._image.pixels)  # type: ignore[assignment]

    @property
    def header(self) -> JpegHeader | None:  # type: ignore[override]
        try:
            return self._image.header
        except BadFileError:  # it comes again with the decoding, where a sample can be fetched anew
            return None


def _read(file: File) -> bytes:
    try:
        return file.data
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise bad_file(file.address.path, getattr(error, 'strerror', None) or str(error)) from error
