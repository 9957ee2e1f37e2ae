"""A worker's job: load the samples of a batch, plan it, and decode it into a slot of the ring."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from mmengine.dataset import pseudo_collate
from mmengine.structures import BaseDataElement

from ..errors import StaysStockError
from ..files import BadFileError, Layout, LoadOptions
from ..files.loader import nothing_to_load
from ..files.packing import mixed_kinds
from ..kernels import Execution, Kernels, host_buffer, select_kernels
from ..structures import Key, Plan, Sources, global_seed
from ..targets import metainfo
from ..transforms import Track
from .batch import PackedBatch
from .columns import from_columns, set_columns, to_columns
from .host import HostRun, NotCachedError, rows_after, rows_of
from .image_cache import CacheRoom
from .pack import RawImage, tracks_of
from .pipeline import Deferral, is_trusted, pipelines_of
from .planning import Planned, View, plan_batch
from .reading import ReadOptions
from .ring import Place, Ring, RingFile, one_off_buffer
from .route import WatchedRoute
from .upload import stage

_OWN_KEYS = ('inputs', 'data_samples')
_MOST_ROUNDS = 100  # of replacing the rows of one batch that cannot be decoded
_HOST = torch.device('cpu')


class Ticket(NamedTuple):
    """The order for one batch."""

    indices: Sequence[Any]
    key: Key
    place: Place | None = None


@dataclass
class Parcel:
    """What a worker sends back for a ticket.

    Attributes:
        sources: Their buffer is None if it is the ticket's slot.
        listed: Whether the collate function leaves tensors in a list.
        cold: Whether it waits for boxes that later epochs will know.
        cache_use: The ``images`` that could have come from the image cache, and the ``hits``.
        notes: For the log, which steps have run in the worker after all, and why.
        obstacle: If the batch was made as stock makes it, why. The parcel is then empty.
    """

    key: Key
    place: Place | None
    sources: Sources | None = None
    views: list[View] = field(default_factory=list)
    tta: bool = False
    listed: bool = False
    cold: bool = False
    cache_use: Mapping[str, int] = field(default_factory=dict)
    notes: Collection[str] = ()
    obstacle: str = ''

    def pin_memory(self) -> Parcel:
        if self.sources is not None and self.sources.data is not None:
            self.sources = self.sources.with_data(self.sources.data.pin_memory())
        return self

    def open(self, ring: Ring | None, room: CacheRoom | None = None) -> dict[str, Any]:
        """In the training process, the batch's ``inputs`` and ``data_samples``."""
        sources = self.sources
        size = 0 if sources is None else int(sources.starts[-1])
        slot = ring.receive(self.place, size, not self.cold) if ring else None
        if sources is None:
            return {}
        if slot is not None:
            sources = sources.with_data(slot.view(size), slot)
        samples = [from_columns(view.samples) for view in self.views]
        inputs = [
            PackedBatch(sources, view.tracks, view.plan, self.key, view.recording, self.listed)
            for view in self.views
        ]
        for batch, own in zip(inputs, samples, strict=True):
            batch.room = room
            batch.mark_targets(own)
        return dict(
            zip(_OWN_KEYS, (v if self.tta else v[0] for v in (inputs, samples)), strict=True)
        )


