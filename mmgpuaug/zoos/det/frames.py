"""The adapters of mmdet's steps for a sample of several frames: tracking, and re-identification."""

from __future__ import annotations

from typing import Any

import numpy as np
from mmdet.datasets import transforms as stock

from ...lazy import Adapter, LazyImage, LazyList, LazyTensor
from ...lazy.frames import LazyFrames
from ...lazy.record import Outcome
from ...lazy.results import guarded, taken_back
from ..mmcv import adapts

_SPECK = np.zeros((1, 1, 1), dtype=np.uint8)


@adapts(stock.BaseFrameSample, stock.UniformRefFrameSample)
class FrameSample(Adapter):
    """It gives a plain dict, in which pixels can wait. Stock's is a ``defaultdict``."""

    needs_image, outcome = False, Outcome.NO_PIXELS

    def transform(self, results: dict) -> dict:
        return dict(super().transform(results))  # type: ignore[misc]


@adapts(stock.PackTrackInputs, stock.PackReIDInputs)
class PackFrames(Adapter):
    """Stock's code packs the data sample, and stacks specks in place of the frames."""

    draws = needs_image = False
    packs = makes_views = True
    outcome = Outcome.PACKED

    def transform(self, results: dict) -> dict:
        given: Any = results.get('img')
        is_list = type(given) is LazyList and given.made is None
        frames = given.items if is_list else [given]
        if 'img' in self.meta_keys or not _can_be_stacked(frames):
            return taken_back(super().transform(guarded(results)))  # type: ignore[misc]
        specks = [_SPECK] * len(frames) if is_list else _SPECK
        packed = super().transform({**results, 'img': specks})  # type: ignore[misc]
        return {**packed, 'inputs': LazyFrames(list(map(LazyTensor, frames)))}


def _can_be_stacked(frames: list) -> bool:
    if not all(type(one) is LazyImage and one.made is None and one.ndim == 3 for one in frames):
        return False
    return len({(one.size, one.pixel) for one in frames}) == 1
