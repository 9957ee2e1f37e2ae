"""Warp, with each library's filters."""

from __future__ import annotations

import math

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from ...plan import Interp, Pixel, Warp
from ...plan.geometry import is_smooth_pillow
from ...plan.pixel import DTYPE_NAMES
from ..base import NUDGE
from ..opencv import MOST_AT_ONCE, source_position
from ..reference import geometry as reference
from .geometry import CV2_FILTERS, PILLOW_FILTERS, by_rows, filled, in_fours

_IDENTITY = np.eye(2)


def warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    if op.interp[i] in PILLOW_FILTERS:
        _pillow_warp(image, op, i, out)
    elif op.fades[i]:
        _fading_warp(image, op, i, out)
    else:
        _opencv_warp(image, op, i, out)


def _pillow_warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    """Pillow's smooth warps are slow, and most of those in RandAugment only slide lines along."""
    # The sum is rounded down, so a position that is whole on paper must be whole here.
    inverse, interp = cv2.invertAffineTransform(op.matrix[i, :2]).round(12), int(op.interp[i])
    (a, b, c), (d, e, f) = inverse.tolist()
    fill, slides = op.fill[i, : out.shape[2]], is_smooth_pillow(interp) and image.shape == out.shape
    if slides and (a, b, d, e) == (1, 0, 0, 1) and not (c and f):
        _shift(image, int(c != 0), c + f, interp, fill, out)
    elif slides and (a, d, e, f) == (1, 0, 1, 0):
        _slide_rows(image, b * np.arange(len(image)) + c, interp, fill, out)
    elif slides and (a, b, c, e) == (1, 0, 0, 1):
        columns = by_rows(image.swapaxes(0, 1))
        slid = np.empty(columns.shape, np.uint8)
        _slide_rows(columns, d * np.arange(len(columns)) + f, interp, fill, slid)
        by_rows(slid.swapaxes(0, 1), out)
    else:
        # Pillow puts pixel centres on the halves.
        data = np.round([a, b, c + (1 - a - b) / 2, d, e, f + (1 - d - e) / 2], 12).tolist()
        mode = {1: 'L', 3: 'RGB', 4: 'RGBX'}[len(fill)]
        picture = Image.frombuffer(mode, image.shape[1::-1], image, 'raw', mode, 0, 1)
        how = Image.Transform.AFFINE, data, PILLOW_FILTERS[interp]
        picture = picture.transform(out.shape[1::-1], *how, fillcolor=tuple(fill.tolist()))
        out[...] = np.asarray(picture).reshape(out.shape)


def _shift(
    image: np.ndarray, axis: int, shift: float, interp: int, fill: np.ndarray, out: np.ndarray
) -> None:
    """Along that axis, pixel x shows position ``x + shift``, so all pixels share their taps."""
    length, nearest = image.shape[axis], math.floor(shift + 0.5)
    start, stop = max(-nearest, 0), min(length - nearest, length)
    filled(out, fill)
    if start < stop:
        taps = reference.warp_weight(np.arange(-2, 3) - (shift - nearest), interp)
        kernel = taps.astype(np.float32).reshape((1, 5) if axis else (5, 1))
        filtered = cv2.filter2D(
            image, -1, kernel, delta=NUDGE - 0.5, borderType=cv2.BORDER_REPLICATE
        )
        lines = filtered.reshape(image.shape).swapaxes(0, axis)
        out.swapaxes(0, axis)[start:stop] = lines[start + nearest : stop + nearest]


