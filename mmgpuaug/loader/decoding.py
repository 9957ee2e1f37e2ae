"""Decodes, in the training process, the JPEGs that the workers have left encoded."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import psutil
import torch

from .. import log
from ..errors import printable
from ..files.decode import decode_stored
from ..files.nvcodec import JpegDecoder
from ..kernels.memory import is_out_of_memory
from ..plan import Jpeg, Key

_MOST_THREADS = 8  # of a card's decoder; they do part of its work if it has no JPEG engine
_GROWTH = 1.1  # a batch with this many times the files of the decoder's first gets a new decoder
_HOST = torch.device('cpu')


def new_decoder(device: torch.device, batch_size: int) -> JpegDecoder:
    """A decoder for batches that go to ``device``. nvImageCodec must be installed."""
    if device.type != 'cuda':
        return JpegDecoder(_HOST, torch.get_num_threads(), batch_size)
    cores = len(psutil.Process().cpu_affinity())
    return JpegDecoder(device, min(cores, _MOST_THREADS), batch_size)


def windows_in(out: torch.Tensor, jpegs: Sequence[Jpeg]) -> Sequence[torch.Tensor]:
    """The flat place of each file's window in a decoder's buffer."""
    return out.split([3 * jpeg.window[2] * jpeg.window[3] for jpeg in jpegs])


def _decode_on_host(
    out: torch.Tensor, files: Sequence[np.ndarray], jpegs: Sequence[Jpeg], which: Iterable[int]
) -> None:
    """As stock does. A file that stock cannot decode raises BadFileError."""
    windows = windows_in(out, jpegs)
    for position in which:
        pixels = decode_stored(files[position], jpegs[position])
        windows[position].copy_(torch.from_numpy(pixels.flatten()))


@dataclass
class Tally:
    """How many files a device's decoder was given, and by cause how many it failed on."""

    files: int = 0
    failures: Counter[str] = field(default_factory=Counter)


class DeviceDecoder:
    """One loader's decoder on its device. What that fails on is counted, and decoded on the host.

    Attributes:
        seconds: How long all its calls have taken.
    """

    def __init__(self) -> None:
        self.seconds, self._tally, self._lock = 0.0, Tally(), threading.Lock()
        self._decoder: JpegDecoder | None = None
        self._device, self._has_warned = _HOST, False

    def __reduce__(self) -> tuple:
        return DeviceDecoder, ()  # a copy of its loader starts anew

    def fill(self, out: torch.Tensor, files: list[np.ndarray], jpegs: list[Jpeg]) -> None:
        """Write the windows of the files, one after another, to the bytes ``out``."""
        if out.device.type not in ('cuda', 'cpu'):  # nvImageCodec can write only to those
            on_host = torch.empty_like(out, device=_HOST)
            self.fill(on_host, files, jpegs)
            out.copy_(on_host)
            return
        with self._lock:
            start = time.monotonic()
            failed, cause = self._decode(out, files, jpegs)
            self._tally.files += len(files)
            if failed:
                self._tally.failures[cause] += len(failed)
                _decode_on_host(out, files, jpegs, failed)
                self._warn(out.device, jpegs[failed[0]], cause)
            self.seconds += time.monotonic() - start

    def take_tally(self) -> Tally:
        """The counts since they were last taken."""
        with self._lock:
            tally, self._tally = self._tally, Tally()
        return tally

    def close(self) -> None:
        """Free the library's own buffers. The next batch starts it anew."""
        with self._lock:
            self._decoder = None

    def _decode(
        self, out: torch.Tensor, files: list[np.ndarray], jpegs: list[Jpeg]
    ) -> tuple[Sequence[int], str]:
        """The positions of the files that failed, and why."""
        try:
            room = self._decoder.batch_size if self._decoder and self._device == out.device else 0
            if self._decoder is None or len(files) > _GROWTH * room:
                self._decoder, self._device = None, out.device  # the card never holds two
                self._decoder = new_decoder(out.device, len(files))
            # The library does not say why. It also gives none if its own buffers do not fit.
            return self._decoder.decode(files, jpegs, out), 'it gave no image'
        except Exception as error:
            cause = 'it ran out of memory' if is_out_of_memory(error) else f'it raised {error!r}'
            return range(len(files)), cause

    def _warn(self, device: torch.device, jpeg: Jpeg, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warn(
                f'the decoder on {device} failed on {printable(jpeg.path)}: {cause}. The training '
                'process decodes such files itself, which is slow, and counts them for each epoch.'
            )


class TrialBatch(NamedTuple):
    """The JPEGs of a real batch, and stock's pixels of their windows, flat."""

    files: list[np.ndarray]
    jpegs: list[Jpeg]
    pixels: Sequence[torch.Tensor]


@dataclass
class Trial:
    """Stands for the device's decoder in a few batches, and keeps them to try that on.

    It decodes on the host, so the model gets the pixels that the workers would have given.

    Attributes:
        numbers: Those of the batches. In the training loop they are iterations.
    """

    numbers: range
    batches: list[TrialBatch] = field(default_factory=list)

    def takes(self, key: Key) -> bool:
        return key.sweep == 0 and key.batch in self.numbers

    def fill(self, out: torch.Tensor, files: list[np.ndarray], jpegs: list[Jpeg]) -> None:
        pixels = torch.empty(len(out), dtype=torch.uint8)
        _decode_on_host(pixels, files, jpegs, range(len(files)))
        out.copy_(pixels)
        own = [file.copy() for file in files]  # their slot will be used again
        self.batches.append(TrialBatch(own, jpegs, windows_in(pixels, jpegs)))
