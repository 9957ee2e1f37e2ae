"""Refuses an mmseg or mmdet pipeline in which a step of ours stands where it cannot be right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mmcv

from ..errors import UsageError, type_name
from ..lazy import ADAPTERS, Adapter
from ..loader import phase_of
from ..networks import ModelCrop
from ..preprocessor.building import lookup, nested_steps
from ..transforms.layout import CropWindow, Letterbox, RotateToPortrait
from .config_tree import Feed, Site

# The stock steps that load annotations, and are no subclass of mmcv's.
_LOADERS = ('LoadProposals', 'LoadDepthAnnotation')
# Their adapters only hand the image to a Resize that they build themselves.
_RESIZERS = ('RandomResize', 'RandomChoiceResize', 'ResizeShortestEdge')


def check_crop_order(feed: Feed, scope: str | None) -> None:
    """This knows stock's steps alone. A sample that a user's step leaves wrong stops the run."""
    is_scored = phase_of(feed.name) in ('val', 'test')
    for site in feed.sites:
        steps = [_Step(one, lookup(one, scope=scope)) for one in _steps_through(site, feed)]
        fault = _layout_fault(steps) if is_scored else ''
        if not fault and any(step.crops for step in steps):
            fault = _crop_fault(steps, is_scored)
        if fault:
            raise UsageError(f'{site.path}: {fault}')


def _steps_through(site: Site, feed: Feed) -> list:
    """A pipeline's steps, and then those of the mixing datasets round its own."""
    around = (one for one in feed.sites[::-1] if site.path.startswith(one.path[: -len(one.key)]))
    return [step for one in around for step in nested_steps(one.steps)]


class _Step:
    """What a step's config shows of it, before it is built."""

    def __init__(self, config: Any, kind: Any) -> None:
        bases = getattr(kind, '__mro__', ())
        adapter = next((ADAPTERS[base][0] for base in bases if base in ADAPTERS), Adapter)
        self.name, self.crops = type_name(config), ModelCrop in bases
        self.loads = mmcv.LoadAnnotations in bases or self.name in _LOADERS
        self.moves = adapter.moves_pixels is True or self.name in _RESIZERS
        self.packs = adapter.packs is True and not adapter.holds_steps
        self.kind, self.arguments = kind, config if isinstance(config, Mapping) else {}


def _layout_fault(steps: list[_Step]) -> str:
    """Both libraries undo only a scaling and a flip, and padding at the right and the bottom."""
    # mmseg knows of padding only if its preprocessor has added it.
    is_mmdets = any(step.name == 'PackDetInputs' for step in steps)
    for step in steps:
        is_undone = is_mmdets and step.arguments.get('position') in ('top-left', (0, 0), [0, 0])
        if step.kind in (CropWindow, Letterbox, RotateToPortrait) and not is_undone:
            return (
                f'the model cannot undo {step.name} in its predictions, so they would not fit the '
                'annotations. In validation and test use Resize, and let the data_preprocessor pad.'
            )
    return ''


def _crop_fault(steps: list[_Step], is_scored: bool) -> str:
    """What is wrong with the order of a pipeline that has a crop, if anything is."""
    crop = moved = packed = ''  # the names of the first steps that have done each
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
        meta_keys = step.arguments.get('meta_keys') or ['ori_shape']
        if step.packs and is_scored and 'ori_shape' not in meta_keys:
            return (
                f"{step.name} leaves out 'ori_shape', which tells the model of {crop}'s window. "
                'Add it to meta_keys.'
            )
        crop = crop or (step.name if step.crops else '')
        moved = moved or (step.name if step.moves else '')
        packed = packed or (step.name if step.packs else '')
    return ''
