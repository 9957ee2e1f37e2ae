"""A worker's job where samples have any structure, and images may wait anywhere in them.

The collate function runs as written, on stand-ins. Those that it has not read then go into one
plan, and all else travels as in torch.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UnlikeImagesError, type_name
from ..files import BadFileError
from ..lazy import Run
from ..lazy.run import DecodeFailed
from ..lazy.together import run_together
from ..lazy.waiting import hand_out, made, make_kept, waiting_in
from ..loader.collating import Column, Packing
from ..loader.fetch import Fetcher
from ..loader.parcel import Parcel, Ticket
from ..loader.pipeline import Paused
from .datasets import opening_lazily
from .finishing import COLLATED, Collated, Rows
from .samples import output_of
from .stacking import collated, is_joined, listed, unlisted
from .steps import paused_in, taken_over
from .structure import leaves, mapped

_FETCHED_AGAIN = (
    'a batch was fetched again with real pixels, which is slow, since the dataset or the '
    'collate_fn could not use an image that waits: {}'
)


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
        """In a list of our own, since :meth:`parcel` empties it."""
        return listed(super().samples(ticket, run, rows, pausing))

    def stream(self, size: int, drop_last: bool) -> Iterator[tuple[Parcel, Any]]:
        batches = super().stream(size, drop_last)
        return iter(_adapted()(lambda: next(batches)), None)

    def columns(self, samples: list) -> list[Column]:
        planned = set(map(id, _planned(leaves(samples))))
        views = [
            [image for leaf in leaves(sample) if id(leaf) in planned for image in waiting_in(leaf)]
            for sample in samples
        ]
        images = [image for view in zip(*views, strict=False) for image in view]
        return [_column(images, len(samples))] if images else []

    def paused(self, samples: list) -> list[Paused]:
        can_pause = self.composes and not is_joined(samples)
        found = map(paused_in, leaves(samples) if can_pause else ())
        return list(dict.fromkeys(filter(None, found)))

    def parcel(self, samples: list, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        """It empties ``samples``, so that only the user's code can still hold a stand-in."""
        parcel = Parcel.of(ticket, run)
        if self.paused(samples):
            return self._suspend(samples, ['inputs'], parcel, run), None
        batch = self._batch(list(samples), parcel, run)
        samples.clear()
        if parcel.batches:  # the table tells of those, and not of an image that is kept besides
            run.line = None
        make_kept(run)
        return parcel, {COLLATED: Collated(batch)}

    def _batch(self, samples: list, parcel: Parcel, run: Run) -> Any:
        """What the collate function gives, with Rows for the images that go into the parcel."""
        count, line = len(samples), self._line(run, 1, f'the collate_fn {type_name(self.collate)}')
        if is_joined(samples):
            count = len(parcel.ticket.indices)
        line.calls += count - 1  # what it costs is told for an image
        with _adapted():
            batch = collated(self.collate, unlisted(samples))
        found = {id(leaf): leaf for leaf in leaves(batch)}
        try:
            rows = self._pack_waiting(list(found.values()), count, parcel, run)
        except UnlikeImagesError as reason:
            rows, line.why = {}, str(reason)
        return mapped(lambda leaf: rows.get(id(leaf)) or made(leaf), batch)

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
        for leaf in filter(waiting_in, leaves(samples)):
            hand_out(leaf, run)

    @_adapted()  # once for the whole batch, so that the blocks inside it have nothing to do
    def _fetched(self, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        """After a failure all the samples are fetched again: collating may have edited them."""
        rows, warning = range(len(ticket.indices)), ''
        try:
            return self._collated(self.samples(ticket, run, rows), ticket, run)
        except DecodeFailed:
            pass
        except Exception as error:  # some code, such as C's, may be unable to use a stand-in
            if not run.stand_ins:
                raise
            run.lazy, warning = False, _FETCHED_AGAIN.format(f'{type_name(error)}: {error}')
        run.defers = False
        with contextlib.suppress(BadFileError):  # it is the dataset that must meet this
            make_kept(run)
        message = self._collated(self.samples(ticket, run, rows), ticket, run)
        message[0].warnings.add(warning)
        return message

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
