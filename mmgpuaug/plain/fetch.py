"""A worker's job where samples have any structure, and images may wait anywhere in them.

The collate function runs as written, on stand-ins. Those that it has not read then go into one
plan, and all else travels as in torch.
"""

from __future__ import annotations

import contextlib
import io
import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import UnlikeImagesError, type_name
from ..lazy import Run
from ..lazy.run import DecodeFailed
from ..lazy.together import run_together
from ..lazy.waiting import STANDS_FOR, made
from ..loader.collating import Column, Packing
from ..loader.fetch import Fetcher
from ..loader.parcel import Parcel, Ticket
from ..loader.pipeline import Paused
from .datasets import opening_lazily
from .finishing import COLLATED, Collated, Rows
from .samples import output_of
from .stacking import collated, waiting_in
from .steps import paused_in, taken_over
from .structure import leaves, mapped

_HOLD_NO_IMAGE = (torch.Tensor, np.ndarray, np.generic, Image.Image)


@contextlib.contextmanager
def _adapted() -> Iterator[None]:
    with taken_over(), opening_lazily():
        yield


@dataclass(repr=False)
class PlainFetcher(Fetcher):
    """Its batches have a Collated, and a plan if any pixels wait.

    Attributes:
        composes: The dataset's Composes in which samples can pause.
    """

    pauses_if = (
        "the network is in a Compose that the dataset holds, whose last step is torchvision's and "
        'gives a tensor, and the dataset neither reads that tensor nor edits the steps'
    )

    composes: Sequence[Any] = ()

    def start_worker(self) -> None:
        super().start_worker()
        for compose in self.composes:
            compose.recipe.watch(compose.transforms)

    @property
    def knows_collate(self) -> bool:
        """Pixels can wait through any."""
        return True

    @_adapted()
    def samples(self, ticket: Ticket, run: Run, rows: Sequence[int], pausing: bool = True) -> list:
        return super().samples(ticket, run, rows, pausing)

    def stream(self, size: int, drop_last: bool) -> Iterator[tuple[Parcel, Any]]:
        batches = super().stream(size, drop_last)
        return iter(_adapted()(lambda: next(batches)), None)

    def columns(self, samples: list) -> list[Column]:
        views = [[one for one in leaves(sample) if waiting_in(one)] for sample in samples]
        by_view = [one for view in zip(*views, strict=False) for one in view]
        images = [image for one in _planned(by_view) for image in waiting_in(one)]
        return [_column(images, len(samples))] if images else []

    def paused(self, samples: list) -> list[Paused]:
        found = map(paused_in, leaves(samples) if self.composes else ())
        return list(dict.fromkeys(filter(None, found)))

    def parcel(self, samples: list, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        parcel = Parcel.of(ticket, run)
        if self.paused(samples):
            return self._suspend(samples, ['inputs'], parcel, run), None
        line = self._line(run, 1, f'the collate_fn {type_name(self.collate)}')
        line.calls += len(samples) - 1  # what it costs is told for an image
        with _adapted():
            batch = collated(self.collate, samples)
        found = {id(leaf): leaf for leaf in leaves(batch)}
        _make_hidden([leaf for leaf in found.values() if not isinstance(leaf, _HOLD_NO_IMAGE)])
        try:
            rows = self._pack_waiting(list(found.values()), len(samples), parcel, run)
        except UnlikeImagesError as reason:
            rows, line.why = {}, str(reason)
        batch = mapped(lambda leaf: rows.get(id(leaf)) or made(leaf), batch)
        return parcel, {COLLATED: Collated(batch)}

    @_adapted()
    def resume(self, samples: list, ticket: Ticket, run: Run, first: int = 0) -> None:
        paused = [(row, one) for row, s in enumerate(samples) for one in self.paused([s])]
        tasks = [one.task(run)._replace(row=row) for row, one in paused]
        ends = dict(zip(paused, run_together(tasks, run, self.device), strict=True))
        failed = {row: end for (row, _), end in ends.items() if not isinstance(end, dict)}
        outputs: dict = {one: output_of(end) for (r, one), end in ends.items() if r not in failed}
        samples[:] = mapped(lambda leaf: outputs.get(paused_in(leaf), leaf), samples)
        for row, error in failed.items():
            samples[row] = self._in_place_of(error, ticket, first + row)

    @_adapted()  # once for the whole batch, so that the blocks inside it have nothing to do
    def _fetched(self, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        """After a bad file all the samples are fetched again: collating may have edited them."""
        rows = range(len(ticket.indices))
        with contextlib.suppress(DecodeFailed):
            return self._collated(self.samples(ticket, run, rows), ticket, run)
        run.defers = False
        return self._collated(self.samples(ticket, run, rows), ticket, run)

    def _collated(self, samples: list, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        run.seed = None
        return self.parcel(samples, ticket, run)

    def _pack_waiting(self, found: list, count: int, parcel: Parcel, run: Run) -> dict[int, Rows]:
        """Plan the tensors that wait, and read their sources. Gives their rows, by their ids."""
        rows, images = {}, list[Any]()
        for leaf in _planned(found):
            rows[id(leaf)] = Rows(len(images), leaf)
            images += waiting_in(leaf)
        if images:
            self._write(Packing([_column(images, count)], run.read), parcel)
            self._prepare_launches(parcel.batches[0], parcel)
        return rows


def _planned(found: list) -> list:
    """Those waiting tensors that go into the plan.

    A plan has one kind of pixel. Of several, such as photographs and grey masks, the kind that has
    the most bytes is taken.
    """
    kinds: dict[tuple, list] = {}
    for leaf in found:
        for image in waiting_in(leaf)[:1]:
            kinds.setdefault((image.roots()[0].pixel, image.pixel), []).append(leaf)

    def size(alike: list) -> int:
        images = (image for leaf in alike for image in waiting_in(leaf))
        return sum(math.prod(image.size) * image.pixel.nbytes for image in images)

    return max(kinds.values(), key=size) if len(kinds) > 1 else next(iter(kinds.values()), [])


def _column(images: list, count: int) -> Column:
    """Several images for each of ``count`` samples are taken for views, which share a source."""
    views, odd = divmod(len(images), count)
    return Column(images, views if views > 1 and not odd else 0)


def _make_hidden(objects: list) -> None:
    """Make the stand-ins inside objects of the user's own classes, which only pickle can find.

    torch pickles a batch on another thread, where a bad file would leave the loader waiting for
    ever.
    """
    finder = _Finder(io.BytesIO())
    finder.found = []
    for one in objects:
        with contextlib.suppress(Exception):  # with no workers, a batch need not be picklable
            finder.dump(one)
    for stand_in in finder.found:
        made(stand_in)


class _Finder(pickle.Pickler):
    found: list

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in STANDS_FOR:
            self.found.append(value)
        return 0 if isinstance(value, _HOLD_NO_IMAGE) else None
