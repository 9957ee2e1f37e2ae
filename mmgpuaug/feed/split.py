"""Splits a pipeline into the steps that stay in the workers and the tail that moves."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from .. import log
from ..errors import StaysStockError
from ..files import LoadImageFromFile
from ..networks import HostStep, ModelCrop, RunInPreprocessor, steps_in
from ..structures import Pixel
from ..targets import TARGET_KEYS
from ..transforms import TWINS, DeviceTransform, Hosting, as_twin
from ..transforms.fitting import OUT_OF_FORM, out_of_form
from ..transforms.views import MASK_GENERATORS
from .cuda_use import users_steps
from .pack import PackRawInputs
from .steps import nested_steps, type_name
from .tail import has_network

PACKS = (stock.PackInputs, stock.PackMultiTaskInputs, PackRawInputs)
TRAINING_PROCESS = 'training process'
_LOADS = (mmcv_stock.LoadImageFromFile, LoadImageFromFile)
_KEEP_UINT8 = (*_LOADS, mmcv_stock.LoadAnnotations, mmcv_stock.RandomResize, *MASK_GENERATORS)
_MAY_GIVE_VIEWS = (stock.MultiView, stock.processing.RandomResizedCropAndInterpolationWithTwoPic)
_HOLDERS = (mmcv_stock.Compose, mmcv_stock.RandomApply, mmcv_stock.RandomChoice)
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
        lifted: The mask generators from among the tail. They run right after the head.
        why: Why the head's last step could not move.
        known: Whether the head surely gives an array of the kind that the load step made.
    """

    head: list
    views: list[tuple[list, Any]] = field(default_factory=list)
    why: str = ''
    lifted: list = field(default_factory=list)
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

    def built(self, step: Any) -> DeviceTransform:
        """The device step for one that can move."""
        return step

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
        first = next((n for n, s in enumerate(body) if not raw and self.is_network(s)), len(body))
        moved: dict[int, Any] = {}  # by position
        for position, step in enumerate(body[first:], first):
            if not self._is_mask_generator(step) or any(map(self.is_hosted, moved.values())):
                obstacle = self.obstacle(step, f'{path}[{position}]')
                moved[position] = self.hosted(step) if obstacle else step
        # An ordinary transform takes whatever the steps before it give, so they stay as they are.
        takes_anything, start = first in moved and self.is_hosted(moved[first]), first
        while start and not (result.why or raw or takes_anything):
            if not self._is_mask_generator(body[start - 1]):
                result.why = self.obstacle(body[start - 1], f'{path}[{start - 1}]')
                moved.update({} if result.why else {start - 1: body[start - 1]})
            start -= not result.why
        for position in self._out_of_form(moved, result):
            if position > first:
                moved[position] = self.hosted(body[position])
            else:
                start, cause = position + 1, result.why
                result.why = cause or f'{type_name(body[position])} cannot move: {OUT_OF_FORM}'
        tail = [moved[position] for position in sorted(moved) if position >= start]
        result.head = body[:start]
        result.lifted = [step for n, step in enumerate(body[start:], start) if n not in moved]
        result.views = [(tail + own, pack) for own, pack in result.views]
        result.known = takes_anything or self._gives_array(result)
        return result

    def _is_mask_generator(self, step: Any) -> bool:
        """Whether it is one, or a container of nothing else."""
        if isinstance(step, Mapping):
            kinds = list(map(self.kind, nested_steps(step)))
        else:
            kinds = list(map(type, steps_in([step])))
        holders = (*_HOLDERS, *map(TWINS.get, _HOLDERS))
        own = [kind for kind in kinds if kind not in holders]
        return bool(own) and all(kind in MASK_GENERATORS for kind in own)

    def _out_of_form(self, moved: Mapping[int, Any], split: Split) -> list[int]:
        """The positions of those that cannot be planned where they stand."""
        places = sorted(moved)
        tail, wrong = [self.built(moved[place]) for place in places], set[int]()
        for own, _ in split.views:
            found = out_of_form([*tail, *map(self.built, own)], may_end_in_views=not split.tta)
            if found and found[-1] >= len(tail):
                raise StaysStockError(f'in its test-time augmentation, {OUT_OF_FORM}')
            wrong.update(found)
        return [places[number] for number in sorted(wrong)]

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
        rows += [Row(name, type_name(s), 'workers', 'it needs no pixels') for s in split.lifted]
        deep = any(map(self.may_load_deep, head))
        for number, (tail, _) in enumerate(split.views, 1):
            view = f'{name}, view {number}' if len(split.views) > 1 else name
            for step in tail or ['normalisation']:
                where = ['device']
                if self.is_hosted(step):
                    where = [TRAINING_PROCESS, self._why_hosted(step)]
                elif deep and tail and self.needs_8_bits(step):
                    where.append('for 8-bit grey or colour; for other images it stays as in stock')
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

    def _gives_array(self, split: Split) -> bool:
        """Whether its head surely does. Raises if that surely gives no array."""
        head = split.head
        if head and self.kind(head[-1]) in (stock.MultiView, TWINS[stock.MultiView]):
            raise StaysStockError(split.why or 'its MultiView comes before a PackRawInputs')
        pillow, known = False, any(self.kind(step) in _LOADS for step in head)
        for step in nested_steps(list(head)):
            kind, arguments = self.kind(step), _arguments(step)
            stock_kind = next((key for key, twin in TWINS.items() if twin is kind), kind)
            pillow = {stock.NumpyToPIL: True, stock.PILToNumpy: False}.get(stock_kind, pillow)
            ours = kind in TWINS or kind in _KEEP_UINT8 or _is_a(kind, DeviceTransform)
            changes = stock_kind in _MAY_GIVE_VIEWS or arguments.get('dtype') is not None
            known &= (ours or pillow) and not changes
        if pillow:
            raise StaysStockError('it packs PIL images')
        return known

    def needs_8_bits(self, step: Any) -> bool:
        return self.built(step)._pixel_after(Pixel('float32'), True) is None

    def may_load_deep(self, step: Any) -> bool:
        arguments = _arguments(step)
        unusual = arguments.get('color_type', 'color') not in _UINT8_COLOURS
        return self.kind(step) in _LOADS and bool(unusual or arguments.get('to_float32'))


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
