"""Rescaling between two values, which may be percentiles."""

from __future__ import annotations

import numpy as np
import torch

from ...plan import Rescale
from ..memory import float64_device, upload
from .geometry import rounded


def rescale(image: torch.Tensor, op: Rescale) -> torch.Tensor:
    """An H x W x C float image, as :class:`Rescale` leaves it. The result is float."""
    if op.ranked:
        columns = image.reshape(-1, image.shape[2] if op.per_channel else 1)
        low, high = _percentiles(columns.to(float64_device(image.device)), op.window[0])
        low, high = low.to(image.device), high.to(image.device)
    else:
        low, high = upload(np.array(op.window, dtype=np.float32).T, image.device)
    gain = torch.where(high > low, (op.to[1] - op.to[0]) / (high - low), 0)
    scaled = (image - low) * gain + op.to[0]
    scaled = scaled.clamp(min(op.to), max(op.to)) if op.clip else scaled
    dtype = getattr(torch, op.dtype)
    return scaled if dtype.is_floating_point else rounded(scaled.nan_to_num(0), dtype)


def _percentiles(columns: torch.Tensor, percents: list[float]) -> torch.Tensor:
    """Two for each column, of its finite values. torch's own function refuses large images."""
    finite = columns.isfinite()
    ordered = columns.masked_fill(~finite, np.inf).sort(dim=0).values
    last = (finite.sum(0) - 1).clamp(min=0)
    place = upload(np.array(percents)[:, None] / 100, columns.device) * last
    below, above = (ordered.gather(0, at.long()).double() for at in (place.floor(), place.ceil()))
    return (below + (above - below) * (place - place.floor())).float()
