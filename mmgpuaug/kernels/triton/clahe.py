"""CLAHE: clear and count a histogram for each tile, turn each into a table, and blend the tables.

An image has PLANES sets of tiles: one for each channel, or with LIGHTNESS one in all.
"""

import triton
import triton.language as tl

from .. import lab
from .common import clamp, field, reflect, store_pixel, store_value
from .layouts import CLAHE, CLAHE_REALS

WEIGHT_BITS = tl.constexpr(lab.WEIGHT_BITS)
ROOT_BITS = tl.constexpr(lab.ROOT_BITS)
L_GAIN = tl.constexpr(lab.L_GAIN)
L_BIAS = tl.constexpr(lab.L_BIAS)
ROOTS = tl.constexpr(9 + 256)  # `numbers` is lab.XYZ_WEIGHTS, and then lab.tables()
_tiled = triton.jit(do_not_specialize=['down', 'across', 'tiles', 'programs'])


@triton.jit
def _to_even(value):
    """Round as OpenCV does. At this size, float32 has no bit left for a fraction."""
    return (value + 12582912.0) - 12582912.0


@triton.jit
def _descaled(value, BITS: tl.constexpr):
    return ((value >> (BITS - 1)) + 1) >> 1


@triton.jit
def _root(at, mask, numbers, AXIS: tl.constexpr):
    """The cube root of the pixels' X, Y or Z."""
    total = tl.zeros(at.shape, tl.int32)
    for channel in tl.static_range(3):
        level = tl.load(at + channel, mask=mask, other=0).to(tl.int32)
        total += tl.load(numbers + 9 + level) * tl.load(numbers + 3 * AXIS + channel)
    return tl.load(numbers + ROOTS + _descaled(total, WEIGHT_BITS))


@triton.jit
def _level(at, mask, numbers, LIGHTNESS: tl.constexpr):
    if LIGHTNESS:
        level = _descaled(L_GAIN * _root(at, mask, numbers, 1) + L_BIAS, ROOT_BITS)
    else:
        level = tl.load(at, mask=mask, other=0).to(tl.int32)
    return level


@triton.jit(do_not_specialize=['programs'])
def clear_kernel(tables, programs, BINS: tl.constexpr, STEP: tl.constexpr, LAYOUTS: tl.constexpr):
    program = tl.program_id(0)
    if program >= programs:
        return
    for start in range(0, BINS, STEP):
        tl.store(tables + program.to(tl.int64) * BINS + start + tl.arange(0, STEP), 0)


