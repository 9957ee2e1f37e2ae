"""Opens a file for a load step: reads its header, and puts its decoding off."""

from __future__ import annotations

import math
import os
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from .. import log
from ..errors import UsageError, printable
from .decode import BadFileError, Decoder, EncodedImage, UnreadImage, bad_file
from .header import declared_size, jpeg_header
from .packing import is_packable
from .reader import READS_IN_FLIGHT
from .shared import SharedTable

DEFAULT_MAX_PIXELS = 200_000_000
_MOST_NAMED = 10  # in the log, of the bad files in a row
_FORM = struct.Struct('<QIHxc')  # height, width, channels and NumPy's letter for the type
# A file's times are coarse, so a second edit within this long may leave them as they were.
_SETTLED_NS = 3 * 10**9


@dataclass
class LoadOptions:
    """How one dataloader reads its files.

    Attributes:
        max_pixels: Refuse a larger image from its header.
        skip: Skip bad files, whatever the stock step's ``ignore_empty`` says.
        skipped: Counts skipped files, a cell per worker, in shared memory. None where no file may
            be skipped.
        shapes: Remembers each file's hash and shape, so that one in the image cache need not be
            read or decoded.
        reads_in_flight: How many distant files a worker reads at once.
        tries: After how many bad files in a row the dataset gives up.
        in_a_row: Those that this process has skipped since it last loaded one.
    """

    max_pixels: int = DEFAULT_MAX_PIXELS
    skip: bool = False
    skipped: torch.Tensor | None = None
    shapes: SharedTable | None = None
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
        read: Gives a file's bytes, and raises BadFileError.
        is_local: Whether that reads the local file of the name, whose times then tell of an edit.
        to_float, skippable: See ``EncodedImage``.
    """

    options: LoadOptions
    read: Callable[[str], bytes]
    decoder: Decoder
    is_local: bool = False
    to_float: bool = False
    skippable: bool = False

    def decoded(self, path: str) -> np.ndarray:
        """The image, decoded now."""
        return self._as_asked(self._load(path, defer=False))

    def put_off(self, path: str) -> np.ndarray | EncodedImage:
        """An EncodedImage if the kernels can take it. A file that is as it was is not read."""
        known = self.options.shapes
        stamp = self._stamp(path) if known is not None and self.is_local else None
        if stamp is None or known is None:
            return self._as_asked(self._load(path, True))
        if (digest := known.get(stamp)) and (form := known.get(digest)):
            load: Any = partial(self._load, path, True)
            unread = UnreadImage(load, path, self.decoder, self.skippable, digest)
            unread.to_float = self.to_float
            return _with_form(unread, form)
        image = self._load(path, True)
        if isinstance(image, EncodedImage):
            known.put(image.digest, _form_of(image))
            known.put(stamp, image.digest)
        return self._as_asked(image)

    def _as_asked(self, image: Any) -> Any:
        return image.astype(np.float32) if self.to_float and type(image) is np.ndarray else image

    def _stamp(self, path: str) -> bytes | None:
        """A key that any edit of a local file changes. None where that cannot be relied on."""
        try:
            descriptor = os.open(path, os.O_RDONLY)  # NFS renews a file's times when it is opened
        except (OSError, ValueError):  # reading it will say why
            return None
        try:
            file = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if time.time_ns() - file.st_ctime_ns < _SETTLED_NS:
            return None
        state = path, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
        return xxhash.xxh3_128_digest(repr((state, self.decoder, self.to_float)).encode())

    def _load(self, path: str, defer: bool) -> np.ndarray | EncodedImage:
        data = self.read(path)
        file, header = EncodedImage(data, path, self.decoder, self.skippable), jpeg_header(data)
        file.to_float, shapes = self.to_float, self.options.shapes
        # A JPEG with no end marker is likely to be refused, which costs least before it has a place
        # in a batch.
        if header and self.decoder.is_opencv_colour and data.rfind(b'\xff\xd9') > header.scan:
            self._check_size(header.size, path)
            file.shape, file.header = (*header.size, 3), header
            return file if defer else file.decode()
        if defer and shapes is not None and (form := shapes.get(file.digest)):
            return _with_form(file, form)
        self._check_size(header.size if header else declared_size(data), path)
        image = self.decoder(data, path)
        self._check_size(image.shape[:2], path)
        if not (defer and is_packable(image)):
            return image
        file.pixels = np.atleast_3d(image)
        file.shape, file.dtype = file.pixels.shape, file.pixels.dtype
        if shapes is not None:
            shapes.put(file.digest, _form_of(file))
        return file

    def _check_size(self, size: tuple[int, ...] | None, path: str) -> None:
        if size is not None and size[0] * size[1] > self.options.max_pixels:
            raise bad_file(
                path,
                f'it has {size[1]} x {size[0]} pixels, and gpuaug.max_pixels is '
                f'{self.options.max_pixels:,}',
            )


def _form_of(image: EncodedImage) -> bytes:
    return _FORM.pack(*image.shape, image.dtype.char.encode())


def _with_form(image: EncodedImage, form: bytes) -> EncodedImage:
    *shape, letter = _FORM.unpack(form)
    image.shape, image.dtype = tuple(shape), np.dtype(letter)
    return image
