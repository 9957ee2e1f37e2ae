"""Filter and fill kernels. Both treat the channels alike, so their items are values."""

import triton
import triton.language as tl

from ...plan import PALETTE_SIZE
from .. import base
from .common import clamp, field, kernel, reflect, truncate
from .layouts import FILL, FILTER, FILTER_REALS

NUDGE = tl.constexpr(base.NUDGE)
HASH_FIRST = tl.constexpr(base.HASH[0])
HASH_SECOND = tl.constexpr(base.HASH[1])
PALETTE = tl.constexpr(PALETTE_SIZE)


@triton.jit
def _inside(position, length, mirror):
    folded = reflect(position, length, 0) if mirror else clamp(position, length)
    return folded


@kernel
def filter_kernel(
    data, rows, reals, tiles, programs, C: tl.constexpr, BLOCK: tl.constexpr, LAYOUTS: tl.constexpr
):
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // tiles) * FILTER.COLUMNS
    real = reals + (program // tiles) * FILTER_REALS.COLUMNS
    height, width = field(row, FILTER.height), field(row, FILTER.width)
    if (program % tiles) * BLOCK >= height * width * C:
        return
    byte = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    valid = byte < height * width * C
    y, x = byte // (width * C), byte // C % width
    y_radius, x_radius = field(row, FILTER.y_radius), field(row, FILTER.x_radius)
    mirror = field(row, FILTER.reflect) != 0
    image, edge = data + tl.load(row + FILTER.source), tl.load(real + FILTER_REALS.edge)
    own = tl.load(image + byte, mask=valid, other=0).to(tl.float32)

    total, falloff = tl.load(real + FILTER_REALS.centre), tl.load(real + FILTER_REALS.falloff)
    weighted = own * total
    j = -y_radius
    while j <= y_radius:
        y_weight = tl.where((j != 0) & (tl.abs(j) == y_radius), edge, 1.0)
        line = _inside(y + j, height, mirror) * width
        k = -x_radius
        while k <= x_radius:
            weight = y_weight * tl.where((k != 0) & (tl.abs(k) == x_radius), edge, 1.0)
            if falloff != 0.0:
                weight *= tl.exp(-falloff * (j * j + k * k).to(tl.float32))
            at = image + ((line + _inside(x + k, width, mirror)) * C + byte % C)
            weighted += weight * tl.load(at, mask=valid, other=0).to(tl.float32)
            total += weight
            k += 1
        j += 1
    smooth = tl.floor(weighted / total + 0.5)
    frame = (y == 0) | (y == height - 1) | (x == 0) | (x == width - 1)
    smooth = tl.where(frame & (field(row, FILTER.framed) != 0), own, smooth)
    blended = smooth + tl.load(real + FILTER_REALS.factor) * (own - smooth) + NUDGE
    tl.store(data + tl.load(row + FILTER.out) + byte, truncate(blended), mask=valid)


@kernel
def fill_kernel(
    data,
    rows,
    palettes,
    fills,
    tiles,
    programs,
    C: tl.constexpr,
    DEEP: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // tiles) * FILL.COLUMNS
    line, palette = field(row, FILL.width) * C, field(row, FILL.palette)
    item = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    valid = item < field(row, FILL.height) * line
    if palette < 0:
        colour = fills + program // tiles * C if DEEP else row + FILL.colour
        value = tl.load(colour + item % C).to(data.dtype.element_ty)
    else:
        state = item.to(tl.uint32) + tl.load(row + FILL.seed).to(tl.uint32)
        state = (state ^ (state >> 16)) * tl.full([], HASH_FIRST, tl.uint32)
        state = (state ^ (state >> 15)) * tl.full([], HASH_SECOND, tl.uint32)
        value = tl.load(palettes + (palette * C + item % C) * PALETTE + (state >> 20).to(tl.int32))
    corner = data + tl.load(row + FILL.corner)
    tl.store(corner + (item // line * field(row, FILL.row_stride) + item % line), value, mask=valid)
