"""The optional nvImageCodec, which decodes windows of JPEGs on the host, and batches on a GPU."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from .. import log
from ..plan import Jpeg

INSTALL = "pip install 'nvidia-nvimgcodec-cu13[nvjpeg]', or -cu12 if torch is built for CUDA 12"
# Decoders interpolate the colour of a window's outermost pixels otherwise than in the whole image.
WINDOW_MARGIN = 2
_NO_DEVICE = -99999
_EXTENSIONS = 'NVIMGCODEC_EXTENSIONS_PATH'
# libjpeg's colour upsampling, which stock has. Without the second option, an nvJPEG before 13.2
# refuses it for windows, because of those outermost pixels.
_OPTIONS = ':fancy_upsampling=1 :enable_roi_fancy_upsampling=1'

# Top, left, height and width, in the orientation that the file stores.
Window = Sequence[int]


@functools.cache
def library() -> Any:
    """The module, or None."""
    # It would report each damaged file, without its name.
    os.environ.setdefault('PYNVIMGCODEC_VERBOSITY', '0')
    try:
        with _only_jpeg_extensions():
            from nvidia import nvimgcodec
    except ImportError:
        return None
    return nvimgcodec if hasattr(nvimgcodec, 'SampleFormat') else None


@contextlib.contextmanager
def _only_jpeg_extensions() -> Iterator[None]:
    """While it holds, an import of nvImageCodec finds only the extensions that we use.

    The import loads every extension in a folder. Those for a card start the CUDA driver, which a
    worker must not do, and print a line if their own library is missing. A user's own choice of
    folder stands.
    """
    spec = find_spec('nvidia.nvimgcodec')
    if _EXTENSIONS in os.environ or spec is None or spec.origin is None:
        yield
        return
    package, is_worker = Path(spec.origin).parent, multiprocessing.current_process().daemon
    wanted = list(package.glob('extensions/libjpeg_turbo_ext.so*'))
    if not wanted:  # it is not laid out as the wheel for Linux is
        yield
        return
    if torch.cuda.is_initialized() or (not is_worker and torch.cuda.is_available()):
        wanted += package.glob('extensions/libnvjpeg_ext.so*')
    with tempfile.TemporaryDirectory() as root:
        # An extension finds nvJPEG by a path relative to its own, so the links keep the layout.
        links = Path(root, package.name, 'extensions')
        links.mkdir(parents=True)
        others = [path for path in package.parent.iterdir() if path != package]
        for path in (*others, *wanted):
            Path(root, path.relative_to(package.parent)).symlink_to(path)
        os.environ[_EXTENSIONS] = str(links)
        try:
            yield
        finally:
            del os.environ[_EXTENSIONS]


class JpegDecoder:
    """Gives BGR in the stored orientation, whatever the EXIF says.

    On a card, the JPEG engine takes all the files that it can, and CUDA kernels the rest, whose
    Huffman codes are decoded on the host's threads. The engine never takes more files in a call
    than there were in the decoder's first.

    Args:
        batch_size: How many files there will be in that call.
    """

    def __init__(self, device: torch.device, threads: int, batch_size: int = 1) -> None:
        codec, self._on_card = library(), device.type == 'cuda'
        kinds = (codec.HW_GPU_ONLY, codec.GPU_ONLY, codec.HYBRID_CPU_GPU)
        self._decoder = codec.Decoder(
            device_id=(device.index or 0) if self._on_card else _NO_DEVICE,
            max_num_cpu_threads=threads,
            backends=list(map(codec.Backend, kinds if self._on_card else [codec.CPU_ONLY])),
            options=f'{_OPTIONS} :preallocate_batch_size={batch_size}',
        )
        self._bgr = codec.SampleFormat.I_BGR
        self._params = codec.DecodeParams(apply_exif_orientation=False, sample_format=self._bgr)
        self._codec, self._device, self._lock = codec, device, threading.Lock()
        self.batch_size = batch_size

    def decode(
        self, files: Sequence[np.ndarray], jpegs: Sequence[Jpeg], out: torch.Tensor
    ) -> list[int]:
        """Write the windows one after another to the bytes ``out``, in one call.

        On CUDA the work is in the order of the current stream. Returns the positions of the files
        that failed, for which the library raises nothing.
        """
        sources, region = list(map(self._codec.CodeStream, files)), self._codec.Region
        for position, jpeg in enumerate(jpegs):
            top, left, height, width = jpeg.window
            if height * width < jpeg.whole[0] * jpeg.whole[1]:
                part = region(top, left, top + height, left + width)
                sources[position] = sources[position].get_sub_code_stream(0, part)
        interface = '__cuda_array_interface__' if self._on_card else '__array_interface__'
        views, address = [_View() for _ in jpegs], out.data_ptr()
        for view, jpeg in zip(views, jpegs, strict=True):
            shape, data = (jpeg.window[2], jpeg.window[3], 3), (address, False)
            setattr(view, interface, {'shape': shape, 'data': data, 'typestr': '|u1', 'version': 3})
            address += 3 * shape[0] * shape[1]
        assert address == out.data_ptr() + len(out)
        # The library waits for the card, image by image, unless both calls name the same stream.
        stream = torch.cuda.current_stream(self._device).cuda_stream if self._on_card else 0
        targets = self._codec.as_images(views, stream, sample_format=self._bgr)
        with self._lock:
            images = self._decoder.decode(
                sources, images=targets, params=self._params, cuda_stream=stream
            )
        return [position for position, image in enumerate(images) if image is None]

    def decode_into(self, file: bytes, window: Window, out: np.ndarray) -> bool:
        """On the host, write one window to ``out``, H x W x 3. Returns whether that worked."""
        top, left, height, width = window
        region = self._codec.Region(top, left, top + height, left + width)
        target = self._codec.as_image(out, sample_format=self._bgr)
        try:
            source = self._codec.CodeStream(file).get_sub_code_stream(0, region)
            with self._lock:
                return self._decoder.decode(source, image=target, params=self._params) is not None
        except (RuntimeError, ValueError):
            return False


class _View:
    """Describes one image in a buffer. A view of torch's takes many times as long to hand over."""

    __slots__ = ('__array_interface__', '__cuda_array_interface__')


def window_decoder() -> JpegDecoder | None:
    """This process's decoder for windows on the host, if it gives OpenCV's pixels."""
    return _checked_window_decoder(os.getpid())


@functools.cache
def _checked_window_decoder(pid: int) -> JpegDecoder | None:
    if library() is None:
        return None
    noise = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)
    file, out = cv2.imencode('.jpg', noise)[1], np.zeros((19, 23, 3), np.uint8)
    expected: Any = cv2.imdecode(file, cv2.IMREAD_COLOR)
    try:
        decoder = JpegDecoder(torch.device('cpu'), threads=1)
        decoder.decode_into(file.tobytes(), (9, 17, 19, 23), out)
        if np.array_equal(out, expected[9:28, 17:40]):
            return decoder
        problem = "its pixels are not OpenCV's"
    except Exception as error:
        problem = f'{type(error).__name__}: {error}'
    log.warn_once(
        f'nvImageCodec cannot decode windows here ({problem}), so whole images are decoded.'
    )
    return None
