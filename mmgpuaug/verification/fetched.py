"""One sample as stock makes it, with a snapshot after each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from ..lazy.adapters import Table
from ..plan import Key
from .snapshots import Snapshot

HOST = torch.device('cpu')
# A step's name, and how often a step of that name has run for the sample before.
Turn = tuple[str, int]


def by_turn(snapshots: Iterable[Snapshot]) -> dict[Turn, Snapshot]:
    """Our snapshots of one sample, under the keys that stock's have."""
    turns, found = Counter[str](), {}
    for snapshot in (one for one in snapshots if one.step is not None):
        found[snapshot.name, turns[snapshot.name]] = snapshot
        turns[snapshot.name] += 1
    return found


@dataclass
class Seen:
    """Stock's sample after one step.

    Attributes:
        label: Names the step in a message, with the containers round it.
        bound: How far our image may be from this one.
        noise: H x W x 1: where the step has put per-pixel noise, if it has.
        unknown: The keys of the targets whose right value stock cannot tell from here on.
    """

    snapshot: Snapshot
    label: str
    bound: float
    noise: np.ndarray | None
    unknown: frozenset[str]


@dataclass
class Fetched:
    """One call of stock's dataset.

    Attributes:
        given: Our snapshots. If there are any, each step goes on from our image of the one before.
        running: The label of the step that was called last.
        bound: How far our image may be from the one that the next step gets.
        calls: How many pipelines have been called.
        left_behind: For each target that stock cannot move as we do, the step at fault.
    """

    seed: int
    given: Mapping[Turn, Snapshot]
    sample: Any = None
    error: Exception | None = None
    seen: dict[Turn, Seen] = field(default_factory=dict)
    running: str = 'the dataset'
    bound: float = 0.0
    calls: int = 0
    left_behind: dict[str, str] = field(default_factory=dict)

    @property
    def widest_bound(self) -> float:
        return max((one.bound for one in self.seen.values()), default=self.bound)

    def keep(self, snapshot: Snapshot, label: str, noise: np.ndarray | None = None) -> Any:
        """Note what a step has given. Returns our image after that step, if it was given."""
        turn = snapshot.name, sum(name == snapshot.name for name, _ in self.seen)
        self.seen[turn] = Seen(snapshot, label, self.bound, noise, frozenset(self.left_behind))
        return getattr(self.given.get(turn), 'image', None)

    def require(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.sample


class Stock(Protocol):
    """A loader's dataset, as it is without this package.

    Attributes:
        steps: Its steps at any depth, less the containers that we adapt.
        adapters: Those of its library.
        is_trusted: Whether no code of the user's runs round its pipelines.
        repeats: Whether a sample can be fetched twice: none of stock's steps remembers others.
        unsteady: The labels of the steps that have given several results from one seed.
    """

    steps: list[Any]
    adapters: Table
    is_trusted: bool
    repeats: bool
    unsteady: set[str]

    def fetch(
        self, index: Any, key: Key, row: int, given: Mapping[Turn, Snapshot] | None = None
    ) -> Fetched:
        """The sample at this place of the batch that has this key."""

    def collate(self, samples: list[Any]) -> Any:
        """Their batch. They stay as they are."""
