"""Brings the sources of a batch to its device, and decodes the JPEGs that were left encoded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from .. import log
from ..files.decode import decode_as_stock
from ..kernels import host_buffer
from ..kernels.cpu.threads import for_each
from ..structures import Images, Sources


@functools.cache
def device_decoder() -> Callable | None:
    """torchcodec's JPEG decoder, if it is installed and works."""
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, RuntimeError, OSError) as error:
        log.warn(
            f"decode='device' needs torchcodec 1.0 or later ({str(error).splitlines()[0]}). The "
            'workers decode instead, which takes more cores. Install it: pip install torchcodec'
        )
        return None
    return decode_jpeg


def stage(batch: Sources, device: torch.device) -> Sources:
    """The batch as pixels on ``device``. On CUDA the work is queued on the current stream."""
    if batch.staged:
        return batch if batch.data.device == device else batch.with_data(batch.data.to(device))
    slot, on_card = batch.slot, device.type == 'cuda'
    if slot is not None and on_card and slot.needs_pinned_copy:
        batch = batch.with_data(batch.data.pin_memory())  # torch reuses its pinned blocks
    encoded = [i for i, jpeg in enumerate(batch.jpegs) if jpeg is not None]
    try:
        images = _with_decoded(batch, encoded, device) if encoded else batch.images
        images = replace(images, data=start_copy(images.data, device))
    finally:
        if slot is not None and on_card:  # no worker may write to it before the copy has run
            slot.uploads.append(torch.cuda.current_stream(device).record_event())
    return replace(batch, images=images, jpegs=[None] * len(batch), staged=True, slot=None)


def start_copy(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only CUDA's copies can be followed by an event, so any other is waited for."""
    return data.to(device, non_blocking=device.type == 'cuda')


def _with_decoded(batch: Sources, encoded: list[int], device: torch.device) -> Images:
    """Views of one buffer: the packed bytes, if they hold pixels or masks, then decoded images."""
    jpegs = [jpeg for jpeg in batch.jpegs if jpeg is not None]
    starts = batch.starts[encoded].tolist()
    files = [batch.data[start : start + j.length] for start, j in zip(starts, jpegs, strict=True)]
    only_files = sum(jpeg.length for jpeg in jpegs) == len(batch.data)
    head = batch.data[: 0 if only_files else None]
    orientations = np.ones(len(batch), dtype=np.int64)
    orientations[encoded] = [jpeg.orientation for jpeg in jpegs]
    sizes = np.where(orientations[:, None] > 4, batch.images.sizes[:, ::-1], batch.images.sizes)
    areas = sizes[encoded].prod(axis=1)
    begins = len(head) + 3 * (areas.cumsum() - areas)

    paths = [jpeg.path for jpeg in jpegs]
    if device.type == 'cuda':
        data, planar = _decode_on_cuda(head, files, paths, device)
    else:
        data, planar = _decode_on_threads(head, files, paths, begins, areas), False

    images = Images.contiguous(data, batch.images.offsets.copy(), sizes, 3)
    if planar:
        images.strides[encoded] = np.column_stack([sizes[encoded, 1], np.ones_like(areas), areas])
    # The decoder gives RGB, and the pipeline reads it backwards as BGR.
    images.offsets[encoded] = begins + 2 * images.strides[encoded, 2]
    images.strides[encoded, 2] *= -1
    return images.oriented(orientations)


def _decode_one(file: torch.Tensor, path: str) -> torch.Tensor:
    """C x H x W RGB on the host. What torchcodec refuses is decoded, or refused, as stock does."""
    decode = device_decoder()
    try:
        if decode is not None:
            return decode(file)
    except RuntimeError:
        pass
    return torch.from_numpy(decode_as_stock(file.numpy().tobytes(), path)).permute(2, 0, 1).flip(0)


def _decode_on_threads(
    head: torch.Tensor,
    files: list[torch.Tensor],
    paths: list[str],
    begins: np.ndarray,
    areas: np.ndarray,
) -> torch.Tensor:
    data = host_buffer(len(head) + 3 * int(areas.sum()))
    buffer = data.numpy()
    buffer[: len(head)] = head.numpy()

    def decode(k: int) -> None:
        image = _decode_one(files[k], paths[k]).numpy().transpose(1, 2, 0)
        buffer[begins[k] : begins[k] + 3 * areas[k]].reshape(image.shape)[...] = image

    for_each(decode, range(len(files)))
    return data


def _decode_on_cuda(
    head: torch.Tensor, files: list[torch.Tensor], paths: list[str], device: torch.device
) -> tuple[torch.Tensor, bool]:
    """The buffer, and whether the decoded images in it are planar."""
    decode = device_decoder()
    assert decode is not None
    try:
        images = decode(files, device=device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # one file that nvJPEG refuses fails the whole call
        log.warn_once(f'nvJPEG refused a batch; such batches are decoded on the host ({error}).')
        images = [_decode_one(*pair).to(device) for pair in zip(files, paths, strict=True)]
    planar = images[0].is_contiguous()
    flat = [(image if planar else image.permute(1, 2, 0)).reshape(-1) for image in images]
    return torch.cat([head.to(device, non_blocking=True), *flat]), planar
