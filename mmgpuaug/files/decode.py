"""Decoding on the host, with the pixels of the library's own load step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np
import simplejpeg
import xxhash

from ..errors import UsageError, printable
from ..kernels import host_buffer
from ..kernels.cpu.geometry import by_rows
from ..plan import Jpeg
from ..plan.images import stored_window, upright
from . import nvcodec
from .header import JpegHeader

_UNUSED_APP_MARKER = 0xEF
_BYTES = np.dtype(np.uint8)
UNDECODABLE = 'it is truncated, damaged or not an image'


class BadFileError(UsageError):
    """A file that is missing, broken or too large; ``problem`` says which."""

    path = problem = ''


def bad_file(path: str, problem: str) -> BadFileError:
    error = BadFileError(
        f'Cannot load {printable(path)}: {problem}. Mend or remove the file; '
        '`python -m mmgpuaug doctor CONFIG --scan` lists all such files. '
        "gpuaug = dict(on_bad_file='skip') skips them in training."
    )
    error.path, error.problem = path, problem
    return error


class Decoder(Protocol):
    """How a library turns a file into an array. Its ``repr`` is part of the file's digest."""

    @property
    def is_opencv_colour(self) -> bool:
        """Whether a plain JPEG comes out as from ``cv2.imread``, but for any turn by its EXIF.

        Our own decoders then give its pixels.
        """

    def __call__(self, data: bytes, path: str) -> np.ndarray:
        """Raises BadFileError, from the library's own error if that raises one."""


def decode_stored(data: np.ndarray, jpeg: Jpeg) -> np.ndarray:
    """The window of a file from :meth:`EncodedImage.write_encoded`, as the file stores it."""
    image = cv2.imdecode(data, cv2.IMREAD_COLOR)
    if image is None:
        raise bad_file(jpeg.path, UNDECODABLE)
    _check_shape(upright(image, jpeg.orientation).shape[:2], jpeg.whole, jpeg.path)
    top, left, height, width = jpeg.window
    return image[top : top + height, left : left + width]


def _check_shape(decoded: tuple[int, ...], declared: tuple[int, ...], path: str) -> None:
    if decoded != declared:
        raise bad_file(path, f'its header gives the shape {declared}, and it decodes to {decoded}')


@dataclass(eq=False)
class EncodedImage:
    """A file whose decoding is put off until the batch's plan says what is needed of it.

    Attributes:
        skippable: Whether another sample may take its place if it cannot be decoded.
        shape: H x W x C, upright.
        header: None unless it is a plain JPEG, to be loaded in the usual way.
        pixels: The image, if it had to be decoded to learn its shape.
        to_float: Whether the steps are to find it as float32. It travels as ``dtype``.
    """

    data: bytes
    path: str
    decoder: Decoder
    skippable: bool = False
    shape: tuple[int, ...] = ()
    header: JpegHeader | None = None
    pixels: np.ndarray | None = None
    dtype: np.dtype = _BYTES
    to_float: bool = False

    @cached_property
    def digest(self) -> bytes:
        """Differs whenever the decoded image can."""
        seed = xxhash.xxh32_intdigest(repr(self.decoder).encode()) + self.to_float
        return xxhash.xxh3_128_digest(self.data, seed)

    @property
    def can_stop_early(self) -> bool:
        """Whether its top rows can be had without decoding the others."""
        header = self.header
        return header is not None and header.orientation == 1 and 'progressive' not in header.kind

    def decode(self, out: np.ndarray | None = None) -> np.ndarray:
        """The upright image, written straight to the flat bytes ``out`` if there are such."""
        image = self.pixels
        if self.header is not None and self.header.orientation == 1:
            out = host_buffer(self.shape[0] * self.shape[1] * 3).numpy() if out is None else out
            if self._decode_whole(out.reshape(self.shape)):
                return out.reshape(self.shape)
        if image is None:
            image = np.atleast_3d(self.decoder(self.data, self.path))
            _check_shape(image.shape, self.shape, self.path)
        if out is not None:
            out.view(self.dtype)[:] = image.ravel()
        return image

    def decode_window(self, corner: np.ndarray, size: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write a window of a plain JPEG to the flat ``out``, turned as the file stores it.

        Returns its upright view.
        """
        assert self.header is not None
        window = stored_window(corner, size, self.header.size, self.header.orientation)
        stored = out.reshape(*window[2:], 3)
        view = upright(stored, self.header.orientation)
        is_top = corner[0] == 0 and size[1] == self.shape[1] and self.can_stop_early
        if is_top or view.shape == self.shape:
            done = self._decode_whole(stored)
        else:
            # All scans of a progressive file must be read, and a cut one is smoothed in other ways.
            decoder = None if 'progressive' in self.header.kind else nvcodec.window_decoder()
            done = decoder is not None and decoder.decode_into(self.data, window, stored)
        if not done:
            view[...] = self.decode()[corner[0] :, corner[1] :][: size[0], : size[1]]
        return view

    def window(self, corner: np.ndarray, size: np.ndarray) -> np.ndarray:
        """A window of a plain JPEG, upright."""
        return by_rows(self.decode_window(corner, size, host_buffer(3 * int(size.prod())).numpy()))

    def write_encoded(self, corner: np.ndarray, size: np.ndarray, out: np.ndarray) -> Jpeg:
        """Copy a plain JPEG to ``out``, for the device to decode a window of it."""
        header = self.header
        assert header is not None
        out[:] = np.frombuffer(self.data, dtype=np.uint8)
        # Hide the EXIF from any decoder: the turn is free as part of the resample.
        out[header.exif_markers] = _UNUSED_APP_MARKER
        window = stored_window(corner, size, header.size, header.orientation)
        return Jpeg(len(out), header.orientation, self.path, header.size, window, header.kind)

    def _decode_whole(self, stored: np.ndarray) -> bool:
        """Decode whole rows from the top, as many as ``stored`` has."""
        assert self.header is not None
        data, is_all = self.data, stored.size == math.prod(self.shape)
        if not is_all:  # told that the image ends there, libjpeg skips the rest, with a warning
            at = self.header.height_at
            data = b''.join([data[:at], len(stored).to_bytes(2, 'big'), memoryview(data)[at + 2 :]])
        try:
            decoded = simplejpeg.decode_jpeg(data, 'BGR', buffer=stored, strict=is_all)
            return decoded.shape == stored.shape
        except ValueError:  # it gives up at damage that OpenCV may read past
            return False
