"""Brings masks, boxes and keypoints to the device. They have followed their images on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..kernels import upload
from ..targets import KINDS, MOVING_KEYS, TARGET_KEYS
from ..targets.kinds import Map
from ..targets.maps import require_room

# The own size of each map that we have padded. Its batch may be preprocessed again, in parts.
_own_sizes = WeakIdKeyDictionary()


def packed_keys(samples: Sequence[Any]) -> list[str]:
    """The kinds of mask and shape that some of the data samples have."""
    present = set().union(*(getattr(sample, '__dict__', ()) for sample in samples))
    return [key for key in MOVING_KEYS if key in present]


def on_device(
    samples: Sequence[Any],
    sizes: np.ndarray,
    size: Sequence[int],
    ignore: int,
    device: torch.device,
) -> list[dict[str, torch.Tensor]]:
    """Each sample's targets, in one copy for each kind. What is no array of numbers is left out.

    Args:
        sizes, size: Those of the images, and that of the batch. A map that has the first is padded
            to the second.
        ignore: A segmentation map's padding.
    """
    groups, padded = defaultdict(list), set()
    for row, sample in enumerate(samples):
        for key in (
            key for key in TARGET_KEYS if key in sample and key not in sample.metainfo_keys()
        ):
            value = sample.get(key)
            if isinstance(value, torch.Tensor):
                own: Any = (..., *map(slice, _own_sizes.get(value, ())))
                value = value[own].cpu().numpy()
            if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in 'biuf':
                if isinstance(kind := KINDS[key], Map):
                    given = value
                    value = _padded(given, sizes[row].tolist(), size, ignore * kind.ignores)
                    padded.update([(row, key)] * (value is not given))
                groups[key, value.dtype, value.shape[1:]].append((row, value))
    targets: list[dict] = [{} for _ in samples]
    for (key, _, _), members in groups.items():
        rows, values = zip(*members, strict=True)
        parts = upload(np.concatenate(values), device).split([len(value) for value in values])
        for row, part in zip(rows, parts, strict=True):
            targets[row][key] = part
            if (row, key) in padded:
                _own_sizes[part] = sizes[row].tolist()
    return targets


def _padded(maps: np.ndarray, own: list[int], size: Sequence[int], padding: int) -> np.ndarray:
    if list(maps.shape[-2:]) != own or own == list(size):
        return maps
    require_room(padding, maps.dtype)
    padded = np.full((*maps.shape[:-2], *size), padding, maps.dtype)
    padded[..., : own[0], : own[1]] = maps
    return padded
