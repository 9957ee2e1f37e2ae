"""Tries a device's decoder on real batches: its pixels against stock's, and its time."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from ..errors import printable
from ..files.nvcodec import JpegDecoder
from ..loader.decoding import TrialBatch, new_decoder, windows_in
from ..loader.parcel import Effort

MOST_ERROR = 0.5  # grey levels, on average over the window of a file
_ROUNDS = 3


class Checked(NamedTuple):
    """What a decoder did with some batches.

    Attributes:
        kinds: The kinds of JPEG of which it gave stock's pixels.
        faults: For each other kind, what went wrong.
        share: How much of the batches' pixels are of ``kinds``.
        effort: What those took, for one batch.
    """

    kinds: frozenset[str]
    faults: dict[str, str]
    share: float = 0.0
    effort: Effort = Effort()


def check_decoder(batches: Sequence[TrialBatch], device: torch.device) -> Checked:
    """The decoder is thrown away. It gets whole batches, so each of its engines is tried."""
    seen = {jpeg.kind for batch in batches for jpeg in batch.jpegs}
    batches = sorted(batches, key=lambda batch: -len(batch.files))
    try:
        decoder, faults = new_decoder(device, len(batches[0].files)), dict[str, str]()
        for batch in batches:
            faults = _faults(decoder, batch, device) | faults
        kinds = frozenset(seen - faults.keys())
        taken = [part for batch in batches if (part := _only(kinds, batch)).files]
        rounds = [_timed(decoder, taken, device) for _ in range(_ROUNDS)]
    except Exception as error:
        return Checked(frozenset(), dict.fromkeys(seen, f'failed ({error!r})'))
    effort = Effort(*(np.median(rounds, axis=0) / len(batches)).tolist())
    return Checked(kinds, faults, _size(taken) / _size(batches), effort)


def _size(batches: Iterable[TrialBatch]) -> int:
    return sum(len(pixels) for batch in batches for pixels in batch.pixels)


def _only(kinds: frozenset[str], batch: TrialBatch) -> TrialBatch:
    wanted = [jpeg.kind in kinds for jpeg in batch.jpegs]
    columns: list = [list(itertools.compress(column, wanted)) for column in batch]
    return TrialBatch(*columns)


def _decoded(
    decoder: JpegDecoder, batch: TrialBatch, device: torch.device
) -> tuple[torch.Tensor, list[int]]:
    out = torch.empty(_size([batch]), dtype=torch.uint8, device=device)
    return out, decoder.decode(batch.files, batch.jpegs, out)


def _faults(decoder: JpegDecoder, batch: TrialBatch, device: torch.device) -> dict[str, str]:
    out, failed = _decoded(decoder, batch, device)
    found, faults = windows_in(out.cpu(), batch.jpegs), dict[str, str]()
    for position, (jpeg, stock) in enumerate(zip(batch.jpegs, batch.pixels, strict=True)):
        error = cv2.norm(found[position].numpy(), stock.numpy(), cv2.NORM_L1) / len(stock)
        if position in failed:
            faults.setdefault(jpeg.kind, f'failed on {printable(jpeg.path)}')
        elif error > MOST_ERROR:
            fault = f'is {error:.2f} grey levels from stock on {printable(jpeg.path)}'
            faults.setdefault(jpeg.kind, fault)
    return faults


def _timed(decoder: JpegDecoder, batches: Sequence[TrialBatch], device: torch.device) -> Effort:
    """The CPU time counts all threads, since a card with no JPEG engine leaves much to the host."""
    start, start_cpu = time.monotonic(), time.process_time()
    for batch in batches:
        _decoded(decoder, batch, device)
    cpu = time.process_time() - start_cpu
    if device.type == 'cuda':
        torch.cuda.current_stream(device).synchronize()
    return Effort(time.monotonic() - start, cpu)
