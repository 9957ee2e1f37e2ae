"""Opens a parcel in the training process, and takes in what its worker has found."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from .. import log
from ..lazy import LazyList, Run
from ..lazy.record import Record
from ..lazy.run import host_kernels
from ..plan import Key, Sources
from . import sending
from .batch import Batch, PackedBatch, Suspended, SuspendedPart
from .fetch import Fetcher
from .head import PackedSamples
from .parcel import Effort, Parcel, Ticket
from .pipeline import SAMPLE_KEYS
from .ring import Ring
from .routing import Routing

_EFFORTS_KEPT = 64


@dataclass
class Warnings:
    """Logs the first warning of each kind. Those of a kind agree up to a colon or a comma."""

    subject: str
    first: dict[str, str] = field(default_factory=dict)

    def warn(self, warning: str) -> None:
        kind = warning.partition(':')[0].partition(',')[0]
        if kind not in self.first:
            self.first[kind] = warning
            log.warn(f'{self.subject}: {warning}')


@dataclass
class Findings:
    """What a loader has learnt from its batches.

    Attributes:
        record: That of the first batches of its last pass.
        tally: The counts of the steps, since they were last reported.
        efforts: What its latest batches took their workers.
    """

    warnings: Warnings
    cache_use: Counter[str]
    record: Record = field(default_factory=Record)
    tally: Counter[str] = field(default_factory=Counter)
    efforts: deque[tuple[Key, Effort]] = field(default_factory=lambda: deque(maxlen=_EFFORTS_KEPT))

    def take_in(self, found: Parcel | Run, cache_use: Counter[str]) -> None:
        self.tally.update(found.tally)
        self.cache_use.update(cache_use)
        if found.record is not None:
            self.record.add(found.record)
        for warning in sorted(filter(None, found.warnings)):
            self.warnings.warn(warning)


@dataclass
class Receiver:
    """Turns a worker's messages into batches.

    Attributes:
        fetcher: The training process's own.
        ring: None if no slots are lent.
        resume: Runs the preprocessor's own pipelines, as ``PlanPreprocessor.resume`` does.
        keep: Whatever must live for as long as a batch may be waiting.
    """

    fetcher: Fetcher
    findings: Findings
    routing: Routing
    ring: Ring | None = None
    resume: Any = None
    keep: Any = None

    def __call__(self, message: Any) -> Any:
        parcel, rest = message
        sources = self._sources(parcel)
        if parcel.handed_back:
            self.findings.warnings.warn(
                f'the training process loads batches itself, which is slow, since '
                f'{parcel.handed_back}. Workers can load them if {self.fetcher.pauses_if}.'
            )
            return self(self.fetcher[parcel.ticket._replace(place=None)])
        self.findings.take_in(parcel, parcel.cache_use)
        self.findings.efforts.append((parcel.ticket.key, parcel.effort))
        return self._batch(parcel, sources, rest)

    def _on_the_host(self, ticket: Ticket) -> Any:
        """The batch again, decoded as a worker does it, so that its dataset sees a bad file."""
        run = self.fetcher.run
        fetcher = replace(
            self.fetcher, run=replace(run, read=replace(run.read, device_kinds=False))
        )
        return self(fetcher[ticket._replace(place=None, device_kinds=frozenset())])

    def _sources(self, parcel: Parcel) -> Sources | None:
        sources, ring = parcel.sources, self.ring
        size = 0 if sources is None else int(sources.starts[-1])
        slot = ring.receive(parcel.ticket.place, size, not parcel.cold) if ring else None
        return sources.with_data(slot.view(size), slot) if sources and slot else sources

    def _batch(self, parcel: Parcel, sources: Any, rest: Any) -> Any:
        new_kernels, key = self.fetcher.run.new_kernels, parcel.ticket.key
        is_encoded = sources is not None and any(sources.jpegs)
        if is_encoded:
            sources = replace(sources, decoder=self.routing.decoder_for(parcel.ticket))
        inputs = [replace(one, sources=sources, new_kernels=new_kernels) for one in parcel.batches]
        if parcel.paused is not None:
            resume = partial(self._resumed, replace(parcel, sources=None), self.keep)
            images = inputs[0] if inputs else None
            suspended = Suspended(parcel.paused[0], images, parcel.on_host, resume)
            batch = Batch({name: SuspendedPart(suspended, name) for name in parcel.paused[1]})
        elif inputs and not parcel.samples:
            batch = Batch(inputs=inputs[0], **rest)
        elif inputs:
            samples = [_opened(one, sources) for one in parcel.samples]
            for packed, own in zip(inputs, samples, strict=True):
                packed.resume = self.resume and partial(self._explicit, own, parcel.ticket)
            own_keys = (LazyList(inputs), samples) if parcel.tta else (inputs[0], samples[0])
            batch = Batch([*zip(SAMPLE_KEYS, own_keys, strict=True), *rest.items()])
        elif isinstance(rest, dict) and self.fetcher.run.lazy and self.fetcher.knows_collate:
            batch = Batch(rest)
        else:
            return rest
        batch.key = key if parcel.ticket.has_indices else None
        if is_encoded and parcel.ticket.has_indices:
            batch.fetch_again = partial(self._on_the_host, parcel.ticket)
        return batch

    def _explicit(self, samples: list, ticket: Ticket, batch: PackedBatch) -> Any:
        run = self.fetcher.new_run(ticket, unfollowed=None)
        resumed = self.resume(
            samples, ticket.key if ticket.has_indices else None, batch, run.training, run
        )
        run.warnings.clear()  # the preprocessor has logged them
        self.findings.take_in(run, run.read.use)
        return resumed

    def _resumed(self, parcel: Parcel, _: Any, suspended: Suspended) -> Any:
        fetcher, ticket, images = self.fetcher, parcel.ticket._replace(place=None), suspended.images
        new_kernels = host_kernels if suspended.on_host else fetcher.run.new_kernels
        lazy = iter(images.lazy_images(new_kernels) if isinstance(images, PackedBatch) else ())
        samples = [
            sending.loads(content, list(islice(lazy, count)))
            for content, count in suspended.samples
        ]
        run = fetcher.new_run(ticket, resumed=True)
        run.shared.update(parcel.shared)
        fetcher.resume(samples, ticket, run, suspended.first)
        with run.active():
            finished, rest = fetcher.parcel(samples, ticket, run)
        self.findings.take_in(run, run.read.use)
        return self._batch(finished, finished.sources, rest)


def _opened(samples: Any, sources: Sources) -> Any:
    """The data samples of a parcel. Those with a head wait to be read, or to be on the device."""
    if isinstance(samples, PackedSamples):
        return samples.received(sources)
    return samples if isinstance(samples, list) else samples.values()
