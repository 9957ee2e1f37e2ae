"""Takes the targets of a batch through the geometry of a Plan."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..kernels import Execution, Kernels, upload
from ..structures import Images, Interp, Key, Pixel, Plan, Plane, Resample, Sources, Stage
from .kinds import BOXES, KINDS, Map


def move_targets(
    plan: Plan,
    sources: Sources,
    kernels: Kernels,
    size: tuple[int, int] | None = None,
    ignore: int = 255,
) -> list[dict[str, torch.Tensor]]:
    """Each sample's targets as the finished ``plan`` leaves them, on the device of ``sources``.

    Args:
        size: What masks are padded to; by default the largest image's size.
        ignore: The value of a segmentation map where there is no image.
    """
    size = size or tuple(plan.sizes.max(axis=0).tolist())
    extras = [sample or {} for sample in sources.extras]
    arrays, kept = _move_instances(plan, extras)
    targets = _upload(arrays, sources.data.device)
    groups = defaultdict(list)
    for i, sample in enumerate(extras):
        for key, plane in sample.items():
            if isinstance(plane, Plane):
                groups[key, plane.stored, plane.dtype].append(i)
    for (key, stored, dtype), members in groups.items():
        kind = KINDS[key]
        assert isinstance(kind, Map)
        chosen = kept if kind.per_instance else {}
        layers = [np.arange(extras[i][key].layers)[chosen.get(i, slice(None))] for i in members]
        counts = [len(rows) for rows in layers]
        owner, width = np.repeat(members, counts), np.dtype(stored).itemsize
        windows = np.array([(extras[i][key].corner, extras[i][key].size) for i in members])
        corners, sizes = windows.repeat(counts, axis=0).swapaxes(0, 1)
        offsets = np.repeat([sources.starts[i] + extras[i][key].offset for i in members], counts)
        offsets = offsets + np.concatenate(layers) * sizes.prod(axis=1) * width
        if len(owner):
            # Nearest sampling only copies, so the kernels can take a value's bytes for channels.
            planes = Images.contiguous(sources.data, offsets, sizes, Pixel('uint8', width))
            stages = _map_stages(plan, owner, size, stored, dtype, ignore if kind.ignores else None)
            if (sizes != sources.sizes[owner]).any():
                stages[0] = stages[0].within(corners)  # type: ignore[attr-defined]
            maps = Execution(kernels, planes).run(stages).dense()
            maps = maps.view(getattr(torch, stored)).squeeze(3)
        else:
            maps = torch.zeros((0, *size), device=sources.data.device)
        maps = kind.relabel(maps.to(getattr(torch, dtype)), plan, owner)
        for i, part in zip(members, maps.split(counts), strict=True):
            targets[i][key] = part if kind.per_instance else part.squeeze(0)
    return targets


def _move_instances(plan: Plan, extras: list[dict]) -> tuple[list[dict], dict[int, np.ndarray]]:
    """The per-instance arrays of each sample, and which of its instances still have a box."""
    arrays: list[dict] = [{} for _ in extras]
    stages = [(op.matrices(), op.visible()) for op in plan.geometry()]
    for key, kind in KINDS.items():
        rows = [i for i, sample in enumerate(extras) if key in sample]
        if rows and not isinstance(kind, Map):
            chain = [(matrices[rows], cut[rows]) for matrices, cut in stages]
            moved = kind.move([extras[i][key] for i in rows], chain, [extras[i] for i in rows])
            for i, value in zip(rows, moved, strict=True):
                arrays[i][key] = value
    kept = {}
    for i, sample in enumerate(arrays):
        if BOXES.key in sample:
            kept[i] = sample[BOXES.key][:, 2] > sample[BOXES.key][:, 0]
            arrays[i] = {key: value[kept[i]] for key, value in sample.items()}
    return arrays, kept


def _upload(arrays: list[dict], device: torch.device) -> list[dict[str, torch.Tensor]]:
    """The arrays as tensors, in one copy for each kind."""
    groups: dict[Any, list] = defaultdict(list)
    for i, sample in enumerate(arrays):
        for key, value in sample.items():
            groups[key, value.dtype, value.shape[1:]].append(i)
    tensors: list[dict] = [{} for _ in arrays]
    for (key, _, _), members in groups.items():
        values = [arrays[i][key] for i in members]
        parts = upload(np.concatenate(values), device).split([len(value) for value in values])
        for i, part in zip(members, parts, strict=True):
            tensors[i][key] = part
    return tensors


def _map_stages(
    plan: Plan,
    owner: np.ndarray,
    size: tuple[int, ...],
    stored: str,
    dtype: str,
    ignore: int | None,
) -> list[Stage]:
    """The geometry of the images ``owner``, with nearest sampling, and then a pad to ``size``."""
    frame = Plan(plan.sizes, 1, Key())
    if (plan.sizes != size).any():
        frame.pad(np.arange(len(plan)), 0, size - plan.sizes)
    stages: list[Stage] = []
    for op in plan.geometry() + frame.geometry():
        op, fill = op.take(owner), np.full(len(owner), float(ignore or 0))
        if isinstance(op, Resample):
            op.interp = op.mask_interp
            op.antialiased = op.rare_filters = op.to_float = False
            if ignore is not None:
                fill = np.where(np.isnan(op.mask_fill), fill, op.mask_fill)
        else:
            op.interp[:] = Interp.CV2_NEAREST
        unfit = fill[fill.astype(np.int64).astype(dtype) != fill]
        if len(unfit):
            raise UsageError(
                f'gt_seg_map is {dtype}, which cannot hold its padding, {unfit[0]:g}. Give it a '
                'wider type, or change seg_pad_val.'
            )
        as_bytes = fill.astype(stored)[:, None].view(np.uint8)
        op.fill = Pixel().fills(len(owner))
        op.fill[:, : as_bytes.shape[1]] = as_bytes
        stages.append(op)
    return stages
