"""The finish kernel: channel order, normalisation, padding, mixing, dtype and layout."""

import triton
import triton.language as tl

from .common import field


@triton.jit
def _normalised(data, row, reals, y, x, channel, wanted, C: tl.constexpr):
    inside = (y < field(row, 4)) & (x < field(row, 5))
    at = data + tl.load(row) + (y * field(row, 1) + x * field(row, 2) + channel * field(row, 3))
    value = tl.load(at, mask=inside & wanted, other=0).to(tl.float32)
    value = value * tl.load(reals + channel) + tl.load(reals + C + channel)
    return tl.where(inside, value, tl.load(reals + 2 * C))


@triton.jit(do_not_specialize=['height', 'width', 'tiles', 'programs'])
def finish_kernel(
    data,
    out,
    rows,
    reals,
    height,
    width,
    tiles,
    programs,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A row: offset, 3 strides, height, width, partner, box. Reals: gains, biases, pad, weights."""
    program = tl.program_id(0)
    if program >= programs:
        return
    image, tile, pixels = program // tiles, program % tiles, height * width
    row = rows + image * 11
    partner = rows + field(row, 6) * 11
    own_weight = tl.load(reals + 2 * C + 1 + image)
    # In either layout, neighbouring threads write neighbouring values.
    for part in tl.static_range(C):
        if CHANNELS_LAST:
            place = (tile * C + part) * BLOCK + tl.arange(0, BLOCK)
            pixel, channel = place // C, place % C
        else:
            pixel, channel = tile * BLOCK + tl.arange(0, BLOCK), part
            place = part * pixels + pixel
        y, x, valid = pixel // width, pixel % width, pixel < pixels
        cut = (y >= field(row, 7)) & (x >= field(row, 8))
        cut = cut & (y < field(row, 9)) & (x < field(row, 10))
        weight = tl.where(cut, 0.0, own_weight)
        own = _normalised(data, row, reals, y, x, channel, valid & (weight != 0.0), C)
        other = _normalised(data, partner, reals, y, x, channel, valid & (weight != 1.0), C)
        value = weight * own + (1.0 - weight) * other
        at = out + image.to(tl.int64) * pixels * C + place
        tl.store(at, value.to(out.dtype.element_ty), mask=valid)