@_tiled
def tally_kernel(
    data,
    rows,
    numbers,
    tables,
    down,
    across,
    tiles,
    programs,
    PLANES: tl.constexpr,
    LIGHTNESS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """It covers the image as OpenCV pads it, to whole tiles."""
    program = tl.program_id(0)
    if program >= programs:
        return
    image, item = program // tiles, (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    row = rows + image * CLAHE.COLUMNS
    tile_height, tile_width = field(row, CLAHE.tile_height), field(row, CLAHE.tile_width)
    y, x = item // PLANES // (tile_width * across), item // PLANES % (tile_width * across)
    valid, width = y < tile_height * down, field(row, CLAHE.width)
    pixel = reflect(y, field(row, CLAHE.height), 0) * width + reflect(x, width, 0)
    at = data + tl.load(row + CLAHE.image) + (pixel * (3 if LIGHTNESS else PLANES) + item % PLANES)
    table = ((image * PLANES + item % PLANES) * down + y // tile_height) * across + x // tile_width
    level = _level(at, valid, numbers, LIGHTNESS)
    tl.atomic_add(tables + table.to(tl.int64) * BINS + level, 1, mask=valid, sem='relaxed')


@triton.jit(do_not_specialize=['each', 'programs'])
def equalise_kernel(
    rows,
    reals,
    tables,
    each,
    programs,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """One histogram a program, of which an image has ``each``. It becomes its table in place."""
    program = tl.program_id(0)
    if program >= programs:
        return
    row, table = rows + program // each * CLAHE.COLUMNS, tables + program.to(tl.int64) * BINS
    gain = tl.load(reals + program // each * CLAHE_REALS.COLUMNS + CLAHE_REALS.gain)
    limit, excess = (
        field(row, CLAHE.limit),
        field(row, CLAHE.tile_height) * field(row, CLAHE.tile_width),
    )
    for start in range(0, BINS, STEP):
        excess -= tl.sum(tl.minimum(tl.load(table + start + tl.arange(0, STEP)), limit), 0)
    rest, before = excess % BINS, excess * 0
    for start in range(0, BINS, STEP):
        level = start + tl.arange(0, STEP)
        kept = tl.minimum(tl.load(table + level), limit)
        below = before + tl.cumsum(kept, 0) + excess // BINS * (level + 1)
        below += tl.minimum(level // (BINS // tl.maximum(rest, 1)) + 1, rest)
        before += tl.sum(kept, 0)
        tl.store(table + level, _to_even(below.to(tl.float32) * gain).to(tl.int32))


@triton.jit
def _neighbours(position, gain, count):
    """The tiles on either side of a position, and the second one's share."""
    at = position.to(tl.float32) * gain - 0.5
    first = tl.floor(at).to(tl.int32)
    return clamp(first, count), clamp(first + 1, count), at - tl.floor(at)


@triton.jit
def _blended(line, left, right, share, mask, BINS: tl.constexpr):
    first = tl.load(line + left.to(tl.int64) * BINS, mask=mask, other=0).to(tl.float32)
    second = tl.load(line + right.to(tl.int64) * BINS, mask=mask, other=0).to(tl.float32)
    return first * (1.0 - share) + second * share


@triton.jit
def _cubed(root):
    return tl.where(root > 6.0 / 29.0, root * root * root, (root - 16.0 / 116.0) * (108.0 / 841.0))


@triton.jit
def _shown(weights, x, y, z):
    """One channel's level, and a half, from X, Y and Z."""
    light = tl.load(weights) * x + tl.load(weights + 1) * y + tl.load(weights + 2) * z
    curved = 1.055 * tl.exp(tl.log(tl.maximum(light, 0.003)) * (1.0 / 2.4)) - 0.055
    return 255.0 * tl.where(light > 0.0031308, curved, 12.92 * light) + 0.5


@_tiled
def blend_kernel(
    data,
    rows,
    reals,
    numbers,
    weights,
    tables,
    down,
    across,
    tiles,
    programs,
    PLANES: tl.constexpr,
    LIGHTNESS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    program = tl.program_id(0)
    if program >= programs:
        return
    image, item = program // tiles, (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    row, real = rows + image * CLAHE.COLUMNS, reals + image * CLAHE_REALS.COLUMNS
    y, x = item // PLANES // field(row, CLAHE.width), item // PLANES % field(row, CLAHE.width)
    valid = y < field(row, CLAHE.height)
    at = data + tl.load(row + CLAHE.image) + item * (3 if LIGHTNESS else 1)
    top, bottom, y_share = _neighbours(y, tl.load(real + CLAHE_REALS.y_gain), down)
    left, right, x_share = _neighbours(x, tl.load(real + CLAHE_REALS.x_gain), across)
    own, first = (
        tables + _level(at, valid, numbers, LIGHTNESS),
        (image * PLANES + item % PLANES) * down,
    )
    top, bottom = (first + top) * across, (first + bottom) * across
    upper = _blended(own, top + left, top + right, x_share, valid, BINS)
    lower = _blended(own, bottom + left, bottom + right, x_share, valid, BINS)
    level = _to_even(upper * (1.0 - y_share) + lower * y_share)
    if LIGHTNESS:
        before, root = _root(at, valid, numbers, 1), (level * (100.0 / 255.0) + 16.0) / 116.0
        a = _descaled(500 * (_root(at, valid, numbers, 0) - before), ROOT_BITS).to(tl.float32)
        b = _descaled(200 * (before - _root(at, valid, numbers, 2)), ROOT_BITS).to(tl.float32)
        big_x, big_y, big_z = _cubed(root + a / 500.0), _cubed(root), _cubed(root - b / 200.0)
        blue, green = _shown(weights, big_x, big_y, big_z), _shown(weights + 3, big_x, big_y, big_z)
        store_pixel(at, blue, green, _shown(weights + 6, big_x, big_y, big_z), blue, valid, 3)
    else:
        store_value(at, level, valid)
