"""The draws that the operations of AutoAugment and RandAugment share."""

from __future__ import annotations

import numpy as np

from ..structures import Plan
from .base import DeviceTransform, chosen


class Operation(DeviceTransform):
    """The device side of mmpretrain's ``BaseAugTransform``."""

    def draw(
        self, plan: Plan, index: np.ndarray, fixed: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The images that the operation applies to, and a signed magnitude for each."""
        index, rng = chosen(plan, index, self.prob), plan.rng
        if fixed is not None:
            magnitude = np.full(len(index), float(fixed))
        else:
            if self.magnitude_std == 'inf':
                level = rng.random(len(index)) * self.magnitude_level
            elif self.magnitude_std > 0:
                level = rng.normal(self.magnitude_level, self.magnitude_std, len(index))
                level = np.minimum(np.maximum(level, 0), self.total_level)
            else:
                level = np.full(len(index), float(self.magnitude_level))
            first, last = self.magnitude_range
            magnitude = level / self.total_level * (last - first) + first
        if self.random_negative_prob:
            magnitude[rng.random(len(index)) < self.random_negative_prob] *= -1
        return index, magnitude
