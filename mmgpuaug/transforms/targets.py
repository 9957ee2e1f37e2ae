"""Takes masks, depth maps, boxes and keypoints through the geometry of a Plan."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..kernels import Execution, upload
from ..loading.extras import INSTANCE_KEYS, PLANE_KEYS
from ..structures import Images, Interp, Plan, Resample, Stage
from .batch_plan import BatchPlan
from .shapes import mirror_order, move_boxes, move_keypoints


def move_targets(
    plan: BatchPlan, size: tuple[int, int] | None = None, ignore: int = 255
) -> list[dict[str, torch.Tensor]]:
    """Each sample's targets as the finished ``plan`` leaves them, on the batch's device.

    Args:
        size: What masks are padded to; by default the largest image's size.
        ignore: The value of a segmentation map where there is no image.
    """
    size = size or tuple(plan.sizes.max(axis=0).tolist())
    extras = [sample or {} for sample in plan.batch.extras]
    arrays, kept = _move_instances(plan, extras)
    targets = _upload(arrays, plan.batch.data.device)
    groups = defaultdict(list)
    for i, sample in enumerate(extras):
        for key in (key for key in PLANE_KEYS if key in sample):
            groups[key, sample[key].stored, sample[key].dtype].append(i)
    for (key, stored, dtype), members in groups.items():
        layers = [np.arange(extras[i][key].layers) for i in members]
        if key == 'gt_masks':
            layers = [
                rows[kept.get(i, slice(None))] for i, rows in zip(members, layers, strict=True)
            ]
        counts = [len(rows) for rows in layers]
        owner, width = np.repeat(members, counts), np.dtype(stored).itemsize
        sizes = plan.batch.images.sizes[owner]
        offsets = np.repeat([plan.batch.starts[i] + extras[i][key].offset for i in members], counts)
        offsets = offsets + np.concatenate(layers) * sizes.prod(axis=1) * width
        planes = Images.contiguous(plan.batch.data, offsets, sizes, width)
        moved = _move_planes(
            plan, planes, owner, size, stored, dtype, ignore if key == 'gt_seg_map' else None
        )
        moved = moved.to(getattr(torch, dtype))
        if key == 'gt_seg_map':
            moved = _swap_labels(plan, moved, owner)
        for i, part in zip(members, moved.split(counts), strict=True):
            targets[i][key] = part if key == 'gt_masks' else part.squeeze(0)
    return targets


def _move_instances(plan: Plan, extras: list[dict]) -> tuple[list[dict], dict[int, np.ndarray]]:
    """The per-instance arrays of each sample, and which of its instances still have a box."""
    arrays = [
        {key: sample[key] for key in INSTANCE_KEYS if key in sample and key not in PLANE_KEYS}
        for sample in extras
    ]
    kept: dict[int, np.ndarray] = {}
    stages = [(op.matrices(), op.visible()) for op in plan.geometry()]
    boxed = [i for i, sample in enumerate(arrays) if 'gt_bboxes' in sample]
    if boxed:
        counts = [len(arrays[i]['gt_bboxes']) for i in boxed]
        owner = np.repeat(boxed, counts)
        boxes = np.concatenate([arrays[i]['gt_bboxes'] for i in boxed], dtype=np.float64)
        boxes = move_boxes(boxes, [(matrices[owner], cut[owner]) for matrices, cut in stages])
        for i, part in zip(boxed, np.split(boxes, np.cumsum(counts)[:-1]), strict=True):
            arrays[i]['gt_bboxes'], kept[i] = part.astype(np.float32), part[:, 2] > part[:, 0]
    total = plan.matrices()
    for i, sample in enumerate(arrays):
        if 'gt_keypoints' in sample:
            chain = [(matrices[i : i + 1], cut[i : i + 1]) for matrices, cut in stages]
            points = move_keypoints(sample['gt_keypoints'], chain).astype(np.float32)
            sample['gt_keypoints'] = points[:, mirror_order(extras[i], points.shape[1], total[i])]
        if i in kept:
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


def _move_planes(
    plan: BatchPlan,
    planes: Images,
    owner: np.ndarray,
    size: tuple[int, ...],
    stored: str,
    dtype: str,
    ignore: int | None,
) -> torch.Tensor:
    """K x H x W. Nearest sampling only copies, so the bytes of a value can pass as channels."""
    if not len(owner):
        return torch.zeros((0, *size), dtype=getattr(torch, stored), device=planes.data.device)
    frame = Plan(plan.sizes, 1, plan.rng)
    if (plan.sizes != size).any():
        frame.pad(np.arange(len(plan)), 0, size - plan.sizes)
    stages: list[Stage] = []
    for op in plan.geometry() + frame.geometry():
        op, fill = op.take(owner), np.full(len(owner), float(ignore or 0))
        if isinstance(op, Resample):
            op.interp, op.antialiased = op.mask_interp, False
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
        op.fill[:, : planes.channels] = fill.astype(stored)[:, None].view(np.uint8)
        stages.append(op)
    dense = Execution(plan.execution.kernels, planes).run(stages).dense()
    return dense.view(getattr(torch, stored)).squeeze(3)


def _swap_labels(plan: BatchPlan, maps: torch.Tensor, owner: np.ndarray) -> torch.Tensor:
    for index, pairs in plan.label_swaps:
        flipped, before = upload(np.isin(owner, index)[:, None, None], maps.device), maps
        for first, second in pairs:
            maps = maps.masked_fill(flipped & (before == first), second)
            maps = maps.masked_fill(flipped & (before == second), first)
    return maps
