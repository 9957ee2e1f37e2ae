"""Colour operations and the box filter."""

from __future__ import annotations

import cv2
import numpy as np
import torch
from PIL import Image

from ...structures import Colour, ColourKind, Filter
from ..base import NUDGE
from ..reference.colour import adaptive_table

_EXACT_COUNT = 1 << 24  # OpenCV returns counts as float32


def recolour(image: np.ndarray, op: Colour, i: int, out: np.ndarray) -> None:
    kind, pillow = int(op.kind[i]), bool(op.pillow[i])
    if kind == ColourKind.MATRIX:
        # OpenCV rounds, and the primitive truncates.
        out[...] = cv2.transform(image, op.matrix[i] - np.array([0, 0, 0, 0.5], dtype='f4'))
    elif kind == ColourKind.GREY:
        b, g, r = map(np.multiply, cv2.split(image), op.weights[i])
        b += g
        b += r
        cv2.cvtColor(b.clip(0, 255, out=b).astype(np.uint8), cv2.COLOR_GRAY2BGR, out)
    elif kind == ColourKind.HUE:
        _shift_hue(image, int(op.amount[i]), pillow, out)
    elif kind == ColourKind.TABLE:
        _look_up(image, op.tables[i], out)
    else:
        counts = _histograms(_grey(image, pillow) if kind == ColourKind.CONTRAST else image)
        table = adaptive_table(torch.from_numpy(counts), kind, float(op.amount[i]), pillow)
        _look_up(image, table.numpy(), out)


def box_filter(image: np.ndarray, op: Filter, i: int, out: np.ndarray) -> None:
    border = cv2.BORDER_REFLECT_101 if op.reflect[i] else cv2.BORDER_REPLICATE
    cv2.filter2D(image, -1, op.weights(i), out, borderType=border)
    factor = float(op.factor[i])
    if factor:
        cv2.addWeighted(image, factor, out, 1 - factor, NUDGE - 0.5, out)


def _look_up(image: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:
    shared = (tables == tables[0]).all()  # one table for all channels is twice as fast
    cv2.LUT(image, tables[0] if shared else np.ascontiguousarray(tables.T)[:, None], out)


def _histograms(image: np.ndarray) -> np.ndarray:
    counts = np.zeros((image.shape[2], 256), dtype=np.int64)
    rows = max(_EXACT_COUNT // image.shape[1], 1)
    for top in range(0, len(image), rows):
        for channel, total in enumerate(counts):
            band = cv2.calcHist([image[top : top + rows]], [channel], None, [256], [0, 256])
            total += band.ravel().astype(np.int64)
    return counts


def _grey(image: np.ndarray, pillow: bool) -> np.ndarray:
    if image.shape[2] == 1:
        return image
    if pillow:
        return np.array(_to_pillow(image).convert('L'))[..., None]
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None]


def _to_pillow(image: np.ndarray) -> Image.Image:
    return Image.frombuffer('RGB', (image.shape[1], image.shape[0]), image, 'raw', 'BGR', 0, 1)


def _shift_hue(image: np.ndarray, shift: int, pillow: bool, out: np.ndarray) -> None:
    if pillow:
        hsv = np.array(_to_pillow(image).convert('HSV'))
    else:
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV_FULL)
    hsv[..., 0] += np.uint8(shift % 256)
    cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR_FULL, out)
