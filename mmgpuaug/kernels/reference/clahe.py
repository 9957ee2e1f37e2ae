"""Contrast-limited adaptive histogram equalisation, in OpenCV's arithmetic."""

from __future__ import annotations

import itertools

import numpy as np
import torch

from ...plan import Border, Clahe
from .. import lab
from ..memory import upload
from .geometry import fold, rounded


def clahe(image: torch.Tensor, op: Clahe) -> torch.Tensor:
    """An H x W x C image, equalised. The result is float."""
    bins, levels = 256 ** image.element_size(), image.long()
    if op.lightness:
        lightness, a, b = _to_lab(levels)
        return _from_lab(_equalised(lightness, op, bins), a, b)
    return torch.stack([_equalised(plane, op, bins) for plane in levels.unbind(2)], dim=2)


def _equalised(plane: torch.Tensor, op: Clahe, bins: int) -> torch.Tensor:
    """Blend, at each pixel, the tables of the four nearest tiles."""
    tile, device = op.tiles(np.array([plane.shape]))[0].tolist(), plane.device
    tables, axes = _tables(plane, op, tile, bins).flatten(), []
    for length, side, count in zip(plane.shape, tile, op.grid, strict=True):
        at = np.arange(length, dtype=np.float32) * (1 / np.float32(side)) - np.float32(0.5)
        first, share = np.floor(at).astype(np.int64), at - np.floor(at)
        pairs = (first.clip(0, count - 1), 1 - share), ((first + 1).clip(0, count - 1), share)
        axes.append([[upload(part, device) for part in pair] for pair in pairs])
    total = torch.zeros((), device=device)
    for row, y_share in axes[0]:
        line = torch.zeros((), device=device)
        for column, x_share in axes[1]:
            number = row.unsqueeze(1) * op.grid[1] + column
            line = line + tables.take(number * bins + plane) * x_share
        total = total + line * y_share.unsqueeze(1)
    return total.round()


def _tables(plane: torch.Tensor, op: Clahe, tile: list[int], bins: int) -> torch.Tensor:
    limit, area = int(op.limits(np.array([plane.shape]), bins)[0]), tile[0] * tile[1]
    for axis, (side, count) in enumerate(zip(tile, op.grid, strict=True)):
        at = fold(np.arange(side * count), plane.shape[axis], Border.REFLECT)
        plane = plane.index_select(axis, upload(at, plane.device))
    tiles = plane.view(*itertools.chain(*zip(op.grid, tile, strict=True))).transpose(1, 2)
    tiles = tiles.reshape(-1, area)
    counts = tiles.new_zeros(len(tiles), bins).scatter_add_(1, tiles, torch.ones_like(tiles))
    kept, level = counts.clamp(max=limit), torch.arange(bins, device=plane.device)
    # What is cut off is shared out evenly, and the remainder one each at regular steps.
    excess = area - kept.sum(1, keepdim=True)
    rest = excess % bins
    below = kept.cumsum(1) + excess // bins * (level + 1)
    below += torch.minimum(level // (bins // rest.clamp(min=1)) + 1, rest)
    return (below.float() * float(np.float32(bins - 1) / np.float32(area))).round()


def _to_lab(levels: torch.Tensor) -> list[torch.Tensor]:
    """L from 0 to 255, and a and b about 0."""
    linear, roots = upload(lab.tables(), levels.device).long().tensor_split([256])
    light = linear.take(levels).unsqueeze(2) * upload(lab.XYZ_WEIGHTS, levels.device)
    x, y, z = roots.take(_descaled(light.sum(3), lab.WEIGHT_BITS)).unbind(2)
    scaled = lab.L_GAIN * y + lab.L_BIAS, 500 * (x - y), 200 * (y - z)
    return [_descaled(one, lab.ROOT_BITS) for one in scaled]


def _descaled(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values + (1 << (bits - 1))) >> bits


def _from_lab(lightness: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    y = (lightness * (100 / 255) + 16) / 116
    roots = torch.stack([y + a / 500, y, y - b / 200], dim=2)
    xyz = torch.where(roots > 6 / 29, roots**3, (roots - 16 / 116) * (108 / 841))
    weights = upload(lab.BGR_WEIGHTS.astype(np.float32), y.device)
    light = (xyz.unsqueeze(2) * weights).sum(3).clamp(0, 1)
    level = torch.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return rounded(255 * level, torch.uint8)
