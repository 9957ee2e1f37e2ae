"""The finish kernel: channel order, normalisation, padding, mixing, dtype and layout."""

import triton
import triton.language as tl

from .common import field
from .layouts import FINISH, NORMALISE


@triton.jit
def _normalised(data, row, reals, y, x, channel, wanted, C: tl.constexpr):
    inside = (y < field(row, FINISH.height)) & (x < field(row, FINISH.width))
    image, strides = data + tl.load(row + FINISH.image), row + FINISH.strides
    at = image + (y * field(strides, 0) + x * field(strides, 1) + channel * field(strides, 2))
    value = tl.load(at, mask=inside & wanted, other=0).to(tl.float32)
    value = value * tl.load(reals + NORMALISE.gain * C + channel)
    value += tl.load(reals + NORMALISE.bias * C + channel)
    return tl.where(inside, value, tl.load(reals + NORMALISE.COLUMNS * C))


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
    LAYOUTS: tl.constexpr,
):
    program = tl.program_id(0)
    if program >= programs:
        return
    image, tile, pixels = program // tiles, program % tiles, height * width
    row = rows + image * FINISH.COLUMNS
    partner = rows + field(row, FINISH.partner) * FINISH.COLUMNS
    own_weight = tl.load(reals + NORMALISE.COLUMNS * C + 1 + image)
    # In either layout, neighbouring threads write neighbouring values.
    for part in tl.static_range(C):
        if CHANNELS_LAST:
            place = (tile * C + part) * BLOCK + tl.arange(0, BLOCK)
            pixel, channel = place // C, place % C
        else:
            pixel, channel = tile * BLOCK + tl.arange(0, BLOCK), part
            place = part * pixels + pixel
        y, x, valid = pixel // width, pixel % width, pixel < pixels
        cut = (y >= field(row, FINISH.box)) & (x >= field(row, FINISH.box + 1))
        cut = cut & (y < field(row, FINISH.box + 2)) & (x < field(row, FINISH.box + 3))
        weight = tl.where(cut, 0.0, own_weight)
        own = _normalised(data, row, reals, y, x, channel, valid & (weight != 0.0), C)
        other = _normalised(data, partner, reals, y, x, channel, valid & (weight != 1.0), C)
        value = weight * own + (1.0 - weight) * other
        at = out + image.to(tl.int64) * pixels * C + place
        tl.store(at, value.to(out.dtype.element_ty), mask=valid)
