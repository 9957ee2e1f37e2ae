"""Queues the two primitives that take several launches for their statistics: rescale and CLAHE."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ...plan import Clahe, Images, Rescale
from ...plan.pixel import ITEM_SIZES
from .. import lab
from . import clahe, intensity, layouts
from .launch import BLOCK, CHUNKS, LaunchQueue
from .layouts import pack
from .values import areas, in_values

Empty = Callable[[int], torch.Tensor]


def queue_rescale(
    queue: LaunchQueue, empty: Empty, source: Images, op: Rescale, out: Images
) -> None:
    source, out, on = in_values(source), in_values(out), op.active
    values = areas(source.sizes) * source.channels
    rows = pack(layouts.RESCALE, source=source.offsets, out=out.offsets, values=values)
    reals = pack(
        layouts.RESCALE_REALS,
        start=np.where(on, op.to[0], 0),
        span=np.where(on, op.to[1] - op.to[0], 1),
        least=np.where(on & op.clip, min(op.to), -np.inf),
        most=np.where(on & op.clip, max(op.to), np.inf),
    )
    groups = source.channels if op.per_channel else len(op.window)
    windows = np.empty((len(on), groups, 2), dtype=np.float32)
    windows[on], windows[~on] = op.window, (0, 1)
    if op.ranked:
        size, places = ITEM_SIZES[source.pixel.dtype], 2 * np.flatnonzero(on.repeat(groups))
        ranked, count = rows[on], intensity.RANKS * len(places)
        searches = empty(max(count, 1) * size * layouts.SEARCH.COLUMNS.value * 8).view(torch.int64)
        counts = empty(max(count, 1) * CHUNKS * 256 * 4).view(torch.int32)
        shares = np.divide(op.window[0], 100)
        for turn in range(size):
            queue.add(
                intensity.count_kernel,
                count * CHUNKS,
                (source.data, ranked, searches, counts, turn),
                GROUPS=groups, BYTES=size, CHUNKS=CHUNKS, BLOCK=2 * BLOCK,
            )  # fmt: skip
            queue.add(
                intensity.pick_kernel,
                count // 2,
                (searches, counts, shares, windows, places, turn),
                FLOAT=source.pixel.dtype == 'float32', BYTES=size, CHUNKS=CHUNKS,
            )  # fmt: skip
    queue.add_tiled(
        intensity.rescale_kernel, values, (source.data, out.data, rows, reals, windows),
        GROUPS=groups, enable_fp_fusion=False,
    )  # fmt: skip


def queue_clahe(queue: LaunchQueue, empty: Empty, images: Images, op: Clahe) -> None:
    images = in_values(images.take(np.flatnonzero(op.active)))
    bins, planes = 256 ** ITEM_SIZES[images.pixel.dtype], 1 if op.lightness else images.channels
    tiles, each = op.tiles(images.sizes), planes * op.grid[0] * op.grid[1]
    rows = pack(
        layouts.CLAHE,
        image=images.offsets,
        height=images.sizes[:, 0],
        width=images.sizes[:, 1],
        tile_height=tiles[:, 0],
        tile_width=tiles[:, 1],
        limit=op.limits(images.sizes, bins),
    )
    y_gain, x_gain = 1 / tiles.T.astype(np.float32)
    gain = (bins - 1) / areas(tiles).astype(np.float32)
    reals = pack(layouts.CLAHE_REALS, gain=gain, y_gain=y_gain, x_gain=x_gain)
    numbers = np.concatenate([lab.XYZ_WEIGHTS.ravel(), lab.tables()], dtype=np.int32)
    count, step = len(images) * each, min(bins, 4 * BLOCK)
    tables = empty(max(count, 1) * bins * 4).view(torch.int32)
    options = dict(PLANES=planes, LIGHTNESS=op.lightness, BINS=bins)
    queue.add(clahe.clear_kernel, count, (tables,), BINS=bins, STEP=step)
    queue.add_tiled(
        clahe.tally_kernel, areas(tiles) * each, (images.data, rows, numbers, tables, *op.grid),
        **options,
    )  # fmt: skip
    queue.add(
        clahe.equalise_kernel, count, (rows, reals, tables, each),
        BINS=bins, STEP=step, enable_fp_fusion=False,
    )  # fmt: skip
    queue.add_tiled(
        clahe.blend_kernel,
        areas(images.sizes) * planes,
        (images.data, rows, reals, numbers, lab.BGR_WEIGHTS.astype(np.float32), tables, *op.grid),
        **options, enable_fp_fusion=False,
    )  # fmt: skip
