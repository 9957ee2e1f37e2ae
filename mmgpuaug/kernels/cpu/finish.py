"""Normalise, pad and mix, writing each output value once."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from ...plan import Finish, Images, Mix
from .geometry import by_rows
from .threads import for_each

# Images are converted in groups of about this many pixels. A call for each would be so short that
# two threads would spend their time handing over the GIL.
_GROUP_PIXELS = 400_000


def finish(images: Images, op: Finish, out: torch.Tensor) -> None:
    mix, n = op.mix or Mix.none(len(images)), len(images)
    direct = out.numpy() if op.dtype == torch.float32 and not op.channels_last else None
    slots = _slots(images, op.size) if (mix.weight == mix.weight[0]).all() else None
    arrays = images.arrays() if slots is None else []
    group = 1 if slots is None else max(_GROUP_PIXELS // (op.size[0] * op.size[1]), 1)

    def work(start: int) -> None:
        rows = slice(start, min(start + group, n))
        into = np.empty(out[rows].shape, dtype=np.float32) if direct is None else direct[rows]
        if slots is None:
            _one(arrays[start], arrays[mix.partner[start]], op, mix, start, into[0])
        else:
            _group(*slots, rows, op, mix, into)
        if direct is None:
            out[rows] = torch.from_numpy(into)

    for_each(work, range(0, n, group))


def _slots(images: Images, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, int] | None:
    """If the buffer is one array of images: it, each image's place in it, and the channel step."""
    step, channels = int(images.strides[0, 2]), images.channels
    length, starts = size[0] * size[1] * channels, images.offsets - (step < 0) * (channels - 1)
    regular = (images.strides == (size[1] * channels, channels, step)).all() and abs(step) == 1
    if (
        not regular
        or images.pixel.dtype != 'uint8'
        or (images.sizes != size).any()
        or (starts % length).any()
    ):
        return None
    buffer = images.data.numpy()
    whole = buffer[: len(buffer) // length * length].reshape(-1, *size, channels)
    return whole, starts // length, step


def _group(
    whole: np.ndarray,
    places: np.ndarray,
    step: int,
    rows: slice,
    op: Finish,
    mix: Mix,
    into: np.ndarray,
) -> None:
    """Images of one size and one Mixup weight."""
    at, partners, weight = places[rows], places[mix.partner[rows]], float(mix.weight[0])
    boxes = mix.box[rows]
    cut = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    count, channels = into.shape[:2]  # each image becomes one row of a matrix
    # One block for all temporaries. malloc keeps that, but gives several small ones back to the
    # system, and their page faults cost more than the arithmetic.
    gathered, *spaces = np.empty((3, count, *whole.shape[1:]), dtype=np.uint8)

    def split(images: np.ndarray, space: np.ndarray) -> Sequence[np.ndarray]:
        planes = list(space.reshape(channels, count, -1))
        return cv2.split(images.reshape(count, -1, channels), planes)[::step]

    if cut.any() or (np.diff(at) != 1).any():
        own = whole.take(at, 0, gathered, 'clip')  # 'raise' would go through a copy
        for k in np.flatnonzero(cut):
            y0, x0, y1, x1 = boxes[k]
            own[k, y0:y1, x0:x1] = whole[partners[k], y0:y1, x0:x1]
    else:
        own = whole[at[0] : at[-1] + 1]
    planes = others = split(own, spaces[0])
    if weight != 1:
        others = split(whole.take(partners, 0, gathered, 'clip'), spaces[1])
    _blend(planes, others, weight, op, into.reshape(count, channels, -1).swapaxes(0, 1))


def _one(
    own: np.ndarray, partner: np.ndarray, op: Finish, mix: Mix, i: int, into: np.ndarray
) -> None:
    """An image of any size, with any strides."""
    weight, (y0, x0, y1, x1) = float(mix.weight[i]), mix.box[i]
    _padded(own, op, into)
    if weight != 1 or (y1 > y0 and x1 > x0):
        other = _padded(partner, op, np.empty_like(into))
        if weight != 1:  # otherwise the partner's NaNs would spread
            into *= weight
            into += (1 - weight) * other
        into[:, y0:y1, x0:x1] = other[:, y0:y1, x0:x1]


def _padded(image: np.ndarray, op: Finish, into: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    step = -1 if image.strides[2] < 0 else 1
    planes = cv2.split(by_rows(image[..., ::step]))[::step]
    if image.dtype == np.float32:  # no weight of 0, which would make a NaN of an infinity
        for plane, gain, bias, out in zip(planes, op.gain, op.bias, into, strict=True):
            np.multiply(plane, float(gain), out=out[:height, :width])
            out[:height, :width] += float(bias)
    else:
        _blend(planes, planes, 1.0, op, into[:, :height, :width])
    into[:, height:], into[:, :, width:] = op.pad_value, op.pad_value
    return into


def _blend(
    planes: Sequence[np.ndarray],
    others: Sequence[np.ndarray],
    weight: float,
    op: Finish,
    into: np.ndarray,
) -> None:
    for a, b, gain, bias, plane in zip(planes, others, op.gain, op.bias, into, strict=True):
        cv2.addWeighted(a, gain * weight, b, gain * (1 - weight), bias, plane, cv2.CV_32F)
