"""Takes masks and depth maps through the geometry of a Plan, on the host."""

from __future__ import annotations

import numpy as np
import torch

from ..errors import UsageError
from ..kernels import Execution, select_kernels
from ..plan import Images, Interp, Pixel, Plan, Resample, Stage, Warp


def move_maps(maps: np.ndarray, plan: Plan, ignore: int | None) -> np.ndarray:
    """H x W or K x H x W values after a plan of one row, by nearest sampling.

    Args:
        ignore: What to pad with, unless a pad has a value of its own. With None it is always 0.
    """
    wide = 'float32' if maps.dtype.kind == 'f' else 'int32'
    stored = np.dtype('uint8' if maps.dtype.name in ('uint8', 'bool') else wide)
    dtype = stored if maps.dtype.kind == 'u' else maps.dtype  # torch can do little with uint16
    shape, layers = (*maps.shape[:-2], *plan.sizes[0].tolist()), maps.reshape(-1, *maps.shape[-2:])
    if not (len(layers) and plan.geometry()):
        return maps.astype(dtype).reshape(shape)
    # Nearest sampling only copies, so the kernels can take a value's bytes for channels.
    layers = np.require(layers, stored, ['C', 'W'])
    rows = np.zeros(len(layers), dtype=np.int64)
    planes = Images.contiguous(
        torch.from_numpy(layers.reshape(-1).view(np.uint8)),
        np.arange(len(layers)) * layers[0].nbytes,
        np.array([layers.shape[1:]])[rows],
        Pixel('uint8', stored.itemsize),
    )
    stages = [_for_maps(op.take(rows), stored, dtype, ignore) for op in plan.geometry()]
    moved = Execution(select_kernels('cpu', torch.device('cpu')), planes).run(stages).dense()
    return moved.numpy().view(stored).astype(dtype).reshape(shape)


def require_room(padding: float, dtype: np.dtype) -> None:
    """Refuse a padding that would wrap round in a segmentation map."""
    if np.array(padding).astype(np.int64).astype(dtype) != padding:
        raise UsageError(
            f'gt_seg_map is {dtype}, which cannot hold its padding, {padding:g}. Give it a wider '
            'type, or change seg_pad_val.'
        )


def _for_maps(op: Resample | Warp, stored: np.dtype, dtype: np.dtype, ignore: int | None) -> Stage:
    padding = float(ignore or 0)
    if isinstance(op, Resample):
        op.interp = op.mask_interp
        op.antialiased = op.rare_filters = op.to_float = False
        if ignore is not None and not np.isnan(op.mask_fill[0]):
            padding = op.mask_fill[0]
    else:
        op.interp[:], op.fades[:] = Interp.CV2_NEAREST, False
    require_room(padding, dtype)
    op.fill = Pixel().fills(len(op.size))
    op.fill[:, : stored.itemsize] = np.array([padding]).astype(stored).view(np.uint8)
    return op
