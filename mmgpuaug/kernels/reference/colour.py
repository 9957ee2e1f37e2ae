"""Statistics and pointwise colour operations."""

from __future__ import annotations

import numpy as np
import torch

from ...plan import Colour, ColourKind, Tint
from ..base import EPSILON, GREY_WEIGHTS, NUDGE, TENSOR_GREY_WEIGHTS, TO_BYTE
from ..memory import float64_device, upload
from ..opencv import blends_in_float64


def recolour(image: torch.Tensor, op: Colour, i: int) -> torch.Tensor:
    """The H x W x C ``image`` after the operation that ``op`` holds for image ``i``."""
    kind, amount, pillow = int(op.kind[i]), float(op.amount[i]), bool(op.pillow[i])
    if kind == ColourKind.MATRIX:
        *columns, total = upload(op.matrix[i], image.device).unbind(1)
        for column, channel in zip(columns, image.split(1, dim=2), strict=True):
            total = total + channel * column
        return total.clamp(0, 255).to(torch.uint8)
    precise = float64_device(image.device)
    if kind == ColourKind.GREY:
        b, g, r = (image.to(precise) * upload(op.weights[i], precise)).split(1, dim=2)
        return (b + g + r).clamp(0, 255).to(torch.uint8).to(image.device).expand(image.shape)
    if kind == ColourKind.HUE and op.in_floats[i]:
        angle, chroma, value = _hexagon(image.float())
        sector = angle / chroma.clamp(min=1) + amount * (6 / 256)
        return _from_hsv(sector, chroma / value.clamp(min=1), value * TO_BYTE).to(torch.uint8)
    if kind == ColourKind.HUE:
        return _shift_hue(image, int(amount), pillow)
    if kind == ColourKind.HSV:
        return _through_hsv(image, upload(op.tables[i], image.device))
    if kind == ColourKind.TABLE:
        table = upload(op.tables[i], image.device)
    elif kind == ColourKind.CONTRAST and op.in_floats[i]:
        grey = _grey(image, TENSOR_GREY_WEIGHTS, 0)
        mean, level = grey.sum() / grey.numel(), torch.arange(256, device=image.device)
        table = (mean + amount * (level - mean) + NUDGE).clamp(0, 255).to(torch.uint8)
    else:
        counted = _grey(image, GREY_WEIGHTS[pillow]) if kind == ColourKind.CONTRAST else image
        counts = _histograms(counted).to(precise)
        table = adaptive_table(counts, kind, amount, pillow).to(image.device)
    values = image.flatten(0, 1).t().long()
    return table.expand(len(values), 256).gather(1, values).t().reshape(image.shape)


def adaptive_table(counts: torch.Tensor, kind: int, factor: float, pillow: bool) -> torch.Tensor:
    """uint8 tables from (C, 256) int64 histograms, in the arithmetic that mmcv uses."""
    level = torch.arange(256, device=counts.device).expand(counts.shape)
    total = counts.sum(1, keepdim=True)
    high = torch.where(counts > 0, level, 0).amax(1, keepdim=True)
    if kind == ColourKind.AUTOCONTRAST:
        low = torch.where(counts > 0, level, 255).amin(1, keepdim=True)
        span = (high - low).clamp(min=1).double()
        gain = torch.full_like(span, 255) / span  # `255 / span` would round twice
        table = torch.where(high > low, level * gain - low * gain, level)
    elif kind == ColourKind.EQUALIZE:
        step = (total - counts.gather(1, high)) // 255
        below = counts.cumsum(1) - counts
        table = torch.where(step > 0, (below + step // 2) // step.clamp(min=1), level)
    else:
        twice = 2 * (counts * level).sum(1, keepdim=True) + total
        mean = twice // (2 * total)
        share, other = np.array([factor, 1 - factor], dtype=np.float32).tolist()
        if pillow:
            table = mean + share * (level - mean).float()
        else:  # a tie rounds to even, and in float32 the blend is one fused multiply-add
            mean = mean - ((twice % (2 * total) == 0) & (mean % 2 == 1)).long()
            rest = (mean.float() * other).double()
            if blends_in_float64():
                share, rest = factor, mean.double() * (1 - factor)
            table = (level.double() * share + rest).float()
    return table.clamp(0, 255).to(torch.uint8)


def _histograms(image: torch.Tensor) -> torch.Tensor:
    values = image.flatten(0, 1).t().long()
    return values.new_zeros(len(values), 256).scatter_add_(1, values, torch.ones_like(values))


def _grey(image: torch.Tensor, bgr: tuple[int, ...], bias: int = 32768) -> torch.Tensor:
    if image.shape[2] == 1:
        return image
    weights = upload(np.array(bgr), image.device)
    return ((image * weights).sum(2, keepdim=True) + bias) // 65536


def _shift_hue(image: torch.Tensor, shift: int, pillow: bool) -> torch.Tensor:
    """Through 8-bit HSV and back. Pillow truncates on the way there, and OpenCV rounds."""
    angle, chroma, value = _hexagon(image.long())
    turn = 6 * chroma.clamp(min=1)
    angle %= turn
    if pillow:
        hue, saturation = angle * 255 // turn, chroma * 255 // value.clamp(min=1)
    else:
        hue = (angle * 512 + turn) // (2 * turn)
        saturation = (chroma * 510 + value) // (2 * value).clamp(min=1)
    sector = (hue + shift) % 256 * (6 / 255)
    return (_from_hsv(sector, saturation / 255, value) + 0.5).to(torch.uint8)


def _hexagon(image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The signed hue, in sixths of a turn, times the chroma; the chroma; and the value."""
    b, g, r = image.unbind(2)
    value = torch.maximum(torch.maximum(b, g), r)
    chroma = value - torch.minimum(torch.minimum(b, g), r)
    angle = torch.where(g == value, 2 * chroma + b - r, 4 * chroma + r - g)
    return torch.where(r == value, g - b, angle), chroma, value


def _from_hsv(sector: torch.Tensor, saturation: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    ramps = (torch.minimum(k, 4 - k).clamp(0, 1) for k in ((sector + p) % 6 for p in (1, 3, 5)))
    return torch.stack([value * (1 - saturation * ramp) for ramp in ramps], dim=2)


def _through_hsv(image: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
    """OpenCV divides through 12-bit reciprocals. Its vector code truncates on the way back."""
    angle, chroma, value = _hexagon(image.long())

    def divided(number: torch.Tensor, top: int, by: torch.Tensor) -> torch.Tensor:
        return (number * ((top * 8192 + by) // (2 * by).clamp(min=1)) + 2048) >> 12

    hsv = divided(angle, 30, chroma) % 180, divided(chroma, 255, value), value
    hue, saturation, value = map(torch.take, tables.float().unbind(), hsv)
    return (_from_hsv(hue / 30, saturation / 255, value) + NUDGE).to(torch.uint8)


def tint(image: torch.Tensor, op: Tint, i: int) -> torch.Tensor:
    """See :class:`Tint`."""
    angle, chroma, value = _hexagon((image.float() + float(op.shift[i])) * float(op.gain[i]))
    saturation = chroma / (value.abs() + EPSILON) * float(op.saturation[i])
    saturation = saturation.clamp(0, 1) if op.saturation[i] > 1 else saturation
    colours = _from_hsv(angle / (chroma + EPSILON) + float(op.hue[i]) / 60, saturation, value)
    return colours.index_select(2, upload(op.order[i], image.device)) * float(op.late_gain[i])
