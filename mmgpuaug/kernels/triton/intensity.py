"""Rescaling, and the percentiles that it may need.

A percentile lies between two values of neighbouring ranks. Each of those is found exactly, a byte a
turn: count the next byte of the values that start as it does, and pick the byte by its rank.
"""

import triton
import triton.language as tl

from .common import field, kernel, store_value
from .layouts import RESCALE, RESCALE_REALS, SEARCH

RANKS = 4  # below and above each of two percentiles
_RANKS = tl.constexpr(RANKS)
_SIGN = tl.constexpr(1 << 31)
_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def _ordered(value):
    """Whole numbers from 0 that sort as the values do, and which of those are finite."""
    if value.dtype == tl.float32:
        bits = value.to(tl.int32, bitcast=True)
        wide = bits.to(tl.int64)
        key, finite = tl.where(bits < 0, -1 - wide, wide + _SIGN), (bits & _EXPONENT) != _EXPONENT
    else:
        key = value.to(tl.int64)
        finite = key >= 0
    return key, finite


@triton.jit(do_not_specialize=['turn', 'programs'])
def count_kernel(
    source,
    rows,
    searches,
    counts,
    turn,
    programs,
    GROUPS: tl.constexpr,
    BYTES: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """An image has GROUPS sets of values: one, or one for each channel."""
    program = tl.program_id(0)
    if program >= programs:
        return
    search = program // CHUNKS
    row = rows + search // (_RANKS * GROUPS) * RESCALE.COLUMNS
    first = source + tl.load(row + RESCALE.source) + search // _RANKS % GROUPS
    length, shift = field(row, RESCALE.values) // GROUPS, 8 * (BYTES - 1 - turn)
    earlier = searches + (search * BYTES + tl.maximum(turn - 1, 0)) * SEARCH.COLUMNS
    prefix = tl.load(earlier + SEARCH.prefix, mask=turn > 0, other=0)
    total = tl.zeros([256], tl.int32)
    start = (program % CHUNKS) * BLOCK
    while start < length:
        at = start + tl.arange(0, BLOCK)
        key, finite = _ordered(tl.load(first + at * GROUPS, mask=at < length, other=0))
        counted = (at < length) & finite & (key >> (shift + 8) == prefix)
        total += tl.histogram(tl.where(counted, (key >> shift) & 255, 0).to(tl.int32), 256)
        total -= tl.where(tl.arange(0, 256) == 0, BLOCK - tl.sum(counted.to(tl.int32), 0), 0)
        start += CHUNKS * BLOCK
    tl.store(counts + program * 256 + tl.arange(0, 256), total)


@triton.jit(do_not_specialize=['turn', 'programs'])
def pick_kernel(
    searches,
    counts,
    shares,
    windows,
    places,
    turn,
    programs,
    FLOAT: tl.constexpr,
    BYTES: tl.constexpr,
    CHUNKS: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """One percentile a program. The last turn writes it to its place among ``windows``."""
    program = tl.program_id(0)
    if program >= programs:
        return
    above, level = tl.arange(0, 2), tl.arange(0, 256)
    search = 2 * program + above
    count = tl.zeros([2, 256], tl.int32)
    for chunk in range(CHUNKS):
        count += tl.load(counts + (search[:, None] * CHUNKS + chunk) * 256 + level[None, :])
    own = searches + (search * BYTES + turn) * SEARCH.COLUMNS
    earlier, later = own - SEARCH.COLUMNS, (above >= 0) & (turn > 0)
    total = tl.where(later, tl.load(earlier + SEARCH.total, mask=later, other=0), tl.sum(count, 1))
    place = tl.load(shares + program % 2) * tl.maximum(total - 1, 0).to(tl.float64)
    wanted = tl.where(above == 1, tl.ceil(place), tl.floor(place)).to(tl.int64)
    rank = tl.where(later, tl.load(earlier + SEARCH.rank, mask=later, other=0), wanted)
    passed = tl.cumsum(count, 1) <= rank[:, None]
    byte = tl.minimum(tl.sum(passed.to(tl.int32), 1), 255)
    key = tl.load(earlier + SEARCH.prefix, mask=later, other=0) * 256 + byte
    tl.store(own + SEARCH.prefix, key)
    tl.store(own + SEARCH.rank, rank - tl.sum(tl.where(passed, count, 0), 1))
    tl.store(own + SEARCH.total, total)
    if turn == BYTES - 1:
        if FLOAT:
            bits = tl.where(key >= _SIGN, key - _SIGN, -1 - key).to(tl.int32)
            value = bits.to(tl.float32, bitcast=True).to(tl.float64)
        else:
            value = key.to(tl.float64)
        share = place - tl.floor(place)
        found = tl.sum(value * tl.where(above == 1, share, 1.0 - share), 0)
        tl.store(windows + tl.load(places + program // 2) + program % 2, found.to(tl.float32))


@kernel
def rescale_kernel(
    source,
    out,
    rows,
    reals,
    windows,
    tiles,
    programs,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUTS: tl.constexpr,
):
    """``windows`` has a low and a high end for each group of each image."""
    program = tl.program_id(0)
    if program >= programs:
        return
    image = program // tiles
    row, real = rows + image * RESCALE.COLUMNS, reals + image * RESCALE_REALS.COLUMNS
    at = (program % tiles) * BLOCK + tl.arange(0, BLOCK)
    valid = at < field(row, RESCALE.values)
    value = tl.load(source + tl.load(row + RESCALE.source) + at, mask=valid, other=0)
    window = windows + 2 * (image * GROUPS + at % GROUPS)
    low, high = tl.load(window), tl.load(window + 1)
    gain = tl.div_rn(tl.load(real + RESCALE_REALS.span), tl.where(high > low, high - low, 1.0))
    scaled = (value.to(tl.float32) - low) * tl.where(high > low, gain, 0.0)
    scaled += tl.load(real + RESCALE_REALS.start)
    least, most = tl.load(real + RESCALE_REALS.least), tl.load(real + RESCALE_REALS.most)
    scaled = tl.where(scaled < least, least, tl.where(scaled > most, most, scaled))  # NaN stays
    store_value(out + tl.load(row + RESCALE.out) + at, scaled, valid)
