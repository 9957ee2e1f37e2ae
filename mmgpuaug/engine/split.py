"""Splits one pipeline into the steps that stay in the workers and the tail that moves."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from ..errors import UsageError
from ..loading import PackRawInputs
from ..transforms import DeviceTransform, ModelCrop
from ..transforms.base import TWINS
from ..transforms.pipeline import (
    CannotMoveError,
    build_step,
    check_size_is_fixed,
    device_config,
    lookup,
    nested_steps,
    type_name,
)

_PACKS = (stock.PackInputs, stock.PackMultiTaskInputs, PackRawInputs)
_LOADS = (mmcv_stock.LoadImageFromFile, mmcv_stock.LoadAnnotations)
_KEEP_UINT8 = (*_LOADS, stock.NumpyToPIL, stock.PILToNumpy, mmcv_stock.RandomResize)
_UINT8_COLOURS = ('color', 'grayscale', 'color_ignore_orientation', 'grayscale_ignore_orientation')
# What stock steps write and the device does not.
_WORKER_ONLY_KEYS = {
    'img',
    'scale',
    'keep_ratio',
    'pad_shape',
    'pad_fixed_size',
    'pad_size_divisor',
}


class StaysStockError(Exception):
    """The whole pipeline stays as it is, for the reason given."""


@dataclass
class Split:
    """A pipeline as ``head``, then one of ``views``, each a device tail and its pack step.

    There are several views only under test-time augmentation.

    Attributes:
        why: Why the head's last step could not move.
        known: Whether the head surely gives a uint8 array.
    """

    head: list
    views: list[tuple[list, Any]] = field(default_factory=list)
    why: str = ''
    known: bool = True
    tta: bool = False


class Splitter:
    """Reads steps as the config's default ``scope`` does.

    Args:
        existing: The device pipelines that the config already has.
    """

    def __init__(self, scope: str | None, existing: Mapping[str, Sequence]) -> None:
        self.scope, self.existing = scope, existing

    def kind(self, step: Any) -> Any:
        return lookup(step, scope=self.scope)

    def crops(self, steps: Any) -> list:
        """The configs of the model-driven crops among ``steps``, at any depth."""
        return [step for step in nested_steps(steps) if _is_a(self.kind(step), ModelCrop)]

    def is_packed_raw(self, steps: Sequence) -> bool:
        """Whether the pipeline hands over to the device already."""
        last = steps[-1] if steps else None
        if self.kind(last) is mmcv_stock.TestTimeAug and isinstance(last, Mapping):
            groups = last['transforms']
            return len(groups) == 1 and all(self.kind(s) is PackRawInputs for s in groups[0])
        return self.kind(last) is PackRawInputs

    def check_order(self, steps: Sequence, path: str) -> None:
        for position, step in enumerate(steps):
            late = self.crops(steps[position + 1 :]) if self.kind(step) in _PACKS else None
            if late:
                raise UsageError(
                    f'{path}: {type_name(late[0])} comes after {type_name(step)}, which has '
                    'already packed the image. Insert it after the load step, before the resize.'
                )

    def check_workers(self, steps: Sequence, path: str, why: str) -> None:
        """Refuse to leave a crop network in the workers. A crop with a cache file needs none."""
        for crop in self.crops(steps):
            cache = crop.get('cache') if isinstance(crop, Mapping) else crop.cache_file
            if isinstance(cache, bool | None):
                name = type_name(crop)
                raise UsageError(
                    f'{path}: {name} would have to run its network in the dataloader workers, '
                    f'because {why}. Put such a step before {name}, or remove it; or give {name} '
                    "cache='boxes.npz' and fill that with `python -m mmgpuaug crop CONFIG`, after "
                    'which it crops in the workers without the network.'
                )

    def split(self, steps: Sequence, path: str) -> Split:
        if not steps:
            raise StaysStockError('it is empty')
        *body, last = steps
        tta = self.kind(last) is mmcv_stock.TestTimeAug and isinstance(last, Mapping)
        views = [list(view) for view in itertools.product(*last['transforms'])] if tta else [[last]]
        result = Split(body, tta=tta)
        for *own, pack in views:
            self._check_pack(pack)
            if self.kind(pack) is PackRawInputs:  # --tta on a config that was offloaded before
                own = [*self.existing.get(pack['pipeline'], ()), *own]
            for step in own:
                reason = self._obstacle(step, path)
                if reason:
                    raise StaysStockError(f'in its test-time augmentation, {reason}')
            result.views.append((own, pack))
        tail: list = []
        while result.head and not result.why:
            result.why = self._obstacle(result.head[-1], f'{path}[{len(result.head) - 1}]')
            if not result.why:
                tail.insert(0, result.head.pop())
        result.views = [(tail + own, pack) for own, pack in result.views]
        result.known = self._gives_uint8(result.head)
        for moved, _ in result.views:
            check_size_is_fixed([build_step(self.on_device(step)) for step in moved], path)
        return result

    def on_device(self, steps: Any) -> Any:
        return device_config(steps, self.scope)

    def _obstacle(self, step: Any, path: str) -> str:
        try:
            if not isinstance(step, Mapping):
                raise CannotMoveError(type_name(step), 'it is an object, not a config')
            build_step(self.on_device(step))
        except CannotMoveError as error:
            return f'{error.name} cannot move: {error.reason}'
        except UsageError as error:
            raise UsageError(f'{path}: {error}') from error
        return ''

    def _check_pack(self, pack: Any) -> None:
        if not isinstance(pack, Mapping) or self.kind(pack) not in _PACKS:
            raise StaysStockError(f'it ends with {type_name(pack)}, not with PackInputs')
        if pack.get('input_key', 'img') != 'img':
            raise StaysStockError(f'its input is {pack["input_key"]!r}, not the image')
        for key in _WORKER_ONLY_KEYS & {
            *pack.get('meta_keys', ()),
            *(pack.get('algorithm_keys') or ()),
        }:
            raise StaysStockError(f'it packs {key!r}, which only stock steps write')

    def _gives_uint8(self, head: Sequence) -> bool:
        """False if that shows only at run time; raises if it surely does not."""
        pillow, known = False, any(self.kind(step) is _LOADS[0] for step in head)
        for step in nested_steps(list(head)):
            kind, arguments = self.kind(step), step if isinstance(step, Mapping) else vars(step)
            if kind is mmcv_stock.Normalize or (kind is _LOADS[0] and arguments.get('to_float32')):
                raise StaysStockError(f'{type_name(step)} makes float images')
            if kind is stock.PILToNumpy and np.dtype(arguments.get('dtype') or 'u1') != np.uint8:
                raise StaysStockError(f'PILToNumpy makes {arguments["dtype"]} images')
            if kind is _LOADS[0] and arguments.get('color_type', 'color') not in _UINT8_COLOURS:
                raise StaysStockError('its images may be 16-bit, or have an alpha channel')
            pillow = {stock.NumpyToPIL: True, stock.PILToNumpy: False}.get(kind, pillow)
            ours = kind in TWINS or kind in _KEEP_UINT8 or _is_a(kind, DeviceTransform)
            known &= ours or pillow
        if pillow:
            raise StaysStockError('it packs PIL images')
        return known


def _is_a(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
