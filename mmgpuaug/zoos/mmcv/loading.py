"""The adapter of mmcv's load step. It reads a file's header, and leaves the decoding for later."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import cv2
import mmcv
import numpy as np
from mmengine import fileio

from ...compat.functions import is_replaced
from ...files import BadFileError, LoadOptions, Opener, is_packable
from ...files.backends import Address
from ...files.decode import UNDECODABLE, bad_file
from ...files.formats import INSTALL_HEIF, boxed_format, has_heif_reader
from ...files.reader import Reader
from ...kernels.memory import is_out_of_memory
from ...lazy import LazyImage, current_run
from ...lazy.record import Outcome
from ...lazy.results import put_down
from ...loader.ahead import LoadsFiles
from .adapting import adapts
from .backends import backend_of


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


def opener_of(step: Any, path: str, options: LoadOptions, reader: Reader | None = None) -> Opener:
    """What opens ``path`` as a stock ``LoadImageFromFile`` would, through the user's backend."""
    try:
        backend = backend_of(step, path)
    except ValueError as error:  # a prefix that no backend has
        raise bad_file(path, str(error)) from error
    return Opener(
        options,
        reader or Reader(),
        backend,
        MmcvDecoder(step.color_type, decoding_library(step.imdecode_backend)),
        step.to_float32,
        skips_bad_files(step, options),
    )


def decoding_library(asked: str | None) -> str:
    """A step that names none gets the one that ``mmcv.use_backend`` has set."""
    return asked or mmcv.image.io.imread_backend


def load_image(path: str) -> np.ndarray:
    """A file as 8-bit BGR. An error names it."""
    return opener_of(mmcv.LoadImageFromFile(), path, LoadOptions()).decoded(path)


def _raise_as_stock(error: BadFileError) -> NoReturn:
    """The dataset's own ``except`` gets stock's error. If that passes, the user gets ours."""
    stock: Any = error.__cause__ or (
        AssertionError(error) if error.problem == UNDECODABLE else error
    )
    if stock is not error:
        stock.bad_file = error
    raise stock from None


@adapts(mmcv.LoadImageFromFile)
class LoadImageFromFile(LoadsFiles):
    draws = needs_image = False
    outcome = Outcome.OPENED

    def declines(self, image: LazyImage) -> str:
        return ''

    def files_of(self, info: dict) -> list[Address]:
        path = str(info['img_path'])
        return [Address(backend_of(self, path), path)]

    def transform(self, results: dict) -> dict | None:
        if is_replaced(mmcv.imfrombytes) or is_replaced(fileio.get):
            put_down(results)
            return super().transform(results)  # type: ignore[misc]
        run, path = current_run(), str(results['img_path'])
        try:
            opener = opener_of(self, path, run.load, run.reader())
            image: Any = opener.put_off(path) if run.defers and run.lazy else opener.decoded(path)
        except BadFileError as error:
            if not skips_bad_files(self, run.load):
                _raise_as_stock(error)
            run.load.count_skipped(error)
            return None
        run.load.in_a_row.clear()
        put_down(results)
        read = run.read if opener.keeps_pixels(path) else replace(run.read, cache=None)
        results['img'] = LazyImage.of(image, 0, read) if run.lazy and is_packable(image) else image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results
