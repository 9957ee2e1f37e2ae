"""Resample, warp and paste kernels."""

import triton
import triton.language as tl

from ...plan import Border, Interp
from ...plan.geometry import MOST_PIECES, WHOLE
from .. import base, opencv
from .common import clamp, field, kernel, load_pixel, reflect, store_pixel, store_value
from .layouts import AXIS, DEEP_PIXEL_PARTS, INVERSE, PASTE, PIECE, PIXEL_PARTS, RESAMPLE, WARP

PILLOW_NEAREST = tl.constexpr(Interp.PILLOW_NEAREST.value)
CV2_BICUBIC = tl.constexpr(Interp.CV2_BICUBIC.value)
PILLOW_BILINEAR = tl.constexpr(Interp.PILLOW_BILINEAR.value)
PILLOW_BICUBIC = tl.constexpr(Interp.PILLOW_BICUBIC.value)
PILLOW_LANCZOS = tl.constexpr(Interp.PILLOW_LANCZOS.value)
CV2_LANCZOS = tl.constexpr(Interp.CV2_LANCZOS.value)
CV2_AREA = tl.constexpr(Interp.CV2_AREA.value)
CV2_AREA_ENLARGING = tl.constexpr(Interp.CV2_AREA_ENLARGING.value)
NUDGE = tl.constexpr(base.NUDGE)
PARTS = tl.constexpr(PIXEL_PARTS)
DEEP_PARTS = tl.constexpr(DEEP_PIXEL_PARTS)
PIECES = tl.constexpr(MOST_PIECES)
WHOLE_WEIGHT = tl.constexpr(WHOLE)
FIXED = tl.constexpr(opencv.Rounding.FIXED.value)
TO_EVEN = tl.constexpr(opencv.Rounding.TO_EVEN.value)
FIXED_POINT = tl.constexpr(opencv.FIXED_POINT)
FILTER_PARTS = tl.constexpr(opencv.FILTER_PARTS)
CONSTANT = tl.constexpr(Border.CONSTANT.value)
REFLECT = tl.constexpr(Border.REFLECT.value)


@triton.jit
def _weight(distance, interp, PILLOWS_CUBIC: tl.constexpr):
    """Pillow's cubic has the parameter -0.5 in a resize, and -1 in a warp."""
    t = tl.abs(distance)
    a = tl.where(interp == CV2_BICUBIC, -0.75, PILLOWS_CUBIC)
    inner = ((a + 2.0) * t - (a + 3.0)) * t * t + 1.0
    outer = tl.where(t < 2.0, a * (((t - 5.0) * t + 8.0) * t - 4.0), 0.0)
    cubic = (interp == CV2_BICUBIC) | (interp == PILLOW_BICUBIC)
    return tl.where(cubic, tl.where(t < 1.0, inner, outer), tl.maximum(1.0 - t, 0.0))


@triton.jit
def _is_smooth_pillow(interp):
    return (interp >= PILLOW_BILINEAR) & (interp <= PILLOW_LANCZOS)