@dataclass
class Fetcher:
    """Stands for the dataset in torch's DataLoader, and takes a ticket for an index.

    Attributes:
        name: That of its loader.
        tokens: For each tail with a barrier, the token under which the training process keeps it.
        pin_for: The device of the batch, if one that is made in the training process is to be
            pinned.
        record: The ``record`` of the preprocessor's kernels.
        obstacle: If its owner sets it, all batches are made as stock makes them, for this reason.
    """

    name: str
    dataset: Any
    collate: Callable[[list], Any]
    load: LoadOptions
    read: ReadOptions
    tokens: Mapping[str, str] = field(default_factory=dict)
    ring: RingFile | None = None
    pin_for: torch.device = _HOST
    record: Callable[[Plan, Sources], Any] = Kernels.record
    obstacle: str = ''
    _first_routes: dict[str, WatchedRoute] | None = field(default=None, init=False)
    _routes: dict[str, WatchedRoute] = field(default_factory=dict, init=False)
    _notes: set[str] = field(default_factory=set, init=False)
    _undecoded: list[tuple[str, str]] = field(default_factory=list, init=False)

    def __getitem__(self, ticket: Ticket) -> tuple[Parcel, Any]:
        """The parcel, and the collated keys of the samples that are not in it."""
        # Steps that run here draw from the global generators, which must not depend on the worker.
        seed = ticket.key.number('workers')
        # An obstacle holds for one ticket: which tickets come next depends on the worker count.
        obstacle = self.obstacle
        if not obstacle:
            try:
                self._routes = dict(self._kept_routes())
                with global_seed(seed, _HOST):
                    return self._planned(ticket)
            except StaysStockError as reason:
                obstacle = str(reason)
        with global_seed(seed, _HOST):
            batch = self.collate(self.whole(ticket.indices, obstacle))
        return Parcel(ticket.key, ticket.place, obstacle=obstacle), batch

    def _kept_routes(self) -> dict[str, WatchedRoute]:
        """The training process has its own copy of these tails, and sees no edit made here."""
        if self.tokens and self._first_routes is None:
            kept = [one for one in pipelines_of(self.dataset) if getattr(one, 'kept', None)]
            trusted = is_trusted(self.dataset)
            self._first_routes = {one.name: WatchedRoute(one, self.tokens, trusted) for one in kept}
        return self._first_routes or {}

    def whole(self, indices: Sequence[Any], obstacle: str = '') -> list:
        """The samples as stock makes them, once there is an obstacle."""
        with Deferral({}, obstacle or self.obstacle).active():
            return self._get(indices)

    def deferred(self, indices: Sequence[Any]) -> list[dict]:
        """The samples, with their tails undone. Raises StaysStockError if that cannot be."""
        together = getattr(self.dataset, '__getitems__', None)
        samples = []
        with Deferral(self.tokens, '', self._routes, is_trusted(self.dataset)).active() as deferral:
            for group in [indices] if together else ([index] for index in indices):
                deferral.given.clear()
                try:
                    found = self._get(group)
                except Exception as error:
                    if not deferral.given:  # it would have failed in stock too
                        raise
                    cause = str(error).partition('\n')[0][:200]
                    raise StaysStockError(
                        deferral.obstacle
                        or f"the dataset works on its pipeline's result ({type(error).__name__}: "
                        f'{cause})'
                    ) from error
                if deferral.obstacle:
                    raise StaysStockError(deferral.obstacle)
                if len(found) != len(deferral.given) or not all(map(_holds, found, deferral.given)):
                    raise StaysStockError("the dataset does not return its pipeline's one result")
                samples += found
            deferral.finish()
        self._notes |= deferral.notes
        return samples

    def plan(self, samples: list[dict], key: Key, read: ReadOptions, caching: bool) -> Planned:
        """Plan :meth:`deferred` samples as a batch."""
        tta = isinstance(samples[0]['inputs'], list)
        images, fields = (_by_view(samples, name, tta) for name in _OWN_KEYS)
        mixed = images[0][0].steps is not None and mixed_kinds([one.loaded for one in images[0]])
        if mixed:
            raise StaysStockError(f'it has unlike images in one batch: {mixed}')
        return plan_batch(images, fields, key, read, caching)

    def _get(self, indices: Sequence[Any]) -> list:
        together = getattr(self.dataset, '__getitems__', None)
        return together(indices) if together else [self.dataset[index] for index in indices]

    def _planned(self, ticket: Ticket) -> tuple[Parcel, Any]:
        samples, self._undecoded = self.deferred(ticket.indices), []
        for attempt in range(_MOST_ROUNDS):
            use: Counter[str] = Counter()
            ahead, rejected = self._past_host_steps(samples, ticket.key, use)
            if ahead is not samples and not isinstance(ahead[0]['inputs'], RawImage):  # finished
                return Parcel(ticket.key, ticket.place), self._collated(ahead)
            if not rejected:
                caching = self.read.cache is not None and ahead is samples
                views, reading, cold, cached, _ = self.plan(ahead, ticket.key, self.read, caching)
                here = self.read.finishes and views[0].plan.views
                buffer = host_buffer(reading.nbytes) if here else None
                sources, rejected = self._write(reading, ticket.place, buffer)
            if not rejected:
                break
            others = ticket.key.generator('replacements', attempt)
            indices = others.integers(len(self.dataset), size=len(rejected)).tolist()
            for row, sample in zip(rejected, self.deferred(indices), strict=True):
                samples[row] = sample
        else:
            raise nothing_to_load(self._undecoded)
        for view in views:
            if any(track.steps is not None for track in view.tracks):
                set_columns(view.samples, {}, metainfo(view.plan, sources))
        views[0].plan.tally.update(seen=use.pop('seen', 0), empty=use.pop('empty', 0))
        if here:  # its device has no quick kernels, and the ring holds one image for each sample
            batch = self.collate(
                [{k: v for k, v in one.items() if k != 'inputs'} for one in samples]
            )
            inputs = list(PackedBatch(sources, views[0].tracks, views[0].plan))
            return Parcel(ticket.key, ticket.place), {'inputs': inputs, **batch}
        if _in_worker():
            views = [self._for_sending(view, sources) for view in views]
        rest = [{k: v for k, v in sample.items() if k not in _OWN_KEYS} for sample in samples]
        tta, listed = isinstance(samples[0]['inputs'], list), isinstance(self.collate([0]), list)
        use.update(hits=reading.hits, images=int((cached >= 0).sum()))
        parcel = Parcel(ticket.key, ticket.place, sources, views, tta, listed, cold, use)
        parcel.notes, self._notes = self._notes, set()
        return parcel, self.collate(rest) if rest[0] else {}

    def _past_host_steps(self, samples: list[dict], key: Key, use: Counter) -> tuple[list, list]:
        """Take the batch through its ordinary transforms here, if none needs the training process.

        That is so if they are portable and no network before them has to run, or if their results
        are cached. Also returns the rows that could not be decoded.
        """
        images, fields = ([sample[name] for sample in samples] for name in _OWN_KEYS)
        if isinstance(images[0], list) or not all(image.steps for image in images):
            return samples, []
        tracks = tracks_of(images)
        if not all(map(_ends_with_twins, tracks)):
            return samples, []
        run = HostRun(key, _HOST, CacheRoom(cache=self.read.cache), in_worker=True)
        hostings = [track.steps[n]._hosting for track in tracks for n in track.host_steps]
        try:
            if hostings[0].cache_token and self.read.cache is not None:
                rows = rows_of(images)
            elif all(one.portable for one in hostings) and self.read.resamples and _in_worker():
                caching = self.read.cache is not None
                (view,), reading, _, cached, _ = self.plan(samples, key, self.read, caching)
                if any(track.done != track.host_steps.start for track in view.tracks):
                    return samples, []
                sources, rejected = self._write(reading, None, host_buffer(reading.nbytes))
                if rejected:
                    return samples, rejected
                sources, tracks = stage(sources, _HOST), view.tracks
                execution = Execution(
                    select_kernels('cpu', _HOST), sources.images, 0, sources.shortcut
                )
                rows = rows_after(view.plan, execution, sources)
                set_columns(fields, {}, metainfo(view.plan, sources))
                use.update(view.plan.tally, hits=reading.hits, images=int((cached >= 0).sum()))
            else:
                return samples, []
            outputs = run.run(tracks, rows, fields)
        except NotCachedError:
            return samples, []
        use.update(hits=run.hits, images=run.lookups)
        return [{**one, 'inputs': new} for one, new in zip(samples, outputs, strict=True)], []

    def _collated(self, samples: list[dict]) -> Any:
        alike = len({getattr(sample['inputs'], 'shape', None) for sample in samples}) == 1
        return (self.collate if alike else pseudo_collate)(samples)

    def _for_sending(self, view: View, sources: Sources) -> View:
        """Do here all that the training process need not do."""
        whole = all(t.steps is not None and t.done == len(t.steps) for t in view.tracks)
        recording = self.record(view.plan, sources) if whole else None
        if recording is not None:
            view.plan.fold()
        return view._replace(samples=to_columns(view.samples), recording=recording)

    def _write(
        self, layout: Layout, place: Place | None, buffer: Any = None
    ) -> tuple[Sources, list[int]]:
        """The batch's buffer, and the rows that could not be decoded and may be replaced."""
        rejected = []

        def reject(row: int, error: BadFileError) -> None:
            if not layout.samples[row].image.skippable:  # type: ignore[union-attr]
                raise error
            self.load.count_skipped(error)
            self._undecoded.append((error.path, error.problem))
            rejected.append(row)

        if buffer is not None:
            return layout.write(buffer, reject), rejected
        if self.ring is None or place is None or layout.nbytes > place.size:
            return layout.write(one_off_buffer(layout.nbytes, self.pin_for), reject), rejected
        sources = layout.write(self.ring.buffer(place, layout.nbytes), reject)
        return sources.with_data(None), rejected


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _ends_with_twins(track: Track) -> bool:
    """Whether it has ordinary transforms, and no barrier after the first run of them."""
    hosted = track.host_steps
    return bool(hosted) and not any(step.is_barrier() for step in track.steps[hosted.stop :])


def _holds(sample: Any, inputs: Any) -> bool:
    """Whether ``sample`` is still a dict of these ``inputs`` and their data samples."""
    if not isinstance(sample, dict) or type(sample.get('inputs')) is not type(inputs):
        return False
    fields = sample.get('data_samples')
    if isinstance(inputs, list):
        return (
            sample['inputs'] == inputs and isinstance(fields, list) and len(fields) == len(inputs)
        )
    return sample['inputs'] is inputs and isinstance(fields, BaseDataElement)


def _by_view(samples: list[dict], key: str, tta: bool) -> list[list]:
    column = [sample[key] for sample in samples]
    return list(map(list, zip(*column, strict=True))) if tta else [column]
