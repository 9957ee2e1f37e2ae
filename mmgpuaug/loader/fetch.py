"""A worker's job: fetch the samples of a batch, and collate them into a slot of the ring."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch

from .. import log
from ..errors import UnlikeImagesError, UsageError, type_name
from ..kernels import Kernels
from ..lazy import Lazy, LazyImage, Run
from ..lazy.filling import keep_out
from ..lazy.record import AFTER_THE_STEPS, Record
from ..lazy.results import guarded
from ..lazy.run import DecodeFailed, NeedsTrainingProcess, host_kernels
from ..lazy.together import run_together
from ..plan import Key, Plan, Sources, global_seed
from ..plan.randomness import seed_globals
from . import sending
from .ahead import ReadAhead
from .batch import PackedBatch, SentSample
from .collating import Column, Packing, columns_of, gives_a_list, stacked_or_listed, unequal_sizes
from .datasets import fetches_batches, is_trusted, pipelines_of
from .head import Head
from .parcel import RECORDED_BATCHES, Effort, Parcel, Ticket
from .pipeline import SAMPLE_KEYS, Fetching, Paused, Pipeline, in_worker, paused_of
from .ring import RingFile, one_off_buffer

_HOST = torch.device('cpu')


def send_as_bytes(samples: list) -> Any:
    return sending.Pickled(sending.dumps(samples))


@dataclass
class Fetcher:
    """Stands for the dataset in torch's DataLoader, and takes a ticket for an index.

    Attributes:
        name, subject: That of its loader, and what messages call that.
        run: The settings with which each batch starts.
        device: That of the model. ``pinned`` says whether a buffer for it is to be pinned.
        record: The ``record`` of the preprocessor's kernels.
        send: Gives data samples the form in which they leave a worker; it has ``values()``.
        has_head: Whether their tensors travel in the batch's buffer instead. See ``head``.
    """

    # When a sample can pause, for the warning about one that could not.
    pauses_if: ClassVar[str] = (
        'the steps are in a Compose that ends in a stock pack step, and neither the dataset nor a '
        'collate_fn reads its result or edits its steps'
    )

    name: str
    subject: str
    dataset: Any
    collate: Callable[[list], Any]
    run: Run
    ring: RingFile | None = None
    device: torch.device = _HOST
    pinned: bool = False
    record: Callable[[Plan, Sources], Any] = Kernels.record
    send: Callable[[list], Any] = send_as_bytes
    has_head: bool = False
    trusted: bool = field(init=False)
    in_batches: bool = field(init=False)
    ahead: ReadAhead = field(init=False)

    def __post_init__(self) -> None:
        self.trusted, self.in_batches = is_trusted(self.dataset), fetches_batches(self.dataset)
        self.ahead = ReadAhead(self.dataset)

    def __getstate__(self) -> dict:
        return {**vars(self), 'run': replace(self.run, new_kernels=host_kernels)}

    def start_worker(self) -> None:
        """In a new worker, before any code of the user's can edit a step."""
        self.run = replace(self.run, new_kernels=host_kernels, hands_back=True)
        for pipeline in pipelines_of(self.dataset):
            if isinstance(pipeline, Pipeline) and pipeline.recipe is not None:
                pipeline.recipe.watch(pipeline.transforms)

    def new_run(self, ticket: Ticket, **changes: Any) -> Run:
        record = Record() if ticket.recorded else None
        fresh: dict[str, Any] = dict(
            needs=[], stand_ins=[], shared={}, tally=Counter(), warnings=set(), record=record
        )
        read = self.run.read
        kinds, finishes = read.device_kinds or ticket.device_kinds, read.finishes or ticket.finishes
        read = replace(read, use=Counter(), device_kinds=kinds, finishes=finishes)
        return replace(self.run, key=ticket.key, read=read, **fresh, **changes)

    def __getitem__(self, ticket: Ticket) -> tuple[Parcel, Any]:
        """The parcel, and what the collate function has made of all that is not in it."""
        run, start, cpu = self.new_run(ticket, defers=True), time.monotonic(), time.process_time()
        # Each sample seeds the generators, and in a worker nobody needs them back as they were.
        seeded = (
            contextlib.nullcontext()
            if in_worker()
            else global_seed(ticket.key.number('collate'), _HOST)
        )
        with self.ahead.batch(ticket, run), seeded, run.active():
            try:
                message = self._fetched(ticket, run)
                run.raise_swallowed()
                message[0].made_at = now = time.monotonic()
                message[0].effort = Effort(now - start, time.process_time() - cpu)
                return message
            except NeedsTrainingProcess as need:
                return Parcel(ticket, handed_back=str(need)), None
            except Exception:  # no parcel will carry the warnings, which may hold the cause
                for warning in sorted(filter(None, run.warnings)):
                    log.warn_once(f'{self.subject}: {warning}')
                raise
            finally:
                run.run_pipeline = None  # a cycle, which would keep the image cache after a run

    def samples(self, ticket: Ticket, run: Run, rows: Sequence[int], pausing: bool = True) -> list:
        """Those samples of the batch, each from its own seed. ``run`` must be active."""
        if self.in_batches:
            is_all = len(rows) == len(ticket.indices)
            indices = ticket.indices if is_all else [ticket.indices[row] for row in rows]
            together = partial(self.dataset.__getitems__, indices)
            return self._get(together, ticket.key, min(rows, default=0), run, pausing)
        get = self.dataset.__getitem__
        return [
            self._get(partial(get, ticket.indices[r]), ticket.key, r, run, pausing) for r in rows
        ]

    def stream(self, size: int, drop_last: bool) -> Iterator[tuple[Parcel, Any]]:
        """The batches of an iterable dataset. It has no index to fetch again or to seed by."""
        source, numbers, ended = iter(self.dataset), itertools.count(), False

        def take() -> tuple[Parcel, Any] | None:
            """It is no generator, since a pass may go on after an error."""
            nonlocal ended
            ticket = Ticket((), Key(), recorded=next(numbers) < RECORDED_BATCHES)
            run = self.new_run(ticket)
            run.run_pipeline = Fetching(run, trusted=False)
            with run.active():
                try:
                    # As in torch, the iterator gets no ``iter``, and no ``next`` after its end.
                    samples = [] if ended else list(map(next, [source] * size))
                    ended = len(samples) < size
                    if run.unfollowed:
                        raise _moves_targets(run)
                    if not samples or (drop_last and ended):
                        return None
                    message = self.parcel(samples, ticket, run)
                    run.raise_swallowed()
                    return message
                except NeedsTrainingProcess as need:
                    raise UsageError(f'{self.subject}: {need}. Set num_workers=0.') from None

        return iter(take, None)

    def parcel(self, samples: list, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        """Collate. Pixels go on waiting only for a collate function whose work we know."""
        parcel, known = Parcel.of(ticket, run), self.knows_collate
        if known and any(map(paused_of, samples)) and all(isinstance(s, dict) for s in samples):
            return self._suspend(samples, list(samples[0]), parcel, run), None
        if not known:
            self._resume_in_place(samples, ticket, run)
        try:
            found = columns_of(samples) if known and run.lazy else None
            if found is not None:
                return self._pack(*found, parcel, run), self._rest(samples)
        except UnlikeImagesError as reason:
            self._line(run, 1, 'the batch').why = str(reason)
        else:
            self._line(run, 1, f'the collate_fn {type_name(self.collate)}')
        if run.lazy and gives_a_list(self.collate) is False:
            return parcel, stacked_or_listed(samples, self.collate, run.warnings)
        return parcel, self.collate(samples)

    def resume(self, samples: list, ticket: Ticket, run: Run, first: int = 0) -> None:
        """In the training process, put finished samples in the places of the paused ones.

        Args:
            first: The row of the first of them in the ticket's batch.
        """
        paused = {row: one for row, one in enumerate(map(paused_of, samples)) if one is not None}
        tasks = [one.task(run)._replace(row=row) for row, one in paused.items()]
        unfollowed = len(run.unfollowed or ())
        ends = run_together(tasks, run, self.device)
        moved_once = len(run.unfollowed or ()) == unfollowed
        for row, end in zip(paused, ends, strict=True):
            if isinstance(end, dict) and not moved_once:
                samples[row] = self._in_place_of(_moves_targets(run), ticket, first + row)
            elif isinstance(end, dict):
                dict.update(samples[row], end)
                samples[row] = guarded(dict(dict.items(samples[row])))
            else:
                samples[row] = self._in_place_of(end, ticket, first + row)

    def _in_place_of(self, error: Exception | None, ticket: Ticket, row: int) -> Any:
        """A sample has raised, or was dropped, after its pause. Its dataset may deal with that."""
        if not ticket.has_indices:
            raise error or UsageError(
                'A step after a network has dropped a sample, and an iterable dataset cannot be '
                'asked for another. Drop samples before the first network.'
            )
        again = self.new_run(ticket._replace(recorded=False))
        with global_seed(0, _HOST), again.active():
            return self.samples(ticket, again, [row], pausing=False)[0]

    def columns(self, samples: list) -> list[Column]:
        """Those of the samples' images that would wait, if the collate function lets them."""
        found = columns_of(samples)
        return found[0] if found else []

    def paused(self, samples: list) -> list[Paused]:
        """What the samples wait for."""
        return list(filter(None, map(paused_of, samples)))

    def head_bytes(self, sample: Any) -> int:
        """What a sample's targets add to its batch's buffer."""
        packed = self.has_head and isinstance(sample, dict) and 'data_samples' in sample
        return Head([sample['data_samples']]).nbytes if packed and not paused_of(sample) else 0

    @property
    def knows_collate(self) -> bool:
        return gives_a_list(self.collate) is not None

    def _fetched(self, ticket: Ticket, run: Run) -> tuple[Parcel, Any]:
        rows = range(len(ticket.indices))
        samples, again = self.samples(ticket, run, rows), set[int]()
        while True:
            try:
                run.seed = None
                return self.parcel(samples, ticket, run)
            except DecodeFailed as failure:
                bad = [row for row in rows if failure.source in _roots(samples[row])]
                if not bad or not again.isdisjoint(bad):
                    raise failure.error from None
            again.update(bad)
            with _setting(run, defers=False):
                for row in bad:
                    (samples[row],) = self.samples(ticket, run, [row])

    def _get(self, get: Callable[[], Any], key: Key, row: int, run: Run, pausing: bool) -> Any:
        run.seed = seed = key.sample_seed(row)
        run.row = row
        run.run_pipeline = fetching = Fetching(run, pausing, self.trusted)
        if run.record is not None:
            self._line(run, 0, 'the dataset')
        seed_globals(seed)
        unfollowed = len(run.unfollowed or ())
        try:
            sample = get()
            if len(run.unfollowed or ()) == unfollowed:
                return sample
            changes = {}
        except DecodeFailed as failure:
            if not run.defers:
                raise failure.error from None
            changes = dict(defers=False)
        except Exception as error:
            if hasattr(error, 'bad_file'):  # the dataset got stock's error, and has let it pass
                raise error.bad_file from None
            if self.trusted or not (run.lazy and fetching.returned):
                raise
            # It may have met a lazy image in the dict that it gave its pipeline.
            changes = dict(lazy=False)
        with _setting(run, **changes):
            return self._get(get, key, row, run, pausing)

    def _line(self, run: Run, number: int, name: str) -> Any:
        run.line = (run.record or Record()).line(self.name, AFTER_THE_STEPS + number, name)
        return run.line

    def _resume_in_place(self, samples: list, ticket: Ticket, run: Run) -> None:
        """For a user's collate function. A worker cannot, and says so when that reads a sample."""
        if not run.hands_back and any(map(paused_of, samples)):
            self.resume(samples, ticket, replace(run, resumed=True))

    def _suspend(self, samples: list, keys: list, parcel: Parcel, run: Run) -> Parcel:
        """Send samples of which some have paused. Their batch will have these ``keys``."""
        paused = self.paused(samples)
        parcel.cold, parcel.on_host = any(p.cold for p in paused), all(p.on_host for p in paused)
        for one in paused:
            if one.cold and one.image is not None:
                keep_out(one.image)
        images: list[LazyImage] = []
        content, hashed = [], {id(p.image) for p in paused if p.hash_pixels}
        for sample in samples:  # each alone, so that the batch can be cut before they go on
            own: list[LazyImage] = []
            content.append(SentSample(sending.dumps(sample, own), len(own)))
            images += own
        read = replace(run.read, device_kinds=False) if parcel.on_host else run.read
        try:
            if images:
                column = Column(images, hashed=[id(image) in hashed for image in images])
                self._write(Packing([column], read), parcel)
        except UnlikeImagesError:
            content = [SentSample(sending.dumps(sample), 0) for sample in samples]
        parcel.shared = run.shared
        parcel.paused = content, keys
        return parcel

    def _pack(
        self, columns: list[Column], fields: list, tta: bool, parcel: Parcel, run: Run
    ) -> Parcel:
        packing, parcel.tta = Packing(columns, run.read), tta
        if self.has_head and in_worker() and not (tta or columns[0].remainders):
            head = Head(fields[0])
            parcel.samples = [head.samples]
            self._write(packing, parcel, head)
        else:
            parcel.samples = list(map(self.send, fields)) if in_worker() else fields
            self._write(packing, parcel)
        for batch in (batch for batch in parcel.batches if not batch.remainders):
            run.warnings.add(
                '' if batch.listed or batch.plan.views else unequal_sizes(batch.plan.sizes)
            )
            self._prepare_launches(batch, parcel)
        return parcel

    def _prepare_launches(self, batch: PackedBatch, parcel: Parcel) -> None:
        if in_worker() and parcel.sources is not None:
            batch.recording = self.record(batch.plan, parcel.sources)
        if batch.recording is not None:
            batch.plan.fold()

    def _write(self, packing: Packing, parcel: Parcel, head: Head | None = None) -> None:
        place, reading = parcel.ticket.place, packing.planned.reading
        device = self.device if self.pinned or reading is None else _HOST
        buffer, fits, start = None, False, head.nbytes if head else 0
        if reading is not None:
            size = start + reading.nbytes
            if self.ring and place and size <= place.size:
                buffer, fits = self.ring.buffer(place, size), True
            else:
                buffer = one_off_buffer(size, device)
        rest = None if buffer is None else lambda _: buffer[start:]
        parcel.batches = packing.packed(device, rest, bool(gives_a_list(self.collate)))
        sources = parcel.batches[0].sources
        if head is not None and buffer is not None:
            sources = head.write(buffer, sources)
        parcel.sources = sources.with_data(None) if fits else sources
        for batch in parcel.batches:
            batch.sources = None  # type: ignore[assignment]

    def _rest(self, samples: list[dict]) -> Any:
        if all(len(sample) == len(SAMPLE_KEYS) for sample in samples):
            return {}
        return self.collate([{k: one[k] for k in one if k not in SAMPLE_KEYS} for one in samples])


@contextlib.contextmanager
def _setting(run: Run, **changes: Any) -> Iterator[None]:
    before = {name: getattr(run, name) for name in changes}
    vars(run).update(changes)
    try:
        yield
    finally:
        vars(run).update(before)


def _moves_targets(run: Run) -> UsageError:
    return UsageError(
        f'A step of the pipeline {min(run.unfollowed or ())!r} moves targets that have followed '
        'the image already, and an iterable dataset cannot be asked for the sample again. Remove '
        'the step that scales or shifts them by scale_factor or ori_shape.'
    )


def _roots(value: Any) -> list:
    """The sources of the lazy images anywhere in a sample."""
    if isinstance(value, LazyImage):
        return value.roots()
    if isinstance(value, dict | list | tuple):
        members = dict.values(value) if isinstance(value, dict) else value
    elif isinstance(value, Lazy) or hasattr(value, 'image'):
        members = vars(value).values()  # type: ignore[assignment]
    else:
        return []
    return [root for member in members for root in _roots(member)]
