"""Resample and warp. Taps are worked out on the host, and applied by gathering."""

from __future__ import annotations

import numpy as np
import torch

from ...plan import Border, Images, Interp, Paste, Pixel, Resample, Warp
from ...plan.geometry import WHOLE, is_smooth_pillow
from ..base import NUDGE
from ..memory import upload
from ..opencv import source_position

_REACH: dict[int, int] = {  # in pixels each way, where it is not 1
    Interp.CV2_BICUBIC: 2,
    Interp.PILLOW_BICUBIC: 2,
    Interp.PILLOW_LANCZOS: 3,
    Interp.CV2_LANCZOS: 4,
}


def filter_weight(distance: np.ndarray, interp: int) -> np.ndarray:
    """The triangle, or Keys' cubic or Lanczos' window with each library's own parameter."""
    t = np.abs(distance)
    if interp in (Interp.PILLOW_LANCZOS, Interp.CV2_LANCZOS):
        return np.where(t < _REACH[interp], np.sinc(t) * np.sinc(t / _REACH[interp]), 0)
    if interp in (Interp.CV2_BILINEAR, Interp.PILLOW_BILINEAR):
        return np.maximum(1 - t, 0)
    return _cubic(t, -0.75 if interp == Interp.CV2_BICUBIC else -0.5)


def warp_weight(distance: np.ndarray, interp: int) -> np.ndarray:
    """Pillow warps with a sharper cubic than it resizes with."""
    if interp == Interp.PILLOW_BICUBIC:
        return _cubic(np.abs(distance), -1)
    return filter_weight(distance, interp)


def _cubic(t: np.ndarray, a: float) -> np.ndarray:
    outer = np.where(t < 2, a * (((t - 5) * t + 8) * t - 4), 0)
    return np.where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, outer)


def fold(position: np.ndarray, length: int, border: int) -> np.ndarray:
    """Bring positions outside [0, length) inside, as a padding mode does."""
    if border in (Border.CONSTANT, Border.EDGE):
        return position.clip(0, length - 1)
    span = 2 * length - (2 if border == Border.REFLECT else 1)
    position = position % max(span + (border == Border.SYMMETRIC), 1)
    return np.minimum(position, span - position)


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest values that ``dtype`` can hold, still as floats."""
    if dtype.is_floating_point:
        return values
    return (values + 0.5).clamp(0, 256**dtype.itemsize - 1).floor()


def _taps(op: Resample, i: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Window positions and weights, each (taps, output size), along one axis."""
    length, scaled, low = op.length[i, axis], op.scaled[i, axis], op.low[i, axis]
    shown = low + fold(np.arange(op.size[i, axis]) - low, op.high[i, axis] - low, op.border[i])
    at, interp = op.first[i, axis] + op.step[i, axis] * shown, op.interp[i]
    if length == scaled or interp <= Interp.PILLOW_NEAREST:
        return (at if length == scaled else op.nearest(i, axis)[at])[None], np.ones((1, len(at)))
    centre, antialias = (at + 0.5) * length / scaled, is_smooth_pillow(interp)
    if interp == Interp.CV2_AREA_ENLARGING:
        centre, interp = op.enlarging_area(i, axis)[at] + 0.5, Interp.CV2_BILINEAR
    stretch = max(length / scaled, 1) if antialias else 1
    area = interp == Interp.CV2_AREA
    support = length / scaled / 2 + 0.5 if area else stretch * _REACH.get(interp, 1)
    taps = np.floor(centre - support + 0.5) + np.arange(np.ceil(2 * support))[:, None]
    distance = (taps + 0.5 - centre) / stretch
    weights = (support - np.abs(distance)).clip(0, 1) if area else filter_weight(distance, interp)
    if antialias:  # Pillow drops the taps outside the window; OpenCV repeats the last pixel.
        weights *= (taps >= 0) & (taps < length)
    return taps.clip(0, length - 1).astype(np.int64), weights / weights.sum(axis=0)


