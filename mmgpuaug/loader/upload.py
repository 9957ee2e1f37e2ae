"""Brings the sources of a batch to its device, and decodes the JPEGs that were left encoded."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

import cv2
import numpy as np
import torch

from .. import log
from ..files import nvcodec
from ..files.decode import decode_stored
from ..kernels.memory import is_out_of_memory
from ..plan import Sources

_MOST_THREADS = 8  # of a card's decoder; they do part of its work if it has no JPEG engine


def stage(batch: Sources, device: torch.device) -> Sources:
    """The batch as pixels on ``device``. On CUDA the work is queued on the current stream."""
    if batch.staged:
        return batch if batch.data.device == device else batch.with_data(batch.data.to(device))
    slot, on_card = batch.slot, device.type == 'cuda'
    if slot is not None and on_card and slot.needs_pinned_copy:
        batch = batch.with_data(batch.data.pin_memory())  # torch reuses its pinned blocks
    try:
        if any(batch.jpegs):
            images, kept = batch.once_decoded()
            data = torch.cat([start_copy(batch.data[:kept], device), *_decoded(batch, device)])
        else:
            images, data = batch.images, start_copy(batch.data, device)
    finally:
        if slot is not None and on_card:  # no worker may write to it before the copy has run
            slot.uploads.append(torch.cuda.current_stream(device).record_event())
    images = replace(images, data=data)
    return replace(batch, images=images, jpegs=[None] * len(batch), staged=True, slot=None)


def start_copy(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only CUDA's copies can be followed by an event, so any other is waited for."""
    return data.to(device, non_blocking=device.type == 'cuda')


def decodes_on(device: torch.device) -> bool:
    """Whether a decoder that is then thrown away decodes a JPEG there. It may raise instead."""
    file = cv2.imencode('.jpg', np.zeros((64, 64, 3), np.uint8))[1].ravel()
    return nvcodec.JpegDecoder(device, 1).decode([file], [(0, 0, 64, 64)])[0] is not None


def device_decoder(device: torch.device) -> nvcodec.JpegDecoder:
    """This process's decoder for batches that go to ``device``. nvImageCodec must be installed."""
    if device.type != 'cuda':
        return _decoder(os.getpid(), torch.device('cpu'))
    index = torch.cuda.current_device() if device.index is None else device.index
    return _decoder(os.getpid(), torch.device('cuda', index))


@functools.cache
def _decoder(pid: int, device: torch.device) -> nvcodec.JpegDecoder:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    threads = min(cores or 1, _MOST_THREADS) if device.type == 'cuda' else torch.get_num_threads()
    return nvcodec.JpegDecoder(device, threads)


def _decoded(batch: Sources, device: torch.device) -> list[torch.Tensor]:
    """The flat pixels of each encoded image. What the device fails on is decoded as stock does."""
    buffer, starts = batch.data.numpy(), batch.starts.tolist()
    jpegs = [(starts[row], jpeg) for row, jpeg in enumerate(batch.jpegs) if jpeg is not None]
    files = [buffer[start : start + jpeg.length] for start, jpeg in jpegs]
    try:
        images = device_decoder(device).decode(files, [jpeg.window for _, jpeg in jpegs])
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        log.warn_once(
            f'the decoder on {device} failed on a batch; the host decodes such ({error}).'
        )
        images = [None] * len(files)
    flat = []
    for image, file, (_, jpeg) in zip(images, files, jpegs, strict=True):
        if image is None:
            pixels = decode_stored(file.tobytes(), jpeg)
            image = torch.from_numpy(np.ascontiguousarray(pixels))
        flat.append(image.to(device).reshape(-1))
    return flat
