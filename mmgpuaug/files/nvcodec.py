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
    package = Path(spec.origin).parent if spec and spec.origin else None
    if package is None or _EXTENSIONS in os.environ or not (package / 'extensions').is_dir():
        yield
        return
    is_worker = multiprocessing.current_process().daemon
    for_card = torch.cuda.is_initialized() or (not is_worker and torch.cuda.is_available())
    wanted = ('libjpeg_turbo_ext', 'libnvjpeg_ext') if for_card else ('libjpeg_turbo_ext',)
    with tempfile.TemporaryDirectory() as root:
        # An extension finds nvJPEG by a path relative to its own, so the links keep the layout.
        links = Path(root, package.name, 'extensions')
        links.mkdir(parents=True)
        others = [path for path in package.parent.iterdir() if path != package]
        for path in (*others, *(p for name in wanted for p in package.glob(f'extensions/{name}*'))):
            Path(root, path.relative_to(package.parent)).symlink_to(path)
        os.environ[_EXTENSIONS] = str(links)
        try:
            yield
        finally:
            del os.environ[_EXTENSIONS]


class JpegDecoder:
    """Gives BGR in the stored orientation, whatever the EXIF says."""

    def __init__(self, device: torch.device, threads: int) -> None:
        codec, on_card = library(), device.type == 'cuda'
        # The JPEG engine where the card has one and it takes the file, and else CUDA kernels.
        kinds = (codec.HW_GPU_ONLY, codec.GPU_ONLY, codec.HYBRID_CPU_GPU) if on_card else ()
        self._decoder = codec.Decoder(
            device_id=(device.index or 0) if on_card else _NO_DEVICE,
            max_num_cpu_threads=threads,
            backends=[codec.Backend(kind) for kind in kinds or [codec.CPU_ONLY]],
            options=_OPTIONS,
        )
        self._bgr = codec.SampleFormat.I_BGR
        self._params = codec.DecodeParams(apply_exif_orientation=False, sample_format=self._bgr)
        self._codec, self._device, self._lock = codec, device, threading.Lock()

    def decode(self, files: Sequence[Any], windows: Sequence[Window]) -> list[torch.Tensor | None]:
        """Each window as H x W x 3 on the device, or None where that failed.

        On CUDA the results are valid, and are freed, in the order of the current stream.
        """
        streams = [self._stream(*pair) for pair in zip(files, windows, strict=True)]
        on_card, readable = self._device.type == 'cuda', [s for s in streams if s is not None]
        stream = torch.cuda.current_stream(self._device).cuda_stream if on_card else 0
        with self._lock:
            images = iter(self._decoder.decode(readable, params=self._params, cuda_stream=stream))
        results: list[torch.Tensor | None] = []
        for source, window in zip(streams, windows, strict=True):
            image = None if source is None else next(images)
            if image is None or tuple(image.shape) != (*window[2:], 3):
                results.append(None)
            else:
                view = image if on_card else np.asarray(image)
                results.append(torch.as_tensor(view, device=self._device if on_card else None))
        return results

    def decode_into(self, file: bytes, window: Window, out: np.ndarray) -> bool:
        """On the host, write one window to ``out``, H x W x 3. Returns whether that worked."""
        source, target = (
            self._stream(file, window),
            self._codec.as_image(out, sample_format=self._bgr),
        )
        try:
            with self._lock:
                image = source and self._decoder.decode(source, image=target, params=self._params)
        except (RuntimeError, ValueError):
            return False
        return image is not None and tuple(image.shape) == out.shape

    def _stream(self, file: Any, window: Window) -> Any:
        top, left, height, width = window
        try:
            stream = self._codec.CodeStream(file)
            if (height, width) == (stream.height, stream.width):
                return stream
            region = self._codec.Region(top, left, top + height, left + width)
            return stream.get_sub_code_stream(region=region)
        except (RuntimeError, ValueError):  # its parser refuses the file
            return None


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
