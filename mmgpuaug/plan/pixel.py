"""What one pixel of a batch holds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

ITEM_SIZES = {'uint8': 1, 'uint16': 2, 'float32': 4}
DTYPE_NAMES = {np.dtype(name): name for name in ITEM_SIZES}
MOST_CHANNELS = 16


class Pixel(NamedTuple):
    """``channels`` values of the image, and then ``masks`` that MaskBySeg has appended.

    Example:
        >>> Pixel('uint16', 4).nbytes, Pixel('uint16', 4).is_plain, Pixel().is_plain
        (8, False, True)
    """

    dtype: str = 'uint8'
    channels: int = 3
    masks: int = 0

    def __str__(self) -> str:
        return f'{self.dtype} images with {self.channels} channel{"s" * (self.channels > 1)}'

    @property
    def is_plain(self) -> bool:
        """Whether it is 8-bit grey or colour, for which stock's colour steps were made."""
        return self.dtype == 'uint8' and self.channels in (1, 3)

    @property
    def depth(self) -> int:
        return self.channels + self.masks

    @property
    def nbytes(self) -> int:
        return self.depth * ITEM_SIZES[self.dtype]

    def fills(self, n: int) -> np.ndarray:
        """A black pixel for each of ``n`` images, at least four values wide."""
        return np.zeros((n, max(self.depth, 4)), dtype=self.dtype)

    def saturated(self, values: ArrayLike) -> np.ndarray:
        """The nearest values that its type can hold."""
        if self.dtype != 'float32':
            values = np.rint(values).clip(0, 256 ** ITEM_SIZES[self.dtype] - 1)
        return np.asarray(values).astype(self.dtype, copy=False)


def movable(tensor: torch.Tensor) -> torch.Tensor:
    """A view that torch can index, flip and stack on any device. It does little with uint16."""
    return tensor.view(torch.int16) if tensor.dtype == torch.uint16 else tensor
