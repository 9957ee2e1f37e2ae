"""Warp, with each library's filters."""

from __future__ import annotations

import cv2
import numpy as np
from PIL import Image

from ...plan import Interp, Pixel, Warp
from ...plan.pixel import DTYPE_NAMES
from ..opencv import MOST_AT_ONCE, source_position
from ..reference import geometry as reference
from .geometry import CV2_FILTERS, PILLOW_FILTERS, in_fours

_IDENTITY = np.eye(2)


def warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    if op.interp[i] in PILLOW_FILTERS:
        _pillow_warp(image, op, i, out)
    elif op.fades[i]:
        _fading_warp(image, op, i, out)
    else:
        _opencv_warp(image, op, i, out)


def _pillow_warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    inverse = np.linalg.inv(op.matrix[i])[:2]
    inverse[:, 2] += 0.5 - 0.5 * (inverse[:, 0] + inverse[:, 1])  # Pillow's centres are halves
    # Pillow rounds down, so a position that is whole on paper must be whole here.
    data, channels = inverse.round(12).ravel().tolist(), image.shape[2]
    mode = {1: 'L', 3: 'RGB', 4: 'RGBX'}[channels]
    picture = Image.frombuffer(mode, image.shape[1::-1], image, 'raw', mode, 0, 1).transform(
        out.shape[1::-1],
        Image.Transform.AFFINE,
        data,
        PILLOW_FILTERS[op.interp[i]],
        fillcolor=tuple(op.fill[i, :channels].tolist()),
    )
    out[...] = np.asarray(picture).reshape(out.shape)


def _fading_warp(image: np.ndarray, op: Warp, i: int, out: np.ndarray) -> None:
    matrix, size, flag = op.matrix[i, :2], out.shape[1::-1], CV2_FILTERS[op.interp[i]]
    covered = cv2.warpAffine(np.ones(image.shape[:2], np.float32), matrix, size, None, flag)
    fill = np.empty_like(out)
    fill[0] = op.fill[i, : out.shape[2]]
    fill[1:] = fill[0]  # by whole rows, which is many times quicker
    cv2.blendLinear(
        cv2.warpAffine(image, matrix, size, None, flag), fill, covered, 1 - covered, out
    )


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
