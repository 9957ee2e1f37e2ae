"""Flips."""

from __future__ import annotations

import numpy as np
from mmcv import transforms as stock

from ..structures import Plan
from .base import DeviceTransform, twin

_CODES = {'horizontal': 1, 'vertical': 2, 'diagonal': 3}


@twin
class RandomFlip(DeviceTransform, stock.RandomFlip):
    """With probability ``prob``, mirror along ``direction``.

    It takes the arguments of mmcv's ``RandomFlip``.

    Example:
        >>> step = RandomFlip(prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[200, 100, 0]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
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
            flipped = np.isin(np.arange(len(plan)), index[codes > 0])
            plan.label_swaps.append((flipped, self.swap_seg_labels))
