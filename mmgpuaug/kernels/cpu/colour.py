"""Colour operations and the box filter."""

from __future__ import annotations

import functools

import cv2
import numpy as np
import torch
from PIL import Image

from ...plan import Colour, ColourKind, Filter, Tint
from ..base import NUDGE, TENSOR_GREY_WEIGHTS, TO_BYTE
from ..reference.colour import adaptive_table

_LEVELS = np.arange(256)
_LONGEST_REMAP = (1 << 15) - 1  # OpenCV's limit on a side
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
    elif kind == ColourKind.HUE and op.in_floats[i]:
        _shift_hue_in_floats(image, float(op.amount[i]), out)
    elif kind == ColourKind.HUE:
        _shift_hue(image, int(op.amount[i]), pillow, out)
    elif kind == ColourKind.TABLE:
        _look_up(image, op.tables[i], out)
    elif kind == ColourKind.HSV:
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
        _look_up(hsv, op.tables[i], hsv)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, out)
    elif kind == ColourKind.CONTRAST and op.in_floats[i]:
        _contrast_in_floats(image, float(op.amount[i]), out)
    elif kind == ColourKind.CONTRAST and pillow:
        _pillow_contrast(image, np.float32(op.amount[i]), out)
    elif kind == ColourKind.AUTOCONTRAST:
        _look_up(image, _stretching(image), out)
    elif kind == ColourKind.EQUALIZE:
        _look_up(image, _equalising(_histograms(image)), out)
    else:
        grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] if image.shape[2] == 3 else image
        counts = _histograms(grey)
        table = adaptive_table(torch.from_numpy(counts), kind, float(op.amount[i]), pillow)
        _look_up(image, table.numpy(), out)


def tint(image: np.ndarray, op: Tint, i: int, out: np.ndarray) -> None:
    np.add(image, np.float32(op.shift[i]), out=out)
    out *= np.float32(op.gain[i])
    hue, saturation, value = cv2.split(cv2.cvtColor(out, cv2.COLOR_BGR2HSV))
    saturation *= np.float32(op.saturation[i])
    if op.saturation[i] > 1:
        saturation.clip(0, 1, out=saturation)
    hue += np.float32(op.hue[i] % 360)  # OpenCV wraps round upwards only
    colours = cv2.cvtColor(cv2.merge([hue, saturation, value]), cv2.COLOR_HSV2BGR)
    cv2.transform(colours, np.eye(3)[op.order[i]] * op.late_gain[i], out)


def box_filter(image: np.ndarray, op: Filter, i: int, out: np.ndarray) -> None:
    border = cv2.BORDER_REFLECT_101 if op.reflect[i] else cv2.BORDER_REPLICATE
    cv2.filter2D(image, -1, op.weights(i), out, borderType=border)
    factor = float(op.factor[i])
    if factor:
        cv2.addWeighted(image, factor, out, 1 - factor, NUDGE - 0.5, out)
    if op.framed[i]:
        out[0], out[-1], out[:, 0], out[:, -1] = image[0], image[-1], image[:, 0], image[:, -1]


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


def _stretching(image: np.ndarray) -> np.ndarray:
    """This and the next are ``adaptive_table``, whose calls of torch cost more than the pixels."""
    low, high = (end(end(image, axis=0), axis=0).astype(float)[:, None] for end in (np.min, np.max))
    gain = 255 / np.maximum(high - low, 1)
    return np.where(high > low, _LEVELS * gain - low * gain, _LEVELS).clip(0, 255).astype(np.uint8)


def _equalising(counts: np.ndarray) -> np.ndarray:
    below = counts.cumsum(axis=1) - counts
    step = np.where(counts > 0, below, 0).max(axis=1, keepdims=True) // 255
    spread = (below + step // 2) // np.maximum(step, 1)
    return np.where(step > 0, spread, _LEVELS).clip(0, 255).astype(np.uint8)


def _pillow_contrast(image: np.ndarray, factor: np.float32, out: np.ndarray) -> None:
    if image.shape[2] == 3:
        size = image.shape[1::-1]
        grey = Image.frombuffer('RGB', size, image, 'raw', 'BGR', 0, 1).convert('L')
        total = int(_LEVELS @ grey.histogram())
    else:
        total = int(image.sum())
    pixels = image.shape[0] * image.shape[1]
    mean = (2 * total + pixels) // (2 * pixels)
    table = mean + factor * (_LEVELS - mean).astype(np.float32)
    cv2.LUT(image, table.clip(0, 255).astype(np.uint8), out)


def _contrast_in_floats(image: np.ndarray, factor: float, out: np.ndarray) -> None:
    grey = image
    if image.shape[2] == 3:
        weights = np.array([TENSOR_GREY_WEIGHTS], dtype=np.float32) / 65536
        grey = cv2.transform(image.astype(np.float32), weights).astype(np.uint8)
    mean = cv2.mean(grey)[0]
    cv2.LUT(image, (mean + factor * (_LEVELS - mean) + NUDGE).clip(0, 255).astype(np.uint8), out)


def _shift_hue_in_floats(image: np.ndarray, shift: float, out: np.ndarray) -> None:
    hsv = cv2.cvtColor(image * np.float32(TO_BYTE), cv2.COLOR_BGR2HSV)
    hsv[..., 0] += np.float32(shift % 256 * 360 / 256)  # OpenCV wraps round upwards only
    out[...] = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, hsv)


def _shift_hue(image: np.ndarray, shift: int, pillow: bool, out: np.ndarray) -> None:
    if pillow:
        hue, saturation, value = _pillow_hsv(image)
    else:
        hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2HSV_FULL))
    hue += np.uint8(shift % 256)
    cv2.cvtColor(cv2.merge([hue, saturation, value]), cv2.COLOR_HSV2BGR_FULL, out)


def _pillow_hsv(image: np.ndarray) -> list[np.ndarray]:
    """Pillow's own conversion takes five times as long as looking its results up."""
    (hues, saturations), (b, g, r) = _hsv_tables(), cv2.split(image)
    value, least = np.maximum(np.maximum(b, g), r), np.minimum(np.minimum(b, g), r)
    middle = np.subtract(255, g, dtype=np.int16)
    places = cv2.merge([middle + r, middle + b]), cv2.merge([least, value]).astype(np.int16)
    pairs = zip((hues, saturations), places, strict=True)
    return [*(_looked_up(table, place) for table, place in pairs), value]


def _looked_up(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """``table[y, x]`` for each (x, y)."""
    if max(places.shape) < _LONGEST_REMAP:
        return cv2.remap(table, places, None, cv2.INTER_NEAREST)  # type: ignore[call-overload]
    return table[places[..., 1], places[..., 0]]


@functools.cache
def _hsv_tables() -> tuple[np.ndarray, np.ndarray]:
    """Pillow's hue by (b - g, r - g), each plus 255; its saturation by (greatest, least)."""
    blue, red = np.mgrid[-255:256, -255:256]
    differences = np.dstack([red, 0 * red, blue])
    greatest, least = np.indices((256, 256))
    colours = (
        differences - differences.min(axis=2, keepdims=True),
        np.dstack([greatest, least, least]),
    )
    hues, saturations = (Image.fromarray(one.astype(np.uint8)).convert('HSV') for one in colours)
    return np.array(hues.getchannel('H')), np.array(saturations.getchannel('S'))
