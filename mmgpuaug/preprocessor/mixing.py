"""Draws Mixup and CutMix for the finish primitive, from a stock ``RandomBatchAugment``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from mmpretrain.models.utils import CutMix, Mixup, RandomBatchAugment

from .. import log
from ..errors import UsageError, type_name
from ..kernels import upload
from ..lazy.adapters import Unpatched
from ..plan import Mix
from ..targets import KINDS

_PASTED = [key for key, kind in KINDS.items() if kind.pastes]
_KNOWN = {kind: Unpatched(kind) for kind in (RandomBatchAugment, Mixup, CutMix)}


def _is_stock(augment: Any, *kinds: type) -> bool:
    """Whether it is of one of these very classes, with no method replaced."""
    return type(augment) in kinds and _KNOWN[type(augment)].holds_for(augment)


def _choices(augments: Any) -> list[Any]:
    return augments.augments if _is_stock(augments, RandomBatchAugment) else [augments]


def check_mixing(augments: Any, per_image: bool) -> None:
    """Refuse what has no meaning."""
    for one in _choices(augments) if per_image else ():
        if one is not None and not _is_stock(one, Mixup, CutMix):
            raise UsageError(
                f"mix_per_image=True works with stock's Mixup and CutMix, and {type_name(one)} "
                'mixes whole batches. Remove one of the two.'
            )


def is_mixed(augments: Any, labelled: bool, target_keys: Sequence[str]) -> bool:
    """Whether a training batch is mixed. With no labels it is only if its maps can be pasted."""
    left = [
        (type(one), key)
        for one in _choices(augments)
        for key in target_keys
        if one is not None and not (_is_stock(one, CutMix) and key in _PASTED)
    ]
    if labelled and left:
        log.warn_once(
            f'{left[0][0].__name__} mixes the images and not their {left[0][1]}, which stays each '
            "sample's own, as in stock. If the model reads it, remove that from train_cfg.augments."
        )
    return augments is not None and (labelled or (bool(target_keys) and not left))


def draw_mix(
    augments: Any, rng: np.random.Generator, n: int, size: tuple[int, int], per_image: bool
) -> tuple[Mix | None, Callable | None]:
    """What finish should mix, or else a batch augment to call after it."""
    check_mixing(augments, per_image)  # a hook may have put in others
    choices = _choices(augments)
    probabilities = augments.probs if _is_stock(augments, RandomBatchAugment) else None
    picks = rng.choice(len(choices), n if per_image else 1, p=probabilities)
    if not per_image and not _is_stock(choices[picks[0]], Mixup, CutMix):
        return None, choices[picks[0]]
    mix = Mix.none(n)
    mix.partner = rng.permutation(n)
    for number in set(picks.tolist()):
        augment = choices[number]
        if augment is None:
            continue
        rows = np.flatnonzero(picks == number) if per_image else slice(None)
        share = rng.beta(augment.alpha, augment.alpha, int((picks == number).sum()))
        if type(augment) is CutMix:
            mix.box[rows], share = _cut(augment, share, np.array(size), rng)
        else:
            mix.weight[rows] = share
        mix.label_weight[rows] = share
    return mix, None


def _cut(
    augment: CutMix, share: np.ndarray, size: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes, and the share of each image's own label."""
    if augment.cutmix_minmax is not None:
        least, most = ((size * ratio).astype(np.int64) for ratio in augment.cutmix_minmax)
        cut = rng.integers(least, most, (len(share), 2))
        start = rng.integers(size - cut)
        end = start + cut
    else:
        half = (size * np.sqrt(1 - share)[:, None]).astype(np.int64) // 2
        centre = rng.integers(size, size=half.shape)
        start, end = np.maximum(centre - half, 0), np.minimum(centre + half, size)
    if augment.correct_lam or augment.cutmix_minmax is not None:
        share = 1 - (end - start).prod(axis=1) / size.prod()
    return np.concatenate([start, end], axis=1), share


def paste_targets(targets: list[dict[str, torch.Tensor]], mix: Mix) -> None:
    """Give each segmentation and depth map its partner's inside the CutMix box."""
    if (mix.weight != 1).all():  # Mixup
        return
    for key in (key for key in _PASTED if any(key in sample for sample in targets)):
        if not all(key in sample for sample in targets):
            log.warn_once(f'only some samples have a {key}, so CutMix pastes none, as in stock.')
            continue
        maps = torch.stack([sample[key] for sample in targets])
        y0, x0, y1, x1 = upload(mix.box[:, :, None, None], maps.device).unbind(1)
        y, x = (torch.arange(length, device=maps.device) for length in maps.shape[1:])
        inside = (y.unsqueeze(1) >= y0) & (y.unsqueeze(1) < y1) & (x >= x0) & (x < x1)
        pasted = torch.where(inside, maps.index_select(0, upload(mix.partner, maps.device)), maps)
        for sample, one in zip(targets, pasted.unbind(), strict=True):
            sample[key] = one
