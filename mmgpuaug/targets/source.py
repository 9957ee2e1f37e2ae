"""Maps predictions back to the source image."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import UsageError
from ..kernels.memory import float64_device
from .shapes import corners, mapped, mirror_order

_BAND = 1 << 22  # source pixels that are looked up at a time


def to_source(
    sample: Any, *, boxes: Any = None, keypoints: Any = None, masks: Any = None, fill: float = 0
) -> Any:
    """Map one kind of prediction from the model's input back to the source image.

    The source is the upright image as it was loaded, or as a pixel step of your own left it.

    Args:
        sample: The data sample, or results dict, that a device pipeline gave.
        boxes: (K, 4) as x0, y0, x1, y1. The results are clipped to the source.
        keypoints: (..., P, 2 or more). Left and right change back if the image was mirrored and
            the sample has ``flip_indices`` or ``flip_pairs``.
        masks: (..., H, W), at the size of the model's input. Sampled by nearest neighbour.
        fill: The value of a mask where the model did not see the source.

    Returns:
        An array, or a tensor on the same device, like the one given.

    Example:
        >>> sample = dict(homography_matrix=np.diag([0.5, 0.5, 1]), source_shape=(100, 100))
        >>> to_source(sample, boxes=np.array([[5, 5, 10, 20]])).tolist()
        [[10.0, 10.0, 20.0, 40.0]]
    """
    given = [value for value in (boxes, keypoints, masks) if value is not None]
    if len(given) != 1:
        raise UsageError('to_source takes exactly one of boxes, keypoints and masks.')
    for key in ('homography_matrix', 'source_shape'):
        if sample.get(key) is None:
            raise UsageError(f'The sample has no {key}: no device pipeline has handled it.')
    matrix = np.asarray(sample.get('homography_matrix'))
    height, width = sample.get('source_shape')
    is_tensor = isinstance(given[0], torch.Tensor)
    values = given[0].detach() if is_tensor else torch.from_numpy(np.array(given[0]))
    if masks is not None:
        shown = sample.get('output_shape') or sample.get('img_shape', values.shape[-2:])[:2]
        result = _masks(values, matrix, shown, (height, width), fill)
    else:
        array = values.cpu().double().numpy().copy()
        if boxes is not None:
            if array.size and array.shape[-1:] != (4,):
                raise UsageError(
                    f'boxes have shape {array.shape}, and a row must be x0, y0, x1, y1. If scores '
                    'or labels follow those, pass boxes[:, :4].'
                )
            points = mapped(np.linalg.inv(matrix), corners(array.reshape(-1, 4)))
            bounds = np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)
            array = bounds.clip(0, (width, height) * 2).reshape(array.shape)
        else:
            if array.ndim < 2 or array.shape[-1] < 2:
                raise UsageError(
                    f'keypoints have shape {array.shape}; it must be (..., P, 2 or more).'
                )
            array[..., :2] = mapped(np.linalg.inv(matrix), array[..., :2])
            array = array[..., mirror_order(sample, array.shape[-2], matrix), :]
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        result = torch.from_numpy(array).to(values.device, dtype)
    return result if is_tensor else result.numpy()


def _masks(
    masks: torch.Tensor, matrix: np.ndarray, shown: Any, source: tuple[int, int], fill: float
) -> torch.Tensor:
    if masks.ndim < 2 or masks.shape[-2] < shown[0] or masks.shape[-1] < shown[1]:
        raise UsageError(
            f"masks have shape {tuple(masks.shape)}, and the model's input was {tuple(shown)}. "
            'Scale them to that size first.'
        )
    flat = F.pad(masks[..., : shown[0], : shown[1]].flatten(-2), (0, 1), value=fill)
    (a, b, c), (d, e, f) = matrix[:2].tolist()
    precise = float64_device(masks.device)
    y, x = (torch.arange(n, device=precise, dtype=torch.float64) + 0.5 for n in source)
    bands = []
    for rows in y[:, None].split(max(_BAND // source[1], 1)):
        column, row = (a * x + b * rows + c).floor().long(), (d * x + e * rows + f).floor().long()
        inside = (column >= 0) & (column < shown[1]) & (row >= 0) & (row < shown[0])
        bands.append(flat[..., torch.where(inside, row * shown[1] + column, -1).to(masks.device)])
    return torch.cat(bands, dim=-2)
