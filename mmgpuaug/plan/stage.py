"""The base of the records, each of which holds one primitive's parameters for a whole batch."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

S = TypeVar('S', bound='Stage')


class Stage:
    """Base of the records. Every array attribute has one row per image."""

    def take(self: S, index: np.ndarray) -> S:
        """A copy for the images ``index``, which may repeat."""
        taken = object.__new__(type(self))
        for name, value in vars(self).items():
            setattr(taken, name, value[index] if isinstance(value, np.ndarray) else value)
        return taken
