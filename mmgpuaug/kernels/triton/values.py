"""How the kernels address a batch: in values of its own type, where Images counts bytes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...plan import Images
from ...plan.pixel import ITEM_SIZES


def in_values(images: Images) -> Images:
    size = ITEM_SIZES[images.pixel.dtype]
    if size == 1:
        return images
    data = images.data.view(images.dtype)
    return replace(
        images, data=data, offsets=images.offsets // size, strides=images.strides // size
    )


def is_deep(images: Images) -> bool:
    """See ``common``."""
    return images.pixel.dtype != 'uint8' or images.channels not in (1, 3, 4)


def depth_options(images: Images) -> dict[str, Any]:
    deep, channels = is_deep(images), images.channels
    return dict(C=1 if deep else channels, DEEP=deep, PLANES=channels if deep else 1)


def fills(colours: np.ndarray, images: Images) -> tuple[np.ndarray, np.ndarray | None]:
    """Each image's fill colour: four values for its row or, if it is deep, an array of its own."""
    if not is_deep(images):
        return colours[:, :4], None
    wide = np.zeros((len(colours), images.channels), dtype=np.float32)
    wide[:, : colours.shape[1]] = colours[:, : images.channels]
    return np.zeros((len(colours), 4)), wide


def areas(sizes: np.ndarray) -> np.ndarray:
    return sizes[:, 0] * sizes[:, 1]  # several times quicker than prod(axis=1)
