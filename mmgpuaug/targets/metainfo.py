"""What a Plan's geometry writes in a sample's metainfo."""

from __future__ import annotations

import math

import numpy as np

from ..structures import Plan, Sources

_DIRECTIONS = (None, 'horizontal', 'vertical', 'diagonal')


def metainfo(plan: Plan, sources: Sources) -> dict[str, list]:
    """For each key that a sample's metainfo gets, the value of every image."""
    matrices, factors = plan.matrices(), plan.scale_factors[:, ::-1].copy()
    shapes = _pairs(sources.sizes)
    flips = None if plan.flips is None else plan.flips.copy()
    for i, extras in enumerate(sources.extras):
        if extras:  # what steps in the worker have done comes first
            matrices[i] = matrices[i] @ extras.get('homography_matrix', np.eye(3))
            factors[i] *= np.ravel(extras.get('scale_factor', 1))[:2]
            shapes[i] = extras.get('source_shape', shapes[i])
            if flips is not None:
                flips[i] ^= _DIRECTIONS.index(extras.get('flip_direction'))
    meta: dict[str, list] = dict(
        img_shape=_pairs(plan.sizes),
        source_shape=shapes,
        scale_factor=_pairs(factors),
        homography_matrix=list(matrices),
    )
    if plan.source_crops is not None:
        boxes = plan.source_crops.tolist()
        meta['source_crop'] = [None if math.isnan(b[0]) else tuple(map(round, b)) for b in boxes]
    if flips is not None:
        meta['flip'] = (flips > 0).tolist()
        meta['flip_direction'] = [_DIRECTIONS[code] for code in flips.tolist()]
    return meta


def _pairs(array: np.ndarray) -> list[tuple]:
    """Equal rows become one object, which is then sent, made and freed once."""
    distinct: dict[tuple, tuple] = {}
    return [distinct.setdefault(pair, pair) for pair in zip(*array.T.tolist(), strict=True)]
