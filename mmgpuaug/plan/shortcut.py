"""What a worker has done to the images, so that fewer bytes travel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .geometry import Resample
from .stage import Stage


class Shortcut(NamedTuple):
    """Each image has been through the first ``done`` stages of its Plan.

    Those all resample, unless they are the whole Plan.

    Of the result, only the window that the next stage reads is held. The Plan itself is not
    changed, so it still describes the whole way from the source.

    Attributes:
        corner, size: (N, 2) that window.
    """

    done: np.ndarray
    corner: np.ndarray
    size: np.ndarray

    def take(self, index: np.ndarray | slice) -> Shortcut:
        return Shortcut(self.done[index], self.corner[index], self.size[index])

    def adapt(self, op: Stage, position: int) -> Stage | None:
        """What is left to do of the stage at ``position``. None if nothing is, for any image."""
        passed = self.done > position
        if passed.all():
            return None
        if position > self.done.max() or not isinstance(op, Resample):
            return op
        op = op.within(self.corner * (self.done == position)[:, None])
        if passed.any():
            op.clear(passed, self.size[passed])
        return op
