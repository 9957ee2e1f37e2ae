"""The adapter of mmcv's load step. It reads a file's header, and leaves the decoding for later."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, NoReturn

import cv2
import mmcv
import numpy as np
from mmengine import fileio

from ...files import BadFileError, LoadOptions, Opener, is_packable
from ...files.decode import UNDECODABLE, bad_file
from ...files.formats import INSTALL_HEIF, boxed_format, has_heif_reader
from ...kernels.memory import is_out_of_memory
from ...lazy import Adapter, LazyImage, current_run
from ...lazy.record import Outcome
from ...lazy.results import put_down
from .adapting import adapts

_READ_LOCAL = fileio.LocalBackend.get


class MmcvDecoder(NamedTuple):
    """Gives stock's pixels. AVIF and HEIC files that OpenCV cannot read go to Pillow."""

    color_type: str = 'color'
    backend: str = 'cv2'

    def __repr__(self) -> str:
        return repr(tuple(self))

    @property
    def is_opencv_colour(self) -> bool:
        return self == ('color', 'cv2')

    def __call__(self, data: bytes, path: str) -> np.ndarray:
        boxed, backend = boxed_format(data), self.backend
        if boxed == 'HEIC' and not has_heif_reader():
            raise bad_file(path, f'it is a HEIC image, which needs {INSTALL_HEIF}')
        if boxed == 'HEIC' or (boxed and not cv2.haveImageWriter('.avif')):
            backend = 'pillow'
        try:
            image = mmcv.imfrombytes(data, flag=self.color_type, backend=backend)
        except Exception as error:  # Pillow's readers raise many kinds
            if is_out_of_memory(error):
                raise
            problem = (
                f'it cannot be decoded ({str(error).strip()})' if data else 'the file is empty'
            )
            raise bad_file(path, problem) from error
        if image is None:
            raise bad_file(path, UNDECODABLE)
        return image


def skips_bad_files(step: Any, options: LoadOptions) -> bool:
    """Whether a bad file of this load step gives way to another sample."""
    return options.skipped is not None and (options.skip or step.ignore_empty)


def opener_of(step: Any, path: str, options: LoadOptions) -> Opener:
    """What opens ``path`` as a stock ``LoadImageFromFile`` would, through the user's backend."""
    try:
        if getattr(step, 'file_client_args', None) is not None:
            backend = fileio.FileClient.infer_client(step.file_client_args, path)
        else:
            backend = fileio.get_file_backend(
                path, backend_args=step.backend_args, enable_singleton=True
            )
    except ValueError as error:  # a prefix that no backend has
        raise bad_file(path, str(error)) from error
    return Opener(
        options,
        partial(_read, backend),
        MmcvDecoder(step.color_type, step.imdecode_backend),
        getattr(backend.get, '__func__', None) is _READ_LOCAL,
        step.to_float32,
        skips_bad_files(step, options),
    )


def load_image(path: str) -> np.ndarray:
    """A file as 8-bit BGR. An error names it."""
    return opener_of(mmcv.LoadImageFromFile(), path, LoadOptions()).decoded(path)


def _read(backend: Any, path: str) -> bytes:
    try:
        return bytes(backend.get(path))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise bad_file(path, getattr(error, 'strerror', None) or str(error)) from error


def _raise_as_stock(error: BadFileError) -> NoReturn:
    """The dataset's own ``except`` gets stock's error. If that passes, the user gets ours."""
    stock: Any = error.__cause__ or (
        AssertionError(error) if error.problem == UNDECODABLE else error
    )
    if stock is not error:
        stock.bad_file = error
    raise stock from None


@adapts(mmcv.LoadImageFromFile)
class LoadImageFromFile(Adapter):
    draws = needs_image = False
    outcome = Outcome.OPENED

    def declines(self, image: LazyImage) -> str:
        return ''

    def transform(self, results: dict) -> dict | None:
        run, path = current_run(), str(results['img_path'])
        try:
            opener = opener_of(self, path, run.load)
            image: Any = opener.put_off(path) if run.defers and run.lazy else opener.decoded(path)
        except BadFileError as error:
            if not skips_bad_files(self, run.load):
                _raise_as_stock(error)
            run.load.count_skipped(error)
            return None
        run.load.in_a_row.clear()
        put_down(results)
        results['img'] = (
            LazyImage.of(image, 0, run.read) if run.lazy and is_packable(image) else image
        )
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results