@triton.jit
def _axis(out, axis, interp, border, lookups, RARE: tl.constexpr, DEEP: tl.constexpr):
    """The taps of output positions ``out``, along the AXIS row ``axis``.

    Returns the first tap, its distance from the centre, the distance between taps, their count,
    the filter's reach, and whether the position shows the image.
    """
    length, scaled = field(axis, AXIS.length), field(axis, AXIS.scaled)
    low, high = field(axis, AXIS.low), field(axis, AXIS.high)
    inside = ((out >= low) & (out < high)) | (border != CONSTANT)
    if border >= REFLECT:
        shown = low + reflect(out - low, high - low, border - REFLECT)
    else:
        shown = low + clamp(out - low, high - low)
    at = field(axis, AXIS.first) + field(axis, AXIS.step) * shown

    ratio = length.to(tl.float32) / scaled.to(tl.float32)
    stretch = tl.where(_is_smooth_pillow(interp), tl.maximum(ratio, 1.0), 1.0)
    reach = tl.where((interp == CV2_BICUBIC) | (interp == PILLOW_BICUBIC), 2.0, 1.0)
    whole, centre = at * 0, (at.to(tl.float32) + 0.5) * ratio  # the centre is their sum
    if DEEP:  # a thousandth of a pixel shows in 16 bits, and float32 is no finer in a large image
        exact = (at.to(tl.float64) + 0.5) * tl.load(axis + AXIS.ratio).to(tl.float64, bitcast=True)
        whole = exact.to(tl.int32)
        centre = (exact - whole.to(tl.float64)).to(tl.float32)
    table = lookups + tl.load(axis + AXIS.lookup)
    if RARE:
        reach = tl.where(interp == PILLOW_LANCZOS, 3.0, tl.where(interp == CV2_LANCZOS, 4.0, reach))
        reach = tl.where(interp == CV2_AREA, 0.5 * ratio + 0.5, reach)
        listed = (interp == CV2_AREA_ENLARGING) & (length != scaled)
        position = tl.load(table + at, mask=listed, other=0)
        UNIT: tl.constexpr = DEEP_PARTS if DEEP else PARTS
        whole = tl.where(listed, (position // UNIT).to(tl.int32), whole)
        centre = tl.where(listed, (position % UNIT).to(tl.float32) / UNIT + 0.5, centre)
    support = stretch * reach
    start = tl.floor(centre - support + 0.5)
    distance = (start + 0.5 - centre) / stretch

    lookup = (interp <= PILLOW_NEAREST) & (length != scaled)
    single = lookup | (length == scaled)
    copied = tl.where(lookup, tl.load(table + at, mask=lookup, other=0).to(tl.int32), at)
    return (
        tl.where(single, copied, whole + start.to(tl.int32)),
        tl.where(single, 0.0, distance),
        1.0 / stretch,
        tl.where(single, 1, tl.ceil(2.0 * support).to(tl.int32)),
        reach,
        inside,
    )


@triton.jit
def _sine(angle):
    """For a positive angle, to 4e-6. The library's keeps a table for huge angles on the stack."""
    turns = tl.floor(angle / 3.141592653589793 + 0.5)
    x = angle - turns * 3.141592653589793
    xx = x * x
    series = x * (1.0 - xx / 6.0 * (1.0 - xx / 20.0 * (1.0 - xx / 42.0 * (1.0 - xx / 72.0))))
    return tl.where(turns.to(tl.int32) % 2 == 0, series, -series)


@triton.jit
def _tap_weight(tap, distance, length, reach, interp, RARE: tl.constexpr):
    """Pillow drops the taps outside the window; OpenCV repeats the last pixel."""
    weight = _weight(distance, interp, -0.5)
    if RARE:
        t = tl.abs(distance)
        if interp == CV2_AREA:
            weight = tl.minimum(tl.maximum(reach - t, 0.0), 1.0)
        if (interp == PILLOW_LANCZOS) | (interp == CV2_LANCZOS):
            angle = 3.141592653589793 * tl.maximum(t, 1e-4)
            window = reach * _sine(angle) * _sine(angle / reach) / (angle * angle)
            weight = tl.where(t < reach, window, 0.0)
    dropped = ((tap < 0) | (tap >= length)) & _is_smooth_pillow(interp)
    return tl.where(dropped, 0.0, weight)


@kernel
def resample_kernel(
    source,
    out,
    rows,
    lookups,
    fills,
    tiles,
    programs,
    C: tl.constexpr,
    DEEP: tl.constexpr,
    PLANES: tl.constexpr,
    RARE: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """Only with ``RARE`` has it the Lanczos and area filters, so other recipes pay nothing."""
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // tiles) * RESAMPLE.COLUMNS
    width = field(row, RESAMPLE.width)
    pixels = field(row, RESAMPLE.height) * width
    if (program % tiles) * BLOCK >= pixels * PLANES:
        return
    item = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    pixel = item // PLANES
    interp, border = field(row, RESAMPLE.interp), field(row, RESAMPLE.border)
    y, y_distance, y_step, y_taps, y_reach, y_in = _axis(
        pixel // width, row + RESAMPLE.y, interp, border, lookups, RARE, DEEP
    )
    x, x_distance, x_step, x_taps, x_reach, x_in = _axis(
        pixel % width, row + RESAMPLE.x, interp, border, lookups, RARE, DEEP
    )
    inside = y_in & x_in & (pixel < pixels)
    window = source + tl.load(row + RESAMPLE.source)
    y_stride, x_stride = field(row, RESAMPLE.strides), field(row, RESAMPLE.strides + 1)
    c_stride = field(row, RESAMPLE.strides + 2)
    if DEEP:
        window += item % PLANES * c_stride
    y_length = field(row + RESAMPLE.y, AXIS.length)
    x_length = field(row + RESAMPLE.x, AXIS.length)

    total = tl.zeros([BLOCK], tl.float32)
    s0, s1, s2, s3 = total, total, total, total
    j = y_taps * 0
    while j < y_taps:
        y_weight = _tap_weight(y + j, y_distance + j * y_step, y_length, y_reach, interp, RARE)
        line = clamp(y + j, y_length) * y_stride
        k = x_taps * 0
        while k < x_taps:
            weight = y_weight * _tap_weight(
                x + k, x_distance + k * x_step, x_length, x_reach, interp, RARE
            )
            if DEEP:  # a copy must be exact, and Lanczos' weight at 0 is only near 1
                weight = tl.where(y_taps * x_taps == 1, 1.0, weight)
            at = window + (line + clamp(x + k, x_length) * x_stride)
            c0, c1, c2, c3 = load_pixel(at, c_stride, inside, C)
            s0 += weight * c0
            s1 += weight * c1
            s2 += weight * c2
            s3 += weight * c3
            total += weight
            k += 1
        j += 1

    gain = 1.0 / total
    place = out + tl.load(row + RESAMPLE.out) + item * C
    if DEEP:
        fill = tl.load(fills + program // tiles * PLANES + item % PLANES)
        store_value(place, tl.where(inside, s0 * gain, fill), pixel < pixels)
    else:
        store_pixel(
            place,
            tl.where(inside, s0 * gain + 0.5, field(row, RESAMPLE.fill).to(tl.float32)),
            tl.where(inside, s1 * gain + 0.5, field(row, RESAMPLE.fill + 1).to(tl.float32)),
            tl.where(inside, s2 * gain + 0.5, field(row, RESAMPLE.fill + 2).to(tl.float32)),
            tl.where(inside, s3 * gain + 0.5, field(row, RESAMPLE.fill + 3).to(tl.float32)),
            pixel < pixels,
            C,
        )


@triton.jit
def _source_position(weights, x, y, nearest, rounding):
    """As ``opencv.source_position``."""
    across, rest = tl.load(weights) * x, tl.load(weights + 1) * y + tl.load(weights + 2)
    position = across + rest
    if rounding == FIXED:
        fixed = tl.floor(across * FIXED_POINT + 0.5) + tl.floor(rest * FIXED_POINT + 0.5)
        position = fixed * (1.0 / FIXED_POINT)
        if nearest == 0:
            position = tl.floor(position * FILTER_PARTS + 0.5) * (1.0 / FILTER_PARTS)
    if nearest:
        up = tl.floor(position + 0.5)
        odd_tie = (up - position == 0.5) & (up.to(tl.int32) % 2 != 0) & (rounding == TO_EVEN)
        position = tl.where(odd_tie, up - 1.0, up)
    return position


@kernel
def warp_kernel(
    data,
    out,
    rows,
    inverses,
    fills,
    tiles,
    programs,
    C: tl.constexpr,
    DEEP: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // tiles) * WARP.COLUMNS
    inverse = inverses + (program // tiles) * INVERSE.COLUMNS
    height, width = field(row, WARP.height), field(row, WARP.width)
    interp = field(row, WARP.interp)
    out_width = field(row, WARP.size + 1)
    pixels = field(row, WARP.size) * out_width
    if (program % tiles) * BLOCK >= pixels * PLANES:
        return
    item = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    pixel = item // PLANES
    valid = pixel < pixels
    # Positions are float64, as in OpenCV: in float32, whole rows of a shear round the other way.
    out_x, out_y = (pixel % out_width).to(tl.float64), (pixel // out_width).to(tl.float64)
    nearest, rounding = interp <= PILLOW_NEAREST, field(row, WARP.rounding)
    exact_x = _source_position(inverse + INVERSE.x, out_x, out_y, nearest, rounding)
    exact_y = _source_position(inverse + INVERSE.y, out_x, out_y, nearest, rounding)
    cubic = (interp == CV2_BICUBIC) | (interp == PILLOW_BICUBIC)
    taps, lead = tl.where(nearest, 1, tl.where(cubic, 4, 2)), tl.where(cubic, 1, 0)
    # Pillow takes all the taps of a position inside the image, and none of any other.
    pillow = _is_smooth_pillow(interp)
    shown = (exact_x >= -0.5) & (exact_x + 0.5 < width)
    shown = shown & (exact_y >= -0.5) & (exact_y + 0.5 < height)
    left, top = tl.floor(exact_x).to(tl.int32) - lead, tl.floor(exact_y).to(tl.int32) - lead
    x, y = (exact_x - left).to(tl.float32), (exact_y - top).to(tl.float32)  # from the first tap
    image = data + tl.load(row + WARP.source)
    if DEEP:
        image += item % PLANES

    # Taps outside the image load as 0; their share of the weight goes to the fill colour.
    covered = tl.zeros([BLOCK], tl.float32)
    s0, s1, s2, s3 = covered, covered, covered, covered
    j = taps * 0
    while j < taps:
        tap_y = top + j
        y_weight, y_in = _weight(j - y, interp, -1.0), (tap_y >= 0) & (tap_y < height)
        line = clamp(tap_y, height) * width
        k = taps * 0
        while k < taps:
            tap_x = left + k
            inside = valid & tl.where(pillow, shown, y_in & (tap_x >= 0) & (tap_x < width))
            weight = tl.where(inside, y_weight * _weight(k - x, interp, -1.0), 0.0)
            at = image + (line + clamp(tap_x, width)) * (C * PLANES)
            c0, c1, c2, c3 = load_pixel(at, 1, inside, C)
            s0 += weight * c0
            s1 += weight * c1
            s2 += weight * c2
            s3 += weight * c3
            covered += weight
            k += 1
        j += 1

    rest = 1.0 - covered
    if field(row, WARP.fades) != 0:
        s0, s1, s2, s3 = s0 * covered, s1 * covered, s2 * covered, s3 * covered
    place = out + tl.load(row + WARP.out) + item * C
    if DEEP:
        fill = tl.load(fills + program // tiles * PLANES + item % PLANES)
        # Well inside the image the rest is only rounding, and the fill may be huge or NaN.
        within = (left >= 0) & (top >= 0) & (left + taps <= width) & (top + taps <= height)
        store_value(place, tl.where(within, s0, s0 + rest * fill), valid)
    else:
        bias = tl.where(pillow, NUDGE, 0.5)
        store_pixel(
            place,
            s0 + rest * field(row, WARP.fill) + bias,
            s1 + rest * field(row, WARP.fill + 1) + bias,
            s2 + rest * field(row, WARP.fill + 2) + bias,
            s3 + rest * field(row, WARP.fill + 3) + bias,
            valid,
            C,
        )


@kernel
def paste_kernel(
    source, out, rows, stencils, tiles, programs,
    C: tl.constexpr, BLOCK: tl.constexpr, LAYOUTS: tl.constexpr,
):  # fmt: skip
    """Its items are bytes."""
    program = tl.program_id(0)
    if program >= programs:
        return
    row = rows + (program // tiles) * PASTE.COLUMNS
    line, item = field(row, PASTE.width) * C, (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    valid = item < field(row, PASTE.height) * line
    total, count = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for number in tl.static_range(PIECES):
        piece = row + PASTE.pieces + number * PIECE.COLUMNS
        y, x = item // line - field(piece, PIECE.top), item % line - field(piece, PIECE.left) * C
        width = field(piece, PIECE.width) * C
        inside = valid & (y >= 0) & (y < field(piece, PIECE.height)) & (x >= 0) & (x < width)
        at = source + tl.load(piece + PIECE.source) + (y * width + x)
        stencil, column = tl.load(piece + PIECE.stencil), tl.maximum(x, 0) // C
        byte = stencils + stencil + (y * ((width // C + 7) // 8) + column // 8)
        bits = tl.load(byte, mask=inside & (stencil >= 0), other=0).to(tl.int32)
        hides = ((bits >> (7 - column % 8)) & 1) > 0
        shows = hides | (inside & (stencil < 0))
        weighed = tl.load(at, mask=shows, other=0).to(tl.int32) * field(piece, PIECE.weight)
        total = tl.where(hides, 0, total) + weighed
        count = tl.where(hides, 0, count) + shows.to(tl.int32)
    fill = tl.load(row + PASTE.fill + item % C).to(tl.int32)
    parts = tl.where(field(row, PASTE.blends) != 0, WHOLE_WEIGHT, tl.maximum(count, 1))
    value = tl.where(count > 0, clamp((total + field(row, PASTE.bias)) // parts, 256), fill)
    tl.store(out + tl.load(row + PASTE.out) + item, value.to(tl.uint8), mask=valid)
