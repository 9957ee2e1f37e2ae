"""Decoding on the host, with the pixels of stock ``LoadImageFromFile``."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import mmcv
import numpy as np
import simplejpeg

from ..errors import UsageError
from .header import JpegHeader


class BadFileError(UsageError):
    """A file that is missing, broken or too large; ``problem`` says which."""

    path = problem = ''


def bad_file(path: str, problem: str) -> BadFileError:
    error = BadFileError(
        f'Cannot load {path}: {problem}. Mend or remove the file; `python -m mmgpuaug doctor '
        "CONFIG --scan` lists all such files. gpuaug = dict(on_bad_file='skip') skips them in "
        'training.'
    )
    error.path, error.problem = path, problem
    return error


def decode_as_stock(
    data: bytes, path: str, color_type: str = 'color', backend: str = 'cv2'
) -> np.ndarray:
    try:
        image = mmcv.imfrombytes(data, flag=color_type, backend=backend)
    except (cv2.error, OSError, SyntaxError) as error:
        if getattr(error, 'code', None) == cv2.Error.StsNoMem:
            raise
        raise bad_file(path, f'it cannot be decoded ({str(error).strip()})') from error
    if image is None:
        raise bad_file(path, 'it is truncated, damaged or not an image')
    return image


@dataclass
class EncodedImage:
    """A plain JPEG whose decoding is put off until the batch's buffer exists.

    Attributes:
        keep: Put it off further, to the device.
        skippable: Whether another sample may take its place if it cannot be decoded.
    """

    data: bytes
    header: JpegHeader
    path: str
    keep: bool = False
    skippable: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.header.size, 3)

    def decode(self, out: np.ndarray | None = None) -> np.ndarray:
        """The upright BGR image, written straight to the flat array ``out`` if there is one."""
        if self.header.orientation == 1:
            try:
                return simplejpeg.decode_jpeg(self.data, 'BGR', buffer=out)
            except ValueError:  # it gives up at damage that OpenCV may read past
                pass
        image = decode_as_stock(self.data, self.path)
        if out is not None:
            out[:] = image.ravel()
        return image
