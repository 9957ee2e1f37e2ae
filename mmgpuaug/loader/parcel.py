"""What a worker is asked for, and what it sends back."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..lazy import Run
from ..lazy.record import Record
from ..plan import Key, Sources
from .batch import PackedBatch, SentSample
from .ring import Place

RECORDED_BATCHES = 2  # at the start of each pass


class Ticket(NamedTuple):
    """The order for one batch.

    Attributes:
        indices: A list, or the array or tensor that the batch sampler has given.
        recorded: Whether to keep a record of what each step does.
        device_kinds: The kinds of JPEG that the device has taken over since the workers started.
        finishes: Whether the worker is to run the plan too. See ``Routing``.
    """

    indices: Any
    key: Key
    place: Place | None = None
    recorded: bool = False
    device_kinds: frozenset[str] = frozenset()
    finishes: bool = False

    @property
    def has_indices(self) -> bool:
        """The batch of an iterable dataset has none."""
        return len(self.indices) > 0


class Effort(NamedTuple):
    """The seconds that some work on one batch took, by the clock and of CPU time."""

    seconds: float = 0.0
    cpu: float = 0.0


@dataclass
class Parcel:
    """A batch on its way from a worker. Keys that are collated as in stock travel beside it.

    Attributes:
        sources: Their buffer is None if it is the ticket's slot. None if no pixels wait.
        batches, samples: The images over those sources, and the data samples. There are several of
            each under test-time augmentation, and only then is ``tta`` true. Plain PyTorch has no
            data samples.
        paused: If samples have paused, all the samples as bytes, and their keys.
        on_host: Whether the steps that they wait for want the pixels there.
        cold: Whether it waits for results, such as boxes, that later epochs will know.
        handed_back: If the training process must make the batch itself, why.
        shared, tally, warnings, record: See ``Run``.
        made_at: When its worker had made it, by ``time.monotonic``.
        effort: What that took.
        cache_use: See ``ReadOptions.use``.
    """

    ticket: Ticket
    sources: Sources | None = None
    batches: list[PackedBatch] = field(default_factory=list)
    samples: list[Any] = field(default_factory=list)
    tta: bool = False
    paused: tuple[list[SentSample], list] | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    on_host: bool = False
    cold: bool = False
    handed_back: str = ''
    cache_use: Counter[str] = field(default_factory=Counter)
    tally: Counter[str] = field(default_factory=Counter)
    warnings: set[str] = field(default_factory=set)
    record: Record | None = None
    made_at: float = 0.0
    effort: Effort = field(default_factory=Effort)

    @classmethod
    def of(cls, ticket: Ticket, run: Run) -> Parcel:
        """An empty one, which will carry whatever ``run`` finds."""
        found: dict[str, Any] = dict(tally=run.tally, warnings=run.warnings, record=run.record)
        return cls(ticket, cache_use=run.read.use, **found)

    def pin_memory(self) -> Parcel:
        sources = self.sources
        if (
            sources is not None
            and sources.data is not None
            and not (self.on_host or sources.staged)
        ):
            self.sources = sources.with_data(sources.data.pin_memory())
        return self
