"""Turns the traced images of a batch into one Plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import StaysStockError
from ..files import Layout, Loaded
from ..files.packing import mixed_kinds
from ..kernels import Execution, host_buffer, select_kernels
from ..structures import Key, Paste, Pick, Pixel, Plan, Stage, Tint
from ..structures.geometry import MOST_PIECES
from .traced import Canvas, Source, Tinted, Traced


class Graph(NamedTuple):
    """A Plan that starts with ``sources``, each once, and ends with a row for each traced image."""

    sources: list[Source]
    plan: Plan

    @classmethod
    def of(cls, images: Sequence[Traced]) -> Graph:
        """Raises StaysStockError if they cannot share their stages."""
        bases = [image.base for image in images]
        if all(isinstance(base, Source) for base in bases):
            sources, plan, before = _from_sources(bases)  # type: ignore[arg-type]
        elif all(isinstance(base, Tinted) for base in bases):
            sources, inner = cls.of([base.image for base in bases])  # type: ignore[union-attr]
            tint = Tint(*map(np.array, zip(*(base.amounts for base in bases), strict=True)))  # type: ignore[union-attr]
            plan, before = Plan(inner.sizes, Pixel('float32'), Key()), [*inner.stages, tint]
        elif not any(isinstance(base, Tinted) for base in bases):
            sources, plan, before = _from_canvases(bases)  # type: ignore[arg-type]
        else:
            raise StaysStockError('only some images of a batch become float32')
        alike: dict[tuple, list[int]] = {}
        for row, image in enumerate(images):
            alike.setdefault(tuple(map(_form, image.notes)), []).append(row)
        for index, form in plan.branches((np.array(rows), form) for form, rows in alike.items()):
            for number, (method, *choices) in enumerate(form):
                columns = zip(*(images[row].notes[number][1] for row in index), strict=True)
                method(plan, index, *map(_for_all, choices, columns))
        plan.stages[:0] = before
        del plan.planning
        return cls(sources, plan)

    @property
    def loaded(self) -> list[Loaded]:
        return [source.loaded for source in self.sources]


def _form(note: tuple) -> tuple:
    """What the notes that are planned together share: the method, and any filter or border."""
    method, arguments = note
    return method, *(one if isinstance(one, Enum) else None for one in arguments)


def _for_all(choice: Enum | None, values: tuple) -> Any:
    return np.array(values) if choice is None else choice


def _from_sources(bases: list[Source]) -> tuple[list[Source], Plan, list[Stage]]:
    rows = {source: row for row, source in enumerate(dict.fromkeys(bases))}
    if mixed := mixed_kinds([source.loaded for source in rows]):
        raise StaysStockError(f'it has unlike images in one batch: {mixed}')
    plan = Plan.of(Layout([source.loaded for source in bases]).facts(), Key())
    picks = [Pick(np.array([rows[source] for source in bases]))] * (len(rows) < len(bases))
    return list(rows), plan, list(picks)


def _from_canvases(bases: list[Source | Canvas]) -> tuple[list[Source], Plan, list[Stage]]:
    """A source among them is pasted onto a canvas of its own size."""
    n, images = len(bases), list[Traced]()
    op = Paste(
        np.zeros((n, 2), dtype=np.int64),
        Pixel().fills(n),
        np.full((n, MOST_PIECES), -1),
        np.zeros((n, MOST_PIECES, 2), dtype=np.int64),
    )
    for row, base in enumerate(bases):
        if isinstance(base, Source):
            whole = replace(Traced.of(base.loaded.image), base=base)
            base = Canvas([(whole, 0, 0)], 0, whole.size)
        op.size[row], op.fill[row, :3] = base.size, base.fill
        for number, (image, top, left) in enumerate(base.pieces):
            op.pieces[row, number], op.corners[row, number] = len(images), (top, left)
            images.append(image)
    sources, inner = Graph.of(images)
    if inner.pixel != Pixel():
        raise StaysStockError(f'it has {inner.pixel} beside pasted ones in one batch')
    plan = Plan(op.size, Pixel(), Key())
    plan.is_deep = True
    return sources, plan, [*inner.stages, op]


def rendered(image: Traced | np.ndarray) -> np.ndarray:
    """The array that stock would have by now, made here."""
    if not isinstance(image, Traced):
        return image
    graph = Graph.of([image])
    layout = Layout(graph.loaded)
    sources = layout.write(host_buffer(layout.nbytes))
    execution = Execution(select_kernels('cpu', torch.device('cpu')), sources.images)
    return execution.follow(graph.plan).result().arrays()[0].reshape(image.shape).copy()
