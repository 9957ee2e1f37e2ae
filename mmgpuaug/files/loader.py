"""The load step under GpuAugRunner."""

from __future__ import annotations

import math
import os
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import xxhash
from mmcv import transforms as stock
from mmengine import fileio

from .. import log
from ..errors import UsageError, printable
from .decode import BadFileError, EncodedImage, UnreadImage, bad_file, decode_as_stock
from .header import declared_size, jpeg_header
from .packing import is_packable
from .shared import SharedTable

DEFAULT_MAX_PIXELS = 200_000_000
_MOST_NAMED = 10  # in the log, of the bad files in a row
_FORM = struct.Struct('<QIHxc')  # height, width, channels and NumPy's letter for the type
# A file's times are coarse, so a second edit within this long may leave them as they were.
_SETTLED_NS = 3 * 10**9
_LOCAL = fileio.get_file_backend('.')  # fileio.get would look it up for each file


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
        tries: After how many bad files in a row the dataset gives up.
        in_a_row: Those that this process has skipped since it last loaded one.
    """

    max_pixels: int = DEFAULT_MAX_PIXELS
    skip: bool = False
    skipped: torch.Tensor | None = None
    shapes: SharedTable | None = None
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


class LoadImageFromFile(stock.LoadImageFromFile):
    """mmcv's step of this name, with its arguments and its pixels.

    It decodes plain JPEGs sooner, refuses an oversized image from its header, and names the file
    in every error.
    """

    options = LoadOptions()

    @property
    def skips(self) -> bool:
        """Whether a bad file gives way to another sample."""
        return self.options.skipped is not None and (self.options.skip or self.ignore_empty)

    def transform(self, results: dict, defer: bool = False) -> dict | None:
        """With ``defer``, ``results['img']`` is an EncodedImage if the kernels can take it."""
        try:
            image = self.load(str(results['img_path']), defer)
        except BadFileError as error:
            return self._skip(error)
        self.options.in_a_row.clear()
        results['img'] = image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results

    def decoded(self, results: dict) -> dict | None:
        """``results`` as ``transform`` gives it without ``defer``."""
        file = results.get('img')
        if not isinstance(file, EncodedImage):
            return results
        try:
            image = file.decode()
        except BadFileError as error:
            return self._skip(error)
        image = image[..., 0] if image.shape[2] == 1 else image
        return {**results, 'img': image.astype(np.float32) if file.to_float else image}

    def _skip(self, error: BadFileError) -> dict | None:
        if not self.skips:
            raise error
        self.options.count_skipped(error)
        return None

    def load(self, path: str, defer: bool = False) -> np.ndarray | EncodedImage:
        image = self._known(path) if defer else self._load(path, False)
        if not self.to_float32:
            return image
        if isinstance(image, EncodedImage):
            image.to_float = True
            return image
        return image.astype(np.float32)

    def _known(self, path: str) -> np.ndarray | EncodedImage:
        """A file that is as it was is not read."""
        known = self.options.shapes
        stamp = self._stamp(path) if known is not None else None
        if stamp is None or known is None:
            return self._load(path, True)
        if (digest := known.get(stamp)) and (form := known.get(digest)):
            settings, load = (
                (self.color_type, self.imdecode_backend),
                partial(self._load, path, True),
            )
            return _with_form(UnreadImage(load, path, settings, self.skips, digest), form)  # type: ignore[arg-type]
        image = self._load(path, True)
        if isinstance(image, EncodedImage):
            known.put(image.digest, _form_of(image))
            known.put(stamp, image.digest)
        return image

    def _stamp(self, path: str) -> bytes | None:
        """A key that any edit of a local file changes. None where that cannot be relied on."""
        if self.backend_args is not None or getattr(self, 'file_client_args', None) is not None:
            return None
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
        times, settings = (
            (file.st_mtime_ns, file.st_ctime_ns),
            (self.color_type, self.imdecode_backend, self.to_float32),
        )
        return xxhash.xxh3_128_digest(
            repr((path, file.st_ino, file.st_size, times, settings)).encode()
        )

    def _load(self, path: str, defer: bool) -> np.ndarray | EncodedImage:
        data, settings = self._read(path), (self.color_type, self.imdecode_backend)
        file, header = EncodedImage(data, path, settings, self.skips), jpeg_header(data)
        file.to_float, shapes = self.to_float32, self.options.shapes
        # A JPEG with no end marker is likely to be refused, which costs least before it has a place
        # in a batch.
        if header and settings == ('color', 'cv2') and data.rfind(b'\xff\xd9') > header.scan:
            self._check_size(header.size, path)
            file.shape, file.header = (*header.size, 3), header
            image = file if defer else file.decode()
        elif defer and shapes is not None and (form := shapes.get(file.digest)):
            image = _with_form(file, form)
        else:
            self._check_size(header.size if header else declared_size(data), path)
            image = decode_as_stock(data, path, *settings)
            self._check_size(image.shape[:2], path)
            if defer and is_packable(image):
                file.pixels = np.atleast_3d(image)
                file.shape, file.dtype, image = file.pixels.shape, file.pixels.dtype, file
                if shapes is not None:
                    shapes.put(file.digest, _form_of(file))
        return image

    def _read(self, path: str) -> bytes:
        try:
            if getattr(self, 'file_client_args', None) is not None:
                data = fileio.FileClient.infer_client(self.file_client_args, path).get(path)
            elif self.backend_args is None and '://' not in path:
                data = _LOCAL.get(path)
            else:
                data = fileio.get(path, backend_args=self.backend_args)
        except (OSError, ValueError) as error:  # the second for a name that no file can have
            raise bad_file(path, getattr(error, 'strerror', None) or str(error)) from error
        if not data:
            raise bad_file(path, 'the file is empty')
        return bytes(data)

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
