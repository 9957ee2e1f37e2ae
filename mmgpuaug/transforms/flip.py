"""Flips."""

from __future__ import annotations

import numpy as np
from mmcv import transforms as stock

from .base import BatchPlan, DeviceTransform, twin

_CODES = {'horizontal': 1, 'vertical': 2, 'diagonal': 3}


@twin
class RandomFlip(DeviceTransform, stock.RandomFlip):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        directions = [self.direction] if isinstance(self.direction, str) else self.direction
        shares = self.prob
        if not isinstance(shares, list):
            shares = [self.prob / len(directions)] * len(directions)
        drawn = np.searchsorted(np.cumsum(shares), plan.rng.random(len(index)), side='right')
        codes = np.array([*(_CODES[direction] for direction in directions), 0])[drawn]
        plan.flip(index, codes[:, None] & (2, 1))
        if plan.flips is None:
            plan.flips = np.zeros(len(plan), dtype=np.int64)
        plan.flips[index] ^= codes
        if self.swap_seg_labels:
            plan.label_swaps.append((index[codes > 0], self.swap_seg_labels))
