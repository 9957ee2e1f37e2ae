"""Small batches on which two kernel sets must agree, in levels from 0 to 255."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from ..plan import (
    PALETTE_SIZE,
    Clahe,
    ColourKind,
    Finish,
    Images,
    Interp,
    Mix,
    Paste,
    Pixel,
    Plan,
    Rescale,
    Stage,
    Tint,
)
from .base import Kernels
from .execution import Execution
from .memory import upload


def plain_exercise(kernels: Kernels) -> torch.Tensor:
    """Run the primitives of stock's recipes on a few 8-bit images."""
    rng = np.random.default_rng(0)
    images = Images.from_arrays(
        [rng.integers(30, 200, (31 + i, 40 - i, 3), dtype=np.uint8) for i in range(7)]
    )
    plan, one = Plan(images.sizes, 3, rng), np.arange(7)[:, None]
    # Colour comes first: a table would magnify the last bit of a filter's rounding.
    for i, kind in plan.branches(enumerate(list(ColourKind)[1 : ColourKind.HSV])):
        if kind == ColourKind.MATRIX:
            plan.mix_channels(one[i], rng.uniform(0, 0.5, (3, 4)))
        elif kind == ColourKind.GREY:
            plan.grey(one[i], (0.2, 0.5, 0.3))
        elif kind == ColourKind.TABLE:
            plan.table(one[i], rng.permutation(256))
        else:
            plan.adjust(one[i], kind, 20 if kind == ColourKind.HUE else 1.5)
    for row, kind in plan.branches([(2, ColourKind.HUE), (3, ColourKind.CONTRAST)]):
        plan.adjust(one[row], kind, 20 if kind == ColourKind.HUE else 0.7, in_floats=True)
    for interp in plan.branches(list(Interp)[: Interp.PILLOW_LANCZOS]):
        plan.scale(one[interp], (26, 30), interp)
    for row, interp in plan.branches(enumerate(2 * list(Interp)[Interp.PILLOW_LANCZOS : -1])):
        plan.scale(one[row], (18, 22), interp)
    plan.crop(one[6], (1, 2), (18, 22))
    plan.pad(one[:, 0], (1, 0), (1, 2), (1, 2, 3))
    warps = {0: Interp.CV2_BICUBIC, 2: Interp.PILLOW_BICUBIC, 3: Interp.CV2_BILINEAR}
    for row, interp in plan.branches(warps.items()):
        plan.warp(one[row], [[0.9, 0.21, 1.03], [0.11, 1, -2.03]], interp, fades=row == 3)
    for row, falloff in plan.branches([(1, 0.0), (4, 0.7)]):
        plan.filter(
            one[row], 1, centre=4, factor=1.5, falloff=falloff, reflect=True, framed=row == 4
        )
    plan.fill(one[6], (2, 3), (9, 9), palette=rng.integers(256, size=(3, PALETTE_SIZE), dtype='u1'))
    mix = Mix(np.roll(one[:, 0], 1), np.full(7, 0.7), np.tile([2, 3, 8, 9], (7, 1)), np.ones(7))
    images = replace(images, data=upload(images.data, kernels.device))
    finish = Finish((20, 26), np.ones(3), np.zeros(3), 5.0, mix)
    return Execution(kernels, images).run(plan.stages).finish(finish, True).cpu()


def deep_exercise(kernels: Kernels) -> torch.Tensor:
    """Run geometry, fill and the other primitives on two images of each type."""
    rng, both, results = np.random.default_rng(0), np.arange(2), []
    for pixel, top in ((Pixel('uint16', 1), 65535), (Pixel('float32', 2), 1), (Pixel(), 255)):
        values = (rng.uniform(0.1, 0.9, (19 + i, 24, pixel.channels)) * top for i in both)
        images = Images.from_arrays(list(map(pixel.saturated, values)))
        plan, stages = Plan(images.sizes, pixel, rng), list[Stage]()
        if pixel.dtype != 'float32':
            stages.append(Clahe(both >= 0, 3000 if top > 255 else 30, (2, 2), pixel.is_plain))
        plan.scale(both, (14, 17), Interp.CV2_BICUBIC)
        plan.pad(both, 1, 1, top // 2)
        plan.warp(both[1:], [[0.9, 0.2, 1], [0.1, 1, -2]], colour=top)
        plan.fill(both, (2, 3), (4, 4), top // 3)
        if pixel.is_plain:
            plan.hsv_tables(both[1:], np.minimum(np.arange(256) + 9, [[179], [255], [255]]))
            pieces, corners = np.array([[0, 0, 1, -1], [0, -1, -1, -1]]), np.zeros((2, 4, 2), int)
            stencils = {1: rng.integers(256, size=(16, 3), dtype=np.uint8)}
            plan.add(Paste(plan.sizes, pixel.fills(2), pieces, corners, stencils))
            pieces, blend = np.array([[0, 1, -1, -1], [1, -1, -1, -1]]), (45000, 20536, -9000)
            plan.add(Paste(plan.sizes, pixel.fills(2), pieces, corners, blends={0: blend}))
            amounts = np.repeat([[9], [1.1], [1.2], [-20], [0.9]], 2, axis=1)
            plan.add(Tint(*amounts, np.array([[2, 0, 1], [0, 1, 2]])))  # type: ignore[call-arg]
        stages += [*plan.stages, Rescale(both >= 0, [[5, 90]], (0, 255), 'float32', ranked=True)]
        images = replace(images, data=upload(images.data, kernels.device))
        finish = Finish((16, 19), np.ones(pixel.channels), np.zeros(pixel.channels))
        results += Execution(kernels, images).run(stages).finish(finish).cpu().split(1, dim=1)
    return torch.cat(results)
