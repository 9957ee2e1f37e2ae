"""Stands in for nvImageCodec on a card, and records who decodes. The card's memory is the host's."""

import contextlib
import ctypes
import weakref
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import cv2
import numpy as np
import torch

from mmgpuaug.files import nvcodec
from mmgpuaug.files.header import jpeg_header
from mmgpuaug.loader import decoding

from .fake_cuda import CUDA
from .loader.support import jpeg
from .support import photos

KINDS = ['4:2:0', '4:2:0 progressive', '4:4:4', 'grey']
ENGINE_CORES, STREAM = 7, 0x5EED


def write_kinds(data, root, count=16):
    """A class for each kind of JPEG, in all orientations. Returns the paths."""
    paths = [root / f'{number % 4}/{number}.jpg' for number in range(count)]
    for number, image in enumerate(photos(data, count, shrink=2)):
        sampling, _, progressive = KINDS[number % 4].partition(' ')
        paths[number].parent.mkdir(exist_ok=True)
        turn = 1 + number // 2 % 8
        paths[number].write_bytes(jpeg(image, sampling, turn, progressive=bool(progressive)))
    return paths


def fails_on_grey(kind, file, window, image):
    """For `Card.change`."""
    return None if kind == 'grey' else image


class Call(NamedTuple):
    """One call of `decode`. `targets` are the first and last addresses that it wrote to."""

    decoder: int
    kinds: list
    on_engine: int
    stalls: int
    targets: tuple


class CodeStream(NamedTuple):
    file: np.ndarray
    region: tuple = (0, 0, None, None)

    def get_sub_code_stream(self, image_idx, region):
        return self._replace(region=region)


class Card:
    """The library's module, with what its sources say of a card.

    - The engine's share is fixed by a decoder's first call, in whole rounds of its cores. It takes
      no progressive file (`adjustBatchSizes` in src/image_generic_codec.h).
    - A file that fails gives None (`Decoder::decode` in python/decoder.cpp).
    - The host waits for each image that was wrapped on another stream (`Image::reuse`).

    Attributes:
        change: Gives what the card makes of `(kind, file, window, stock's pixels)`.
    """

    __version__ = '0.9.0'
    HW_GPU_ONLY, GPU_ONLY, HYBRID_CPU_GPU = 'engine', 'kernels', 'hybrid'
    SampleFormat, DecodeParams, CodeStream = SimpleNamespace(I_BGR='BGR'), dict, CodeStream

    def __init__(self):
        self.calls, self.started, self.alive = [], [], weakref.WeakSet()
        self.change = lambda kind, file, window, image: image

    def Backend(self, kind, load_hint=1.0):
        return kind, load_hint

    def Region(self, *corners):
        return corners

    def as_images(self, sources, cuda_stream=0, *, sample_format):
        return [(source.__cuda_array_interface__, cuda_stream) for source in sources]

    def Decoder(self, device_id, max_num_cpu_threads, backends, options):
        self.started.append(options)
        self.alive.add(decoder := _Decoder(self, dict(backends)[self.HW_GPU_ONLY]))
        return decoder


class _Decoder:
    def __init__(self, card, load_hint):
        self.card, self.number, self.load_hint, self.share = card, len(card.started), load_hint, 0

    def decode(self, sources, *, images, params, cuda_stream):
        assert params == dict(apply_exif_orientation=False, sample_format='BGR')
        assert cuda_stream == STREAM
        wanted = round(self.load_hint * len(sources))
        self.share = self.share or -(-wanted // ENGINE_CORES) * ENGINE_CORES
        kinds = [jpeg_header(source.file.tobytes()).kind for source in sources]
        on_engine = min(self.share, sum('progressive' not in kind for kind in kinds))
        stalls = sum(stream != cuda_stream for _, stream in images)
        first, last = images[0][0], images[-1][0]
        targets = first['data'][0], last['data'][0] + int(np.prod(last['shape']))
        self.card.calls.append(Call(self.number, kinds, on_engine, stalls, targets))
        return [self._one(*one) for one in zip(kinds, sources, images, strict=True)]

    def _one(self, kind, source, target):
        (top, left, bottom, right), layout = source.region, target[0]
        image = cv2.imdecode(source.file, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if image is not None:
            window = slice(top, bottom), slice(left, right)
            image = self.card.change(kind, source.file, window, image[window])
        if image is None:
            return None
        assert image.shape == layout['shape'] and layout['typestr'] == '|u1'
        ctypes.memmove(layout['data'][0], image.tobytes(), image.size)
        return target


@contextlib.contextmanager
def fake_codec():
    """The decoders for batches take the way that they take on a card, whatever their device is."""
    card = Card()

    def on_the_card(device, threads, batch_size):
        with mock.patch.object(nvcodec, 'library', return_value=card):
            return nvcodec.JpegDecoder(CUDA, threads, batch_size)

    stream = SimpleNamespace(cuda_stream=STREAM)
    with (
        mock.patch.object(decoding, 'JpegDecoder', on_the_card),
        mock.patch.object(torch.cuda, 'current_stream', return_value=stream),
    ):
        yield card
