"""Brings the sources of a batch to its device, and decodes the JPEGs that were left encoded."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
import torch

from ..plan import Images, Jpeg, Sources
from .decoding import DeviceDecoder, new_decoder


def stage(batch: Sources, device: torch.device) -> Sources:
    """The batch as pixels on ``device``. On CUDA the work is queued on the current stream."""
    if batch.staged:
        return batch if batch.data.device == device else batch.with_data(batch.data.to(device))
    try:
        if any(batch.jpegs):
            images = _decoded(batch, device)
        else:
            data = start_copy(_to_send(batch, len(batch.data), device), device)
            images = replace(batch.images, data=data)
    finally:
        if batch.slot is not None and device.type == 'cuda':
            # No worker may write to the slot before the card has read it.
            batch.slot.uploads.append(torch.cuda.current_stream(device).record_event())
    return replace(batch, images=images, jpegs=[None] * len(batch), staged=True, slot=None)


def start_copy(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only CUDA's copies can be followed by an event, so any other is waited for."""
    return data.to(device, non_blocking=device.type == 'cuda')


def decodes_on(device: torch.device) -> bool:
    """Whether a decoder that is then thrown away decodes a JPEG there. It may raise instead."""
    file = cv2.imencode('.jpg', np.zeros((64, 64, 3), np.uint8))[1].ravel()
    jpeg = Jpeg(len(file), 1, '', (64, 64), [0, 0, 64, 64], '4:2:0')
    out = torch.empty(64 * 64 * 3, dtype=torch.uint8, device=device)
    return not new_decoder(out.device, 1).decode([file], [jpeg], out)


def _to_send(batch: Sources, size: int, device: torch.device) -> torch.Tensor:
    """The first ``size`` bytes of the batch, pinned if its slot should have been."""
    if batch.slot is not None and device.type == 'cuda' and batch.slot.needs_pinned_copy:
        return batch.data[:size].pin_memory()  # torch reuses its pinned blocks
    return batch.data[:size]


def _decoded(batch: Sources, device: torch.device) -> Images:
    """All its images in one buffer of torch's, to which the decoder writes."""
    images, kept, decoded = batch.once_decoded()
    data = torch.empty(kept + decoded, dtype=torch.uint8, device=device)
    if kept:
        data[:kept].copy_(_to_send(batch, kept, device), non_blocking=device.type == 'cuda')
    (batch.decoder or DeviceDecoder()).fill(data[kept:], *batch.encoded())
    if batch.slot is None and device.type == 'cuda':
        # The JPEG engine may still be reading the files, and torch reuses a pinned buffer as soon
        # as its own copies out of it are done. So one of those follows the decoder in the stream.
        start_copy(batch.data[:1], device)
    return replace(images, data=data)
