"""Histogram, table and colour kernels, which share their rows and their reals; and tint."""

import triton
import triton.language as tl

from ...plan import ColourKind
from .. import base
from .common import field, kernel, load_pixel, store_pixel, truncate
from .layouts import COLOUR, COLOUR_REALS, TINT, TINT_REALS

MATRIX = tl.constexpr(ColourKind.MATRIX.value)
TABLE = tl.constexpr(ColourKind.TABLE.value)
AUTOCONTRAST = tl.constexpr(ColourKind.AUTOCONTRAST.value)
EQUALIZE = tl.constexpr(ColourKind.EQUALIZE.value)
CONTRAST = tl.constexpr(ColourKind.CONTRAST.value)
GREY = tl.constexpr(ColourKind.GREY.value)
HSV = tl.constexpr(ColourKind.HSV.value)
NUDGE = tl.constexpr(base.NUDGE)
TO_BYTE = tl.constexpr(base.TO_BYTE)
EPSILON = tl.constexpr(base.EPSILON)


@triton.jit(do_not_specialize=['programs'])
def histogram_kernel(
    data,
    rows,
    counts,
    programs,
    C: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """Each program writes its own partial counts, so nothing is zeroed or added atomically."""
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // (CHUNKS * C)) * COLOUR.COLUMNS
    channel = (program // CHUNKS) % C
    grey = field(row, COLOUR.kind) == CONTRAST
    if grey & (channel > 0):
        return
    image, pixels = data + tl.load(row + COLOUR.image), field(row, COLOUR.pixels)
    level = tl.arange(0, 256)
    total = tl.zeros([256], tl.int32)
    start = (program % CHUNKS) * BLOCK
    while start < pixels:
        pixel = start + tl.arange(0, BLOCK)
        value = tl.load(image + pixel * C + channel, mask=pixel < pixels, other=0).to(tl.int32)
        if C == 3:  # noqa: SIM102 (the outer test is made at compile time)
            if grey:
                g = tl.load(image + pixel * C + 1, mask=pixel < pixels, other=0).to(tl.int32)
                r = tl.load(image + pixel * C + 2, mask=pixel < pixels, other=0).to(tl.int32)
                value = value * field(row, COLOUR.grey) + g * field(row, COLOUR.grey + 1)
                value += r * field(row, COLOUR.grey + 2)
                value = (value + tl.where(field(row, COLOUR.in_floats) != 0, 0, 32768)) >> 16
        past_end = tl.maximum(start + BLOCK - pixels, 0)  # these were loaded as 0
        total += tl.histogram(value, 256) - tl.where(level == 0, past_end, 0)
        start += CHUNKS * BLOCK
    tl.store(counts + program * 256 + level, total)


@triton.jit(do_not_specialize=['programs'])
def table_kernel(
    rows,
    reals,
    counts,
    tables,
    programs,
    C: tl.constexpr,
    CHUNKS: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """One table per program, in the arithmetic of ``reference.colour.adaptive_table``."""
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // C) * COLOUR.COLUMNS
    real = reals + (program // C) * COLOUR_REALS.COLUMNS
    kind, pixels, level = field(row, COLOUR.kind), field(row, COLOUR.pixels), tl.arange(0, 256)
    plane = tl.where(kind == CONTRAST, program // C * C, program)
    count = tl.zeros([256], tl.int32)
    for chunk in tl.static_range(CHUNKS):
        count += tl.load(counts + (plane * CHUNKS + chunk) * 256 + level)
    high = tl.max(tl.where(count > 0, level, 0), 0)
    table = level.to(tl.float32)
    if kind == AUTOCONTRAST:
        low = tl.min(tl.where(count > 0, level, 255), 0)
        gain = 255.0 / tl.maximum(high - low, 1).to(tl.float64)
        stretched = level.to(tl.float64) * gain - low.to(tl.float64) * gain
        table = tl.where(high > low, stretched.to(tl.int32), level).to(tl.float32)
    elif kind == EQUALIZE:
        step = (pixels - tl.sum(tl.where(level == high, count, 0), 0)) // 255
        spread = (tl.cumsum(count, 0) - count + step // 2) // tl.maximum(step, 1)
        table = tl.where(step > 0, spread, level).to(tl.float32)
    else:
        both = 2 * pixels.to(tl.int64)
        twice = 2 * tl.sum(count.to(tl.int64) * level, 0) + pixels
        mean = twice // both
        amount = real + COLOUR_REALS.amount
        if field(row, COLOUR.in_floats) != 0:
            exact = (twice - pixels).to(tl.float32) / both.to(tl.float32)
            table = exact + tl.load(amount) * (level.to(tl.float32) - exact) + NUDGE
        elif field(row, COLOUR.pillow) != 0:
            table = mean.to(tl.float32) + tl.load(amount) * (level - mean).to(tl.float32)
        else:
            even = tl.where((twice % both == 0) & (mean % 2 == 1), mean - 1, mean)
            rest = (even.to(tl.float32) * tl.load(real + COLOUR_REALS.complement)).to(tl.float64)
            share, wide = tl.load(amount).to(tl.float64), tl.load(row + COLOUR.wide)
            if wide != 0:
                share = wide.to(tl.float64, bitcast=True)
                rest = even.to(tl.float64) * (1.0 - share)
            table = (level.to(tl.float64) * share + rest).to(tl.float32)
    tl.store(tables + program * 256 + level, truncate(table))


@triton.jit
def _dot(m, b, g, r):
    return tl.load(m + 3) + tl.load(m) * b + tl.load(m + 1) * g + tl.load(m + 2) * r


@triton.jit
def _weighed(channel, weight):
    return channel.to(tl.float64) * tl.load(weight).to(tl.float64, bitcast=True)


@triton.jit
def _from_hsv(sector, saturation, value, phase):
    k = sector + phase
    k = tl.where(k >= 6.0, k - 6.0, k)
    ramp = tl.minimum(tl.maximum(tl.minimum(k, 4.0 - k), 0.0), 1.0)
    return value * (1.0 - saturation * ramp)


@triton.jit
def _to_bgr(sector, saturation, value, bias):
    """From a hue in sixths of a turn, and a saturation from 0 to 1."""
    b, g = _from_hsv(sector, saturation, value, 1.0), _from_hsv(sector, saturation, value, 3.0)
    return b + bias, g + bias, _from_hsv(sector, saturation, value, 5.0) + bias


@triton.jit
def _hexagon(b, g, r):
    """As ``reference.colour._hexagon``."""
    value = tl.maximum(tl.maximum(b, g), r)
    chroma = value - tl.minimum(tl.minimum(b, g), r)
    angle = tl.where(g == value, 2 * chroma + b - r, 4 * chroma + r - g)
    return tl.where(r == value, g - b, angle), chroma, value


@triton.jit
def _divided(number, top, by):
    return (number * ((top * 8192 + by) // tl.maximum(2 * by, 1)) + 2048) >> 12


@triton.jit
def _through_hsv(b, g, r, tables):
    angle, chroma, value = _hexagon(b, g, r)
    hue = _divided(angle, 30, chroma)
    sector = tl.load(tables + tl.where(hue < 0, hue + 180, hue)).to(tl.float32) * (1.0 / 30.0)
    saturation = tl.load(tables + 256 + _divided(chroma, 255, value)).to(tl.float32) * (1.0 / 255.0)
    return _to_bgr(sector, saturation, tl.load(tables + 512 + value).to(tl.float32), NUDGE)


@triton.jit
def _shift_hue(b, g, r, shift, pillow):
    angle, chroma, value = _hexagon(b, g, r)
    turn = 6 * tl.maximum(chroma, 1)
    angle = tl.where(angle < 0, angle + turn, angle)
    hue = tl.where(pillow, angle * 510, angle * 512 + turn) // (2 * turn)
    saturation = (chroma * 510 + tl.where(pillow, 0, value)) // tl.maximum(2 * value, 1)
    sector = ((hue + shift) & 255).to(tl.float32) * (6.0 / 255.0)
    return _to_bgr(sector, saturation.to(tl.float32) * (1.0 / 255.0), value.to(tl.float32), 0.5)


@triton.jit
def _shift_hue_in_floats(b, g, r, shift):
    angle, chroma, value = _hexagon(b, g, r)
    sector = angle / tl.maximum(chroma, 1.0) + shift * (6.0 / 256.0)
    sector -= 6.0 * tl.floor(sector * (1.0 / 6.0))
    return _to_bgr(sector, chroma / tl.maximum(value, 1.0), value * TO_BYTE, 0.0)


@kernel
def colour_kernel(
    data,
    rows,
    reals,
    tables,
    tiles,
    programs,
    C: tl.constexpr,
    HAS_HSV: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    program = tl.program_id(0)
    if program >= programs:
        return
    image = program // tiles
    row, real = rows + image * COLOUR.COLUMNS, reals + image * COLOUR_REALS.COLUMNS
    pixels, kind = field(row, COLOUR.pixels), field(row, COLOUR.kind)
    if (program % tiles) * BLOCK >= pixels:
        return
    item = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    if (kind >= TABLE) & (kind < GREY):
        # A table treats bytes alone, so this tile's bytes are taken in order, fully coalesced.
        for part in tl.static_range(C):
            byte = ((program % tiles) * C + part) * BLOCK + tl.arange(0, BLOCK)
            place = data + tl.load(row + COLOUR.image) + byte
            level = tl.load(place, mask=byte < pixels * C, other=0).to(tl.int32)
            looked_up = tl.load(tables + (image * C + byte % C) * 256 + level)
            tl.store(place, looked_up, mask=byte < pixels * C)
    else:
        at = data + tl.load(row + COLOUR.image) + item * C
        b, g, r, _ = load_pixel(at, 1, item < pixels, C)
        if kind == MATRIX:
            m = real + COLOUR_REALS.matrix
            c0, c1, c2 = _dot(m, b, g, r), _dot(m + 4, b, g, r), _dot(m + 8, b, g, r)
        elif kind == GREY:
            weights = row + COLOUR.grey
            total = _weighed(b, weights) + _weighed(g, weights + 1) + _weighed(r, weights + 2)
            c0 = tl.floor(total).to(tl.float32)
            c1, c2 = c0, c0
        elif field(row, COLOUR.in_floats) != 0:
            c0, c1, c2 = _shift_hue_in_floats(b, g, r, tl.load(real + COLOUR_REALS.amount))
        else:
            c0, c1, c2 = _shift_hue(
                b.to(tl.int32),
                g.to(tl.int32),
                r.to(tl.int32),
                field(real, COLOUR_REALS.amount),
                field(row, COLOUR.pillow) != 0,
            )
        if HAS_HSV:  # noqa: SIM102 (the outer test is made at compile time)
            if kind == HSV:
                own = tables + image * C * 256
                c0, c1, c2 = _through_hsv(b.to(tl.int32), g.to(tl.int32), r.to(tl.int32), own)
        store_pixel(at, c0, c1, c2, c0, item < pixels, C)


@kernel
def tint_kernel(
    source, out, rows, reals, tiles, programs, BLOCK: tl.constexpr, LAYOUTS: tl.constexpr
):
    program = tl.program_id(0)
    if program >= programs:
        return
    row, real = (
        rows + program // tiles * TINT.COLUMNS,
        reals + program // tiles * TINT_REALS.COLUMNS,
    )
    pixel = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    valid = pixel < field(row, TINT.pixels)
    b, g, r, _ = load_pixel(source + tl.load(row + TINT.source) + pixel * 3, 1, valid, 3)
    shift, gain = tl.load(real + TINT_REALS.shift), tl.load(real + TINT_REALS.gain)
    angle, chroma, value = _hexagon((b + shift) * gain, (g + shift) * gain, (r + shift) * gain)
    factor = tl.load(real + TINT_REALS.saturation)
    saturation = chroma / (tl.abs(value) + EPSILON) * factor
    saturation = tl.where(factor > 1.0, tl.minimum(saturation, 1.0), saturation)
    sector = angle / (chroma + EPSILON) + tl.load(real + TINT_REALS.hue) * (1.0 / 60.0)
    sector -= 6.0 * tl.floor(sector * (1.0 / 6.0))
    at = out + tl.load(row + TINT.out) + pixel * 3
    for channel in tl.static_range(3):
        phase = 1.0 + 2.0 * field(row, TINT.order + channel).to(tl.float32)
        colour = _from_hsv(sector, saturation, value, phase)
        tl.store(at + channel, colour * tl.load(real + TINT_REALS.late_gain), mask=valid)
