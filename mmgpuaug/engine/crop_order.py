"""Refuses an mmseg or mmdet pipeline in which a crop network stands where it cannot be right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mmcv

from ..errors import UsageError, type_name
from ..lazy import ADAPTERS, Adapter
from ..loader import phase_of
from ..networks import ModelCrop
from ..preprocessor.building import lookup, nested_steps
from .config_tree import Feed, Site

# The stock steps that load annotations, and are no subclass of mmcv's.
_LOADERS = ('LoadProposals', 'LoadDepthAnnotation')
# Their adapters only hand the image to a Resize that they build themselves.
_RESIZERS = ('RandomResize', 'RandomChoiceResize', 'ResizeShortestEdge')


def check_crop_order(feed: Feed, scope: str | None) -> None:
    """This knows stock's steps alone. A sample that a user's step leaves wrong stops the run."""
    for site in feed.sites:
        steps = [_Step(one, lookup(one, scope=scope)) for one in _steps_through(site, feed)]
        if any(step.crops for step in steps):
            is_scored = phase_of(feed.name) in ('val', 'test')
            if fault := _fault(steps, is_scored):
                raise UsageError(f'{site.path}: {fault}')


def _steps_through(site: Site, feed: Feed) -> list:
    """A pipeline's steps, and then those of the mixing datasets round its own."""
    around = (one for one in feed.sites[::-1] if site.path.startswith(one.path[: -len(one.key)]))
    return [step for one in around for step in nested_steps(one.steps)]


class _Step:
    def __init__(self, config: Any, kind: Any) -> None:
        bases = getattr(kind, '__mro__', ())
        adapter = next((ADAPTERS[base][0] for base in bases if base in ADAPTERS), Adapter)
        self.name, self.crops = type_name(config), ModelCrop in bases
        self.loads = mmcv.LoadAnnotations in bases or self.name in _LOADERS
        self.moves = adapter.moves_pixels is True or self.name in _RESIZERS
        self.packs = adapter.packs is True and not adapter.holds_steps
        self.meta_keys = config.get('meta_keys') if isinstance(config, Mapping) else None


def _fault(steps: list[_Step], is_scored: bool) -> str:
    crop = moved = packed = ''
    for step in steps:
        if step.crops and packed:
            return (
                f'{step.name} comes after {packed}, which has already packed the image. Insert it '
                'after the load step, before the resize.'
            )
        if step.crops and moved and is_scored:
            return (
                f'{step.name} comes after {moved}, so predictions cannot be put back in the '
                f'source. Put it before {moved}; its resize_shape sets what the network sees.'
            )
        if step.loads and crop and moved and (not is_scored or step.name == 'LoadProposals'):
            return (
                f'{step.name} comes after both {crop} and {moved}, so what it loads would not fit '
                f'the image. Put it before {moved}.'
            )
        if crop and step.name == 'InstaBoost':
            return (
                f'InstaBoost comes after {crop}, and moves pixels by the instances of the whole '
                f'image. Put it before {crop}.'
            )
        if crop and is_scored and step.name == 'PackTrackInputs':
            return (
                f"a tracker's predictions cannot be put back in the source behind {crop}. Crop the "
                'frames beforehand, or leave the crop out of validation and test.'
            )
        if step.packs and is_scored and 'ori_shape' not in (step.meta_keys or ['ori_shape']):
            return (
                f"{step.name} leaves out 'ori_shape', which tells the model of {crop}'s window. "
                'Add it to meta_keys.'
            )
        crop, moved = crop or step.name * step.crops, moved or step.name * step.moves
        packed = packed or step.name * step.packs
    return ''
