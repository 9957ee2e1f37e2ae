"""The primitives as Triton kernels. This module packs their parameters, a row per image."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...plan import (
    PALETTE_SIZE,
    Clahe,
    Colour,
    ColourKind,
    Fill,
    Filter,
    Finish,
    Images,
    Interp,
    Mix,
    Paste,
    Plan,
    Resample,
    Rescale,
    Sources,
    Tint,
    Warp,
)
from ...plan.geometry import is_smooth_pillow
from ...plan.stages import is_adaptive
from ..base import GREY_WEIGHTS, TENSOR_GREY_WEIGHTS, Kernels
from ..execution import Execution
from ..opencv import blends_in_float64, warp_roundings
from . import colour, finish, geometry, layouts, local
from .launch import BLOCK, CHUNKS, LaunchQueue
from .layouts import pack
from .recording import Buffer, Recording
from .statistics import queue_clahe, queue_rescale
from .values import areas, depth_options, fills, in_values, is_deep

_GREY = np.array(GREY_WEIGHTS)


class TritonKernels(Kernels):
    """Runs on CUDA. Each primitive is a fixed number of launches, whatever the images drew."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.queue = LaunchQueue(device)

    def flush(self) -> None:
        self.queue.flush()

    @staticmethod
    def record(plan: Plan, sources: Sources) -> Recording | None:
        if plan.pixel.masks:  # torch takes those apart and puts them back
            return None
        recorder = _Recorder()
        images = replace(sources.once_decoded()[0], data=Buffer(0))  # type: ignore[arg-type]
        result = Execution(recorder, images, shortcut=sources.shortcut).follow(plan).images
        return Recording.of(recorder.queue.launches, recorder.sizes, result)

    def replay(self, recording: Any, source: torch.Tensor) -> Images | None:
        launches, images = recording.bind(source, self.empty)
        self.queue.launches += launches
        return images

    def resample(self, source: Images, op: Resample, out: Images) -> None:
        if op.antialiased:
            across, op = _two_passes(op)
            between = self.allocate(across.size, out.pixel)
            self._resample_pass(source, across, between)
            source = between
        self._resample_pass(source, op, out)

    def _resample_pass(self, source: Images, op: Resample, out: Images) -> None:
        windows, out, options = in_values(source.window(op)), in_values(out), depth_options(out)
        deep, (fill, wide) = options['DEEP'], fills(op.fill, out)
        parts = layouts.DEEP_PIXEL_PARTS if deep else layouts.PIXEL_PARTS
        lookups, where, used = [np.zeros(1, dtype=np.int64)], np.zeros_like(op.size), 1
        nearest = (op.interp <= Interp.PILLOW_NEAREST.value)[:, None] & (op.length != op.scaled)
        area = (op.interp == Interp.CV2_AREA_ENLARGING.value)[:, None] & (op.length != op.scaled)
        for i, axis in np.argwhere(nearest | area).tolist():
            if nearest[i, axis]:
                lookups.append(op.nearest(i, axis))
            else:
                lookups.append(np.rint(op.enlarging_area(i, axis) * parts))
            where[i, axis], used = used, used + len(lookups[-1])
        axes = pack(
            layouts.AXIS,
            length=op.length.ravel(),
            scaled=op.scaled.ravel(),
            ratio=(op.length / op.scaled).ravel().view(np.int64),
            first=op.first.ravel(),
            step=op.step.ravel(),
            low=op.low.ravel(),
            high=op.high.ravel(),
            lookup=where.ravel(),
        )
        rows = pack(
            layouts.RESAMPLE,
            source=windows.offsets,
            strides=windows.strides,
            out=out.offsets,
            height=op.size[:, 0],
            width=op.size[:, 1],
            interp=op.interp,
            border=op.border,
            fill=fill,
            y=axes[0::2],
            x=axes[1::2],
        )
        table = np.concatenate(lookups).astype(np.int64 if deep else np.int32)
        self.queue.add_tiled(
            geometry.resample_kernel,
            areas(op.size) * options['PLANES'],
            (windows.data, out.data, rows, table, wide if deep else rows),
            **options,
            RARE=op.rare_filters,
        )

    def warp(self, source: Images, op: Warp, out: Images) -> None:
        on, source, out, options = op.active, in_values(source), in_values(out), depth_options(out)
        fill, wide = fills(op.fill, out)
        rows = pack(
            layouts.WARP,
            source=source.offsets,
            out=out.offsets,
            height=source.sizes[:, 0],
            width=source.sizes[:, 1],
            size=out.sizes,
            interp=op.interp,
            rounding=warp_roundings(source.pixel)[op.interp],
            fades=op.fades,
            fill=fill,
        )[on]
        inverse = np.linalg.inv(op.matrix[on])
        inverses = pack(layouts.INVERSE, x=inverse[:, 0], y=inverse[:, 1])
        self.queue.add_tiled(
            geometry.warp_kernel,
            areas(out.sizes)[on] * options['PLANES'],
            (source.data, out.data, rows, inverses, rows if wide is None else wide[on]),
            **options,
        )

    def paste(self, source: Images, op: Paste, out: Images) -> None:
        used, corners = op.pieces.ravel(), op.corners.reshape(-1, 2)
        stencils = [np.zeros(1, dtype=np.uint8), *(bits.ravel() for bits in op.stencils.values())]
        starts = np.full(len(source), -1)
        starts[list(op.stencils)] = np.cumsum(list(map(len, stencils)))[:-1]
        weights, biases = np.ones(op.pieces.shape, np.int64), np.zeros(len(out), np.int64)
        for i, (*shares, bias) in op.blends.items():
            weights[i, : len(shares)], biases[i] = shares, bias
        pieces = pack(
            layouts.PIECE,
            source=source.offsets[used],
            top=corners[:, 0],
            left=corners[:, 1],
            height=source.sizes[used, 0] * (used >= 0),
            width=source.sizes[used, 1],
            stencil=starts[used],
            weight=weights.ravel(),
        )
        rows = pack(
            layouts.PASTE,
            out=out.offsets,
            height=op.size[:, 0],
            width=op.size[:, 1],
            fill=op.fill,
            blends=np.isin(np.arange(len(out)), list(op.blends)),
            bias=biases,
            pieces=pieces.reshape(len(out), -1),
        )
        arguments = source.data, out.data, rows, np.concatenate(stencils)
        self.queue.add_tiled(
            geometry.paste_kernel, areas(op.size) * out.channels, arguments, C=out.channels
        )

    def tint(self, source: Images, op: Tint, out: Images) -> None:
        source, out, pixels = in_values(source), in_values(out), areas(out.sizes)
        rows = pack(
            layouts.TINT, source=source.offsets, out=out.offsets, pixels=pixels, order=op.order
        )
        reals = pack(layouts.TINT_REALS, **{k: getattr(op, k) for k in layouts.TINT_REALS.PLACES})
        self.queue.add_tiled(colour.tint_kernel, pixels, (source.data, out.data, rows, reals))

    def filter(self, source: Images, op: Filter, out: Images) -> None:
        on = op.active
        rows = pack(
            layouts.FILTER,
            source=source.offsets,
            out=out.offsets,
            height=source.sizes[:, 0],
            width=source.sizes[:, 1],
            y_radius=op.radius[:, 0],
            x_radius=op.radius[:, 1],
            reflect=op.reflect,
            framed=op.framed,
        )
        reals = pack(
            layouts.FILTER_REALS,
            edge=op.edge,
            centre=op.centre,
            factor=op.factor,
            falloff=op.falloff,
        )
        self.queue.add_tiled(
            local.filter_kernel,
            areas(source.sizes)[on] * source.channels,
            (source.data, rows[on], reals[on]),
            C=source.channels,
        )

    def colour(self, images: Images, op: Colour) -> None:
        # The images that need a histogram come first, so that three kernels share the rows.
        counted = is_adaptive(op.kind)
        adaptive = np.flatnonzero(counted)
        plain = np.flatnonzero((op.kind != ColourKind.NONE.value) & ~counted)
        on, channels = np.concatenate([adaptive, plain]), images.channels
        pixels, grey = areas(images.sizes), _GREY.take(op.pillow, axis=0)
        grey[op.in_floats] = TENSOR_GREY_WEIGHTS
        grey[op.kind == ColourKind.GREY.value] = op.weights[op.kind == ColourKind.GREY.value].view(
            'i8'
        )
        rows = pack(
            layouts.COLOUR,
            image=images.offsets,
            pixels=pixels,
            kind=op.kind,
            pillow=op.pillow,
            in_floats=op.in_floats,
            grey=grey,
            wide=op.amount.view('i8') * blends_in_float64(),
        )
        reals = pack(
            layouts.COLOUR_REALS,
            amount=op.amount,
            complement=1 - op.amount,
            matrix=op.matrix.reshape(-1, 12),
        )
        rows, reals, tables = rows[on], reals[on], op.tables[on]
        if op.adaptive:
            planes = len(adaptive) * channels
            counts = self.empty(max(planes, 1) * CHUNKS * 256 * 4).view(torch.int32)
            self.queue.add(
                colour.histogram_kernel,
                planes * CHUNKS,
                (images.data, rows, counts),
                C=channels, CHUNKS=CHUNKS, BLOCK=2 * BLOCK,
            )  # fmt: skip
            self.queue.add(
                colour.table_kernel,
                planes,
                (rows, reals, counts, tables),
                C=channels, CHUNKS=CHUNKS, enable_fp_fusion=False,
            )  # fmt: skip
        self.queue.add_tiled(
            colour.colour_kernel, pixels[on], (images.data, rows, reals, tables),
            C=channels, HAS_HSV=op.hsv, enable_fp_fusion=False,
        )  # fmt: skip

    def rescale(self, source: Images, op: Rescale, out: Images) -> None:
        queue_rescale(self.queue, self.empty, source, op, out)

    def clahe(self, images: Images, op: Clahe) -> None:
        queue_clahe(self.queue, self.empty, images, op)

    def fill(self, images: Images, op: Fill) -> None:
        on, images, (colour, wide) = op.active, in_values(images), fills(op.colour, images)
        corners = images.offsets + (op.box[:, :2] * images.strides[:, :2]).sum(axis=1)
        rows = pack(
            layouts.FILL,
            corner=corners,
            row_stride=images.strides[:, 0],
            height=op.box[:, 2],
            width=op.box[:, 3],
            palette=op.palette,
            seed=op.seed,
            colour=colour,
        )[on]
        palettes = np.array(op.palettes, dtype=images.pixel.dtype).reshape(-1, PALETTE_SIZE)
        self.queue.add_tiled(
            local.fill_kernel,
            areas(op.box[:, 2:])[on] * images.channels,
            (images.data, rows, palettes, rows if wide is None else wide[on]),
            DEEP=is_deep(images),
            C=images.channels,
        )

    def finish(self, images: Images, op: Finish, out: torch.Tensor) -> None:
        n, mix, images = len(images), op.mix or Mix.none(len(images)), in_values(images)
        rows = pack(
            layouts.FINISH,
            image=images.offsets,
            strides=images.strides,
            height=images.sizes[:, 0],
            width=images.sizes[:, 1],
            partner=mix.partner,
            box=mix.box,
        )
        by_column = pack(layouts.NORMALISE, gain=op.gain, bias=op.bias).T
        reals = np.concatenate([*by_column, [op.pad_value], mix.weight], dtype=np.float32)
        self.queue.add_tiled(
            finish.finish_kernel,
            np.full(n, op.size[0] * op.size[1]),
            (images.data, out, rows, reals, *map(int, op.size)),
            C=images.channels,
            CHANNELS_LAST=op.channels_last,
        )


class _Recorder(TritonKernels):
    """Queues launches on buffers that do not exist yet."""

    def __init__(self) -> None:
        super().__init__(torch.device('meta'))
        self.sizes: list[int] = []

    def empty(self, size: int) -> Any:
        self.sizes.append(size)
        return Buffer(len(self.sizes))


def _two_passes(op: Resample) -> tuple[Resample, Resample]:
    """Split antialiased scaling into a pass across and a pass down, as Pillow does.

    That rounds where Pillow rounds, and costs the sum of the two axes' taps, not their product.
    Images with another filter are finished by the first pass and copied by the second.
    """
    split = np.zeros(op.size.shape, dtype=bool)  # the axes that are left to the second pass
    split[:, 0] = is_smooth_pillow(op.interp)
    across, down = copy.copy(op), Resample(np.where(split, op.length, op.size))
    for name in ('scaled', 'first', 'step', 'low', 'high', 'size'):
        whole, unchanged = getattr(op, name), getattr(down, name)
        setattr(across, name, np.where(split, unchanged, whole))
        setattr(down, name, np.where(split, whole, unchanged))
    down.interp, down.border, down.fill = op.interp, op.border, op.fill
    down.rare_filters = op.rare_filters
    return across, down
