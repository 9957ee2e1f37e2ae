"""Finds the steps at the end of an mmseg or mmdet pipeline that can take a traced image."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import StaysStockError
from ..feed.split import Row
from ..feed.steps import type_name
from .twins import HOLDERS, PIXEL_FREE, SLICING, TRACING_TWINS, Packing, Twin

# For each library, the module that has its twins. Only that imports the library.
MODULES = {'mmseg': f'{__package__}.seg', 'mmdet': f'{__package__}.det'}


def load_twins(kind: Any) -> Any:
    """If a class is mmseg's or mmdet's, import and return our module for that library."""
    name = MODULES.get(str(getattr(kind, '__module__', '')).partition('.')[0])
    return name and importlib.import_module(name)


class Unbuilt(NamedTuple):
    """Stands for a config's step that need not be built to be judged."""

    kind: Any
    name: str


def _kind(step: Any) -> Any:
    kind = step.kind if isinstance(step, Unbuilt) else type(step)
    load_twins(kind)
    return kind


def is_known(kind: Any) -> bool:
    """Whether a step of this class may take a traced image."""
    return any(kind in table for table in (TRACING_TWINS, HOLDERS, SLICING, PIXEL_FREE))


def name_of(step: Any) -> str:
    return step.name if isinstance(step, Unbuilt) else type_name(step)


def inside(step: Any) -> list[Any]:
    """The steps that a holder calls."""
    held = getattr(step, HOLDERS[type(step)]) if type(step) in HOLDERS else []
    return list(held) if isinstance(held, list | tuple) else [held]


def obstacle(step: Any, nested: bool = False) -> str:
    """Why it cannot take a traced image, if so. Those that can become their twins."""
    kind = _kind(step)
    if kind in TRACING_TWINS and not isinstance(step, Unbuilt):
        step.__class__ = TRACING_TWINS[kind]
    if type(step) in TRACING_TWINS.values():
        if nested and step.changes_type:
            return 'only some images of a batch would become float32'
        return step.obstacle() or ''
    if kind in HOLDERS and not isinstance(step, Unbuilt):
        found = ((one, obstacle(one, nested=True)) for one in inside(step))
        return next((f'in its {name_of(one)}, {why}' for one, why in found if why), '')
    return '' if kind in SLICING or kind in PIXEL_FREE else 'it has no device twin'


class TracedSplit(NamedTuple):
    """A pipeline as ``head``, which makes pixels at once, and ``tail``, which only notes them.

    Attributes:
        why: Why the head's last step is not in the tail.
    """

    head: list
    tail: list
    why: str
    lifted: tuple = ()

    @classmethod
    def of(cls, steps: Sequence[Any], following: Sequence[Any] = ()) -> TracedSplit:
        """Raises StaysStockError if nothing can move.

        Args:
            following: The steps of a dataset round this pipeline's. The tail has them all.
        """
        steps = [*steps, *following]
        if not steps:
            raise StaysStockError('it is empty')
        start, why = len(steps), ''
        while start and not (why := obstacle(steps[start - 1])):
            start -= 1
        if start > len(steps) - max(len(following), 1) and (
            start < len(steps) or isinstance(steps[-1], Twin)
        ):
            raise StaysStockError(f'{name_of(steps[start - 1])} cannot move: {why}')
        if not isinstance(steps[-1], Packing) or start == len(steps):
            last = name_of(steps[-1])
            raise StaysStockError(f'it ends with {last}, not with PackSegInputs or PackDetInputs')
        return cls(steps[:start], steps[start:], why)

    def rows(self, name: str) -> list[Row]:
        """The table's lines for it."""
        rows = []
        for position, step in enumerate(self.head, 1):
            why = (
                self.why
                if position == len(self.head)
                else f'it comes before {name_of(self.head[-1])}'
            )
            why = 'it reads the files' if name_of(step).startswith('Load') else why
            rows.append(Row(name, name_of(step), 'workers', why))
        for step in self.tail[:-1]:
            free = _kind(step) in PIXEL_FREE or getattr(step, 'is_pixel_free', False)
            rows.append(
                Row(
                    name,
                    name_of(step),
                    *(('workers', 'it needs no pixels') if free else ('device',)),
                )
            )
        return (
            rows
            if any(row.runs == 'device' for row in rows)
            else [*rows, Row(name, 'normalisation', 'device')]
        )
