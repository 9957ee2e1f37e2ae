"""The rows of parameters that the kernels read, one row per image.

The host fills them by name with :func:`pack`. In a kernel, ``WARP.height`` is where that column
starts in a row, and ``WARP.COLUMNS`` is the length of a row.
"""

from __future__ import annotations

import zlib
from types import ModuleType

import numpy as np
import triton.language as tl

from ...plan.geometry import MOST_PIECES


def layout(dtype: type[np.generic], /, **widths: int) -> ModuleType:
    """Declare a row: the names of its columns, in order, and how many values each one holds.

    The result is a module of ``tl.constexpr`` integers, because a module is the only global whose
    attributes a kernel may read in every version of Triton.
    """
    row, places, start = ModuleType('layout'), {}, 0
    for name, width in widths.items():
        setattr(row, name, tl.constexpr(start))
        places[name] = (start, ()) if width == 1 else (slice(start, start + width), (width,))
        start += width
    vars(row).update(COLUMNS=tl.constexpr(start), DTYPE=dtype, PLACES=places)
    return row


def pack(row: ModuleType, /, **columns: np.ndarray) -> np.ndarray:
    """N rows of the layout ``row``. Each column is (N,), or (N, width) if it is wider than one."""
    if columns.keys() != row.PLACES.keys():
        raise ValueError(f'The row has the columns {list(row.PLACES)}, not {list(columns)}.')
    n = len(next(iter(columns.values())))
    rows = np.empty((n, row.COLUMNS.value), dtype=row.DTYPE)
    for name, (place, shape) in row.PLACES.items():
        values = columns[name]
        if values.shape != (n, *shape):
            raise ValueError(f'The column {name} has the shape {values.shape}, not {(n, *shape)}.')
        rows[:, place] = values
    return rows


# Names are those of the records in plan/. `source`, `out`, `image` and `corner`
# are offsets in values, and strides go from one row, column and channel to the next.

PIXEL_PARTS, DEEP_PIXEL_PARTS = 2048, 1 << 24
# One axis of a resample. `lookup` is where its table starts: of the nearest pixels or, for the area
# filter when it enlarges, of positions in PIXEL_PARTS of a pixel.
# `ratio` is length / scaled, as the bits of a float64.
AXIS = layout(np.int64, length=1, scaled=1, ratio=1, first=1, step=1, low=1, high=1, lookup=1)
RESAMPLE = layout(
    np.int64,
    source=1,
    strides=3,
    out=1,
    height=1,
    width=1,
    interp=1,
    border=1,
    fill=4,
    y=AXIS.COLUMNS.value,
    x=AXIS.COLUMNS.value,
)

WARP = layout(
    np.int64, source=1, out=1, height=1, width=1, size=2, interp=1, rounding=1, fades=1, fill=4
)
# Each source coordinate, as weights of the output's (x, y, 1).
INVERSE = layout(np.float64, x=3, y=3)

# A piece that is not there has a height of 0. `stencil` is where its bits start, or -1.
PIECE = layout(np.int64, source=1, top=1, left=1, height=1, width=1, stencil=1, weight=1)
PASTE = layout(
    np.int64,
    out=1,
    height=1,
    width=1,
    fill=4,
    blends=1,
    bias=1,
    pieces=MOST_PIECES * PIECE.COLUMNS.value,
)

TINT = layout(np.int64, source=1, out=1, pixels=1, order=3)
TINT_REALS = layout(np.float32, shift=1, gain=1, saturation=1, hue=1, late_gain=1)

FILTER = layout(
    np.int64, source=1, out=1, height=1, width=1, y_radius=1, x_radius=1, reflect=1, framed=1
)
FILTER_REALS = layout(np.float32, edge=1, centre=1, factor=1, falloff=1)

# `grey` weighs B, G and R: in 16 bits for Contrast, and as the bits of a float64 for the kind GREY.
# `wide` is the bits of `amount` as a float64 if Contrast blends in that, and else 0.
# `complement` is 1 - amount, and `matrix` is 3 x 4.
COLOUR = layout(np.int64, image=1, pixels=1, kind=1, pillow=1, in_floats=1, grey=3, wide=1)
COLOUR_REALS = layout(np.float32, amount=1, complement=1, matrix=12)

FILL = layout(np.int64, corner=1, row_stride=1, height=1, width=1, palette=1, seed=1, colour=4)

RESCALE = layout(np.int64, source=1, out=1, values=1)
# The result is cut to `least` and `most`.
RESCALE_REALS = layout(np.float32, start=1, span=1, least=1, most=1)
# The search for one value by its rank: its leading bytes so far, its rank among the values that
# start so, and how many finite values there are in all.
SEARCH = layout(np.int64, prefix=1, rank=1, total=1)

CLAHE = layout(np.int64, image=1, height=1, width=1, tile_height=1, tile_width=1, limit=1)
# `gain` takes a count to a level, and the others a position to tiles.
CLAHE_REALS = layout(np.float32, gain=1, y_gain=1, x_gain=1)

# `box` is y0, x0, y1, x1.
FINISH = layout(np.int64, image=1, strides=3, height=1, width=1, partner=1, box=4)
# A row per channel, stored a column at a time. The pad value follows, then each image's weight.
NORMALISE = layout(np.float32, gain=1, bias=1)


def checksum(names: dict[str, object]) -> int:
    """A number that changes with any of the layouts among ``names``."""
    found = {name: row.PLACES for name, row in names.items() if hasattr(row, 'PLACES')}
    return zlib.crc32(repr(found).encode())


# Triton's disk cache does not notice a change to a module's attribute, but it does tell constexpr
# arguments apart. So every kernel takes this as its argument LAYOUTS, and never reads it.
CHECKSUM = checksum(globals())