def resample(window: torch.Tensor, op: Resample, i: int) -> torch.Tensor:
    """Scale, crop, flip and pad the H x W x C ``window`` of image ``i``. The result is float."""
    image, device, dtype = window, window.device, torch.float32 if op.to_float else window.dtype
    image = image.float() if image.dtype == torch.uint16 else image
    for axis, shape in ((1, (1, -1, 1)), (0, (-1, 1, 1))):
        taps, weights = _taps(op, i, axis)
        total = torch.zeros((), device=device)
        pairs = zip(upload(taps, device), upload(weights.astype('f4'), device), strict=True)
        for tap, weight in pairs:
            total = total + image.index_select(axis, tap) * weight.view(shape)
        # Pillow rounds between its two passes, and OpenCV does not.
        image = rounded(total, dtype) if axis == 0 or is_smooth_pillow(op.interp[i]) else total
    y, x = np.ogrid[: op.size[i, 0], : op.size[i, 1]]
    inside = (y >= op.low[i, 0]) & (y < op.high[i, 0]) & (x >= op.low[i, 1]) & (x < op.high[i, 1])
    if op.border[i] != Border.CONSTANT or inside.all():
        return image
    fill = upload(op.fill[i, : image.shape[2]].astype('f4'), device)
    return torch.where(upload(inside[..., None], device), image, fill)


def warp(image: torch.Tensor, op: Warp, i: int, pixel: Pixel) -> torch.Tensor:
    """See :class:`Warp`. The result is float."""
    height, width, channels = image.shape
    shape = (*op.size[i].tolist(), channels)
    y, x = np.indices(shape[:2]).reshape(2, -1)
    inverse = np.linalg.inv(op.matrix[i])[:2]
    x, y = [source_position(a * x, b * y + c, op.interp[i], pixel) for a, b, c in inverse]
    fill = upload(op.fill[i, None, :channels].astype('f4'), image.device)
    pixels = torch.cat([image.float().reshape(-1, channels), fill])

    interp, pillow = op.interp[i], is_smooth_pillow(op.interp[i])

    def inside(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        if pillow:
            row, column = y + 0.5, x + 0.5
        return (row >= 0) & (row < height) & (column >= 0) & (column < width)

    def read(row: np.ndarray, column: np.ndarray) -> torch.Tensor:
        place = row.clip(0, height - 1) * width + column.clip(0, width - 1)
        at = np.where(inside(row, column), place, height * width).astype(np.int64)
        return pixels.index_select(0, upload(at, image.device))

    def per_pixel(values: np.ndarray) -> torch.Tensor:
        return upload(values.astype('f4')[:, None], image.device)

    if interp <= Interp.PILLOW_NEAREST:
        return read(y, x).view(shape)
    reach = range(-1, 3) if interp in (Interp.CV2_BICUBIC, Interp.PILLOW_BICUBIC) else range(2)
    total, covered = torch.zeros((), device=image.device), np.zeros(len(x))
    for row in (np.floor(y) + k for k in reach):
        for column in (np.floor(x) + k for k in reach):
            weight = warp_weight(row - y, interp) * warp_weight(column - x, interp)
            total = total + read(row, column) * per_pixel(weight)
            covered += weight * inside(row, column)
    if op.fades[i]:
        outside = fill * per_pixel(1 - covered)
        total = (total - outside) * per_pixel(covered) + outside
    return rounded(total + (NUDGE - 0.5) if pillow else total, image.dtype).view(shape)


def paste(source: Images, op: Paste, i: int) -> torch.Tensor:
    """Result ``i``, as integers."""
    shape, device = (*op.size[i].tolist(), source.channels), source.data.device
    total, count = torch.zeros((2, *shape), dtype=torch.int32, device=device)
    *weights, bias = op.blends.get(i, (1,) * len(op.of(i)) + (0,))
    for (piece, top, left), weight in zip(op.of(i), weights, strict=False):
        image = source.tensor(piece)
        sums, counts = (
            one.narrow(0, top, image.shape[0]).narrow(1, left, image.shape[1])
            for one in (total, count)
        )
        if piece in op.stencils:
            bits = np.unpackbits(op.stencils[piece], axis=1, count=image.shape[1])
            shows = upload(bits, device).unsqueeze(2) > 0
            sums.copy_(torch.where(shows, image, sums))
            counts.masked_fill_(shows, 1)
        else:
            sums.add_(image, alpha=weight)
            counts.add_(1)
    fill = upload(op.fill[i, : source.channels], device)
    value = (
        ((total + bias) // WHOLE).clamp(0, 255) if i in op.blends else total // count.clamp(min=1)
    )
    return torch.where(count > 0, value, fill)
