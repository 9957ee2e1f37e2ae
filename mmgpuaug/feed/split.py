"""Splits a pipeline into the steps that stay in the workers and the tail that moves."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from .. import log
from ..errors import StaysStockError
from ..files import LoadImageFromFile
from ..networks import HostStep, ModelCrop, RunInPreprocessor
from ..targets import TARGET_KEYS
from ..transforms import TWINS, DeviceTransform, Hosting, as_twin
from .cuda_use import users_steps
from .pack import PackRawInputs
from .steps import nested_steps, type_name
from .tail import has_network

PACKS = (stock.PackInputs, stock.PackMultiTaskInputs, PackRawInputs)
TRAINING_PROCESS = 'training process'
_LOADS = (mmcv_stock.LoadImageFromFile, LoadImageFromFile)
_KEEP_UINT8 = (
    *_LOADS, mmcv_stock.LoadAnnotations, mmcv_stock.RandomResize,
    stock.NumpyToPIL, stock.PILToNumpy,
)  # fmt: skip
_UINT8_COLOURS = ('color', 'grayscale', 'color_ignore_orientation', 'grayscale_ignore_orientation')
# What stock steps write and the device does not.
_WORKER_ONLY_KEYS = {
    'img', 'scale', 'keep_ratio', 'pad_shape', 'pad_fixed_size', 'pad_size_divisor',
}  # fmt: skip


class Row(NamedTuple):
    """One line of the table that says where each step runs."""

    pipeline: str
    step: str
    runs: str
    why: str = ''


def format_report(rows: Sequence[Row]) -> str:
    return log.table(Row._fields, rows)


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
    """Splits built steps, and turns those that move into twins. A subclass reads configs.

    Args:
        on_cuda: A user's steps that use CUDA.
        cleared: Those that are known to run in a worker.
    """

    def __init__(self, on_cuda: Sequence[Any] = (), cleared: Sequence[Any] = ()) -> None:
        self._on_cuda, self._cleared = set(map(id, on_cuda)), set(map(id, cleared))

    def is_network(self, step: Any) -> bool:
        """Whether workers must not run the step, nor therefore any step after it."""
        return id(step) in self._on_cuda or has_network([step])

    def hosted(self, step: Any) -> Any:
        """What stands among the device steps for one that has no twin."""
        free = id(step) in self._cleared or not users_steps(step)
        return HostStep(
            [step], Hosting(free and not self.is_network(step), id(step) in self._on_cuda)
        )

    def is_hosted(self, step: Any) -> bool:
        return getattr(step, '_hosting', None) is not None

    def kind(self, step: Any) -> Any:
        """The step's class."""
        return type(step)

    def obstacle(self, step: Any, path: str) -> str:
        """Why the step cannot move, if so."""
        movable = isinstance(as_twin(step), DeviceTransform)
        reason = step.obstacle() if movable else 'it has no device twin'
        return f'{type_name(step)} cannot move: {reason}' if reason else ''

    def split(self, steps: Sequence, path: str = '') -> Split:
        if not steps:
            raise StaysStockError('it is empty')
        *body, last = steps
        result = Split(body, tta=self.kind(last) is mmcv_stock.TestTimeAug)
        for *own, pack in _views(last) if result.tta else [[last]]:
            self._check_pack(pack)
            for step in own:
                reason = self.obstacle(step, path)
                if reason:
                    raise StaysStockError(f'in its test-time augmentation, {reason}')
            result.views.append((own, pack))
        # Steps that were put before a PackRawInputs are meant for the workers.
        raw = any(self.kind(pack) is PackRawInputs for _, pack in result.views)
        tail: list = []
        first = next((n for n, s in enumerate(body) if not raw and self.is_network(s)), len(body))
        for position, step in enumerate(body[first:], first):
            tail.append(self.hosted(step) if self.obstacle(step, f'{path}[{position}]') else step)
        del result.head[first:]
        # An ordinary transform takes whatever the steps before it give, so they stay as they are.
        takes_anything = bool(tail) and self.is_hosted(tail[0])
        while result.head and not (result.why or raw or takes_anything):
            result.why = self.obstacle(result.head[-1], f'{path}[{len(result.head) - 1}]')
            if not result.why:
                tail.insert(0, result.head.pop())
        result.views = [(tail + own, pack) for own, pack in result.views]
        result.known = takes_anything or self._gives_uint8(result.head)
        return result

    def rows(self, name: str, split: Split) -> list[Row]:
        """The table's lines for one pipeline."""
        rows, head = [], split.head
        for position, step in enumerate(head):
            if type_name(step).startswith('Load'):
                reason = 'it reads the files'
            elif self.crops([step]):
                reason = 'it crops from its cache file, without the network'
            elif not split.why and split.views[0][0]:
                reason = f'it comes before {_names(split.views[0][0][0])[0]}'
            elif position == len(head) - 1:
                reason = split.why.removeprefix(f'{type_name(step)} cannot move: ')
            else:
                reason = f'it comes before {type_name(head[-1])}'
            rows.append(Row(name, type_name(step), 'workers', reason))
        for number, (tail, _) in enumerate(split.views, 1):
            view = f'{name}, view {number}' if len(split.views) > 1 else name
            for step in tail or ['normalisation']:
                where = (
                    (TRAINING_PROCESS, self._why_hosted(step))
                    if self.is_hosted(step)
                    else ('device',)
                )
                rows += [Row(view, one, *where) for one in _names(step)]
        return rows

    def _why_hosted(self, step: Any) -> str:
        if type(step) is not HostStep:
            return 'it runs on one image at a time'
        uses_cuda = id(step.transforms[0]) in self._on_cuda
        return 'it uses CUDA' if uses_cuda else 'it has no twin, and follows a network'

    def crops(self, steps: Any) -> list:
        """The model-driven crops among ``steps``, and inside the configs among them."""
        return [step for step in nested_steps(steps) if _is_a(self.kind(step), ModelCrop)]

    def _check_pack(self, pack: Any) -> None:
        if self.kind(pack) not in PACKS:
            raise StaysStockError(f'it ends with {type_name(pack)}, not with PackInputs')
        arguments = _arguments(pack)
        if arguments.get('input_key', 'img') != 'img':
            raise StaysStockError(f'its input is {arguments["input_key"]!r}, not the image')
        keys, meta = set(arguments.get('algorithm_keys') or ()), set(arguments.get('meta_keys', ()))
        unwritten = _WORKER_ONLY_KEYS & (keys | meta)
        if unwritten:
            raise StaysStockError(f'it packs {min(unwritten)!r}, which only stock steps write')
        for handler in map(_arguments, (arguments.get('task_handlers') or {}).values()):
            meta.update(handler.get('algorithm_keys') or (), handler.get('meta_keys', ()))
        if not meta.isdisjoint(TARGET_KEYS):
            key = min(meta.intersection(TARGET_KEYS))
            raise StaysStockError(f'it packs {key!r} where it could not follow the image')

    def _gives_uint8(self, head: Sequence) -> bool:
        """False if that shows only at run time; raises if it surely does not."""
        pillow, known = False, any(self.kind(step) in _LOADS for step in head)
        for step in nested_steps(list(head)):
            kind, arguments = self.kind(step), _arguments(step)
            if kind is mmcv_stock.Normalize or (kind in _LOADS and arguments.get('to_float32')):
                raise StaysStockError(f'{type_name(step)} makes float images')
            if kind is stock.PILToNumpy and np.dtype(arguments.get('dtype') or 'u1') != np.uint8:
                raise StaysStockError(f'PILToNumpy makes {arguments["dtype"]} images')
            if kind in _LOADS and arguments.get('color_type', 'color') not in _UINT8_COLOURS:
                raise StaysStockError('its images may be 16-bit, or have an alpha channel')
            pillow = {stock.NumpyToPIL: True, stock.PILToNumpy: False}.get(kind, pillow)
            ours = kind in TWINS or kind in _KEEP_UINT8 or _is_a(kind, DeviceTransform)
            known &= ours or pillow
        if pillow:
            raise StaysStockError('it packs PIL images')
        return known


def _names(step: Any) -> list[str]:
    """That of a step, or those of the ordinary transforms that it stands for."""
    holds = isinstance(step, HostStep) or type_name(step) == RunInPreprocessor.__name__
    inner = _arguments(step)['transforms'] if holds else [step]
    return [
        type_name(one).rpartition(':')[2]
        for one in (inner if isinstance(inner, list | tuple) else [inner])
    ]


def _views(augmentation: Any) -> list[list]:
    if isinstance(augmentation, Mapping):
        return [list(view) for view in itertools.product(*augmentation['transforms'])]
    return [view.transforms for view in augmentation.subroutines]


def _arguments(step: Any) -> Mapping:
    return step if isinstance(step, Mapping) else getattr(step, '__dict__', {})


def _is_a(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