def _slide_rows(
    image: np.ndarray, shifts: np.ndarray, interp: int, fill: np.ndarray, out: np.ndarray
) -> None:
    """Pixel x of row y shows position ``x + shifts[y]`` of that row, so a row shares its taps."""
    height, width, channels = image.shape
    reach = np.arange(-1, 3) if interp == Interp.PILLOW_BICUBIC else np.arange(2)
    shifts = shifts.clip(-width - 1, width + 1)  # further out, a row shows nothing just the same
    whole = np.floor(shifts).astype(np.int64)
    weights = reference.warp_weight(reach - (shifts - whole)[:, None], interp).astype(np.float32)
    left, right = max(-whole.min() - reach[0], 0), max(whole.max() + reach[-1], 0)
    padded = cv2.copyMakeBorder(image, 0, 0, left, right, cv2.BORDER_REPLICATE).reshape(height, -1)
    lines = sliding_window_view(padded, (width + len(reach) - 1) * channels, axis=1)
    lines = lines[np.arange(height), (whole + reach[0] + left) * channels].astype(np.float32)
    taps = sliding_window_view(lines, width * channels, axis=1)[:, ::channels]
    sums = np.einsum('yk,ykx->yx', weights, taps).reshape(image.shape)
    slid = cv2.addWeighted(sums, 1, sums, 0, NUDGE - 0.5, dtype=cv2.CV_8U)  # it rounds and clips
    first, x = np.ceil(-0.5 - shifts).astype(np.int32)[:, None], np.arange(width, dtype=np.int32)
    shown = (x - first).view(np.uint32) < width
    cv2.copyTo(slid, shown.view(np.uint8), filled(out, fill))


def _fading_warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    matrix, size, flag = op.matrix[i, :2], out.shape[1::-1], CV2_FILTERS[op.interp[i]]
    covered = cv2.warpAffine(np.ones(image.shape[:2], np.float32), matrix, size, None, flag)
    warped = cv2.warpAffine(image, matrix, size, None, flag)
    fill = filled(np.empty_like(out), op.fill[i])
    cv2.blendLinear(warped, fill, covered, 1 - covered, out)


def _opencv_warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    matrix, fill, channels = op.matrix[i, :2], op.fill[i], image.shape[2]
    shift, size, cubic = matrix[:, 2], out.shape[1::-1], op.interp[i] == Interp.CV2_BICUBIC
    if channels > MOST_AT_ONCE and (cubic or (fill != np.resize(fill[:4], channels)).any()):
        for start in (min(k.start, channels - MOST_AT_ONCE) for k in in_fours(image)):
            k, flag = slice(start, start + MOST_AT_ONCE), CV2_FILTERS[op.interp[i]]
            out[..., k] = cv2.warpAffine(
                image[..., k], matrix, size, None, flag, borderValue=fill[k].tolist()
            )
    elif cubic and not op.resizes and (matrix[:, :2] == _IDENTITY).all() and not shift.all():
        _slide(image, int(shift[0] != 0), float(shift.sum()), fill.tolist(), out)
    else:  # it repeats four values over more channels
        cv2.warpAffine(
            image, matrix, size, out, CV2_FILTERS[op.interp[i]], borderValue=fill[:4].tolist()
        )


def _slide(image: np.ndarray, axis: int, shift: float, fill: list[int], out: np.ndarray) -> None:
    """A bicubic shift along one axis: four taps that all pixels share, where a warp takes 16."""
    pixel = Pixel(DTYPE_NAMES[image.dtype], image.shape[2])
    shift = -float(source_position(np.zeros(()), np.array(-shift), Interp.CV2_BICUBIC, pixel))
    length, whole = image.shape[axis], int(np.floor(-shift))
    taps = reference.filter_weight(np.arange(-1, 3) + whole + shift, Interp.CV2_BICUBIC)
    first = min(max(whole - 1, -length - 3), length)  # the first tap of the first output pixel
    margins = [max(-first, 0), max(first + 3, 0)]
    top, bottom, left, right = [0, 0, *margins] if axis else [*margins, 0, 0]
    padded = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=fill)
    read = slice(max(first, 0), max(first, 0) + length + 3)
    kernel = taps.astype(np.float32).reshape((1, 4) if axis else (4, 1))
    filtered = cv2.filter2D(padded[:, read] if axis else padded[read], -1, kernel, anchor=(0, 0))
    out[...] = np.atleast_3d(filtered)[: out.shape[0], : out.shape[1]]
