"""A record of what each step did in a loader's first batches, and the table that it gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from .. import log

AFTER_THE_STEPS = 1 << 30  # the position of a line for the dataset, or for the collate function
# In a pipeline's name, what follows this only tells it from others of that name.
KIND = '\n'


class Place:
    """Where a step's work is done, as the table names it."""

    DEVICE, WORKERS, TRAINING_PROCESS = 'device', 'workers', 'training process'


class Outcome(IntEnum):
    """What a call of a step came to. Of several, a step is known by the last in this list."""

    NO_PIXELS = auto()
    ON_PIXELS = auto()  # it got pixels that were made already
    PACKED = auto()
    WAITED = auto()
    OPENED = auto()
    MADE = auto()
    RESUMED = auto()  # it ran in the training process, after a pause


class Row(NamedTuple):
    """One line of the table that says where each step runs."""

    pipeline: str
    step: str
    runs: str
    why: str = ''


def format_rows(rows: Sequence[Row]) -> str:
    return log.table(Row._fields, rows)


@dataclass
class Line:
    """One step of a pipeline, with all the steps inside it.

    Attributes:
        seconds: The time of making pixels for it or, after a pause, of running it.
        culprit, why: The step that made the pixels, and why it could not wait if that is known.
    """

    name: str
    calls: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    seconds: float = 0.0
    culprit: str = ''
    why: str = ''

    @property
    def outcome(self) -> Outcome:
        """A container that holds the load step is known by its other steps."""
        found = max(self.outcomes, default=Outcome.NO_PIXELS)
        return (
            Outcome.WAITED if found is Outcome.OPENED and self.outcomes[Outcome.WAITED] else found
        )

    def advice(self, in_config: bool = True) -> str:
        """What it costs, and how to get the gain back. Nothing if it costs nothing."""
        each = 1e3 * self.seconds / max(self.calls, 1)
        if self.outcome is Outcome.RESUMED:
            rate = f', which bounds training at {1e3 / each:.0f} images a second' * (each >= 1)
            return f'{self.why or "samples pause for it"}; it takes {each:.1f} ms an image{rate}'
        if self.outcome is not Outcome.MADE:
            return ''
        who = 'it' if self.culprit in ('', self.name) else f'its {self.culprit}'
        share = min(self.outcomes[Outcome.MADE] / max(self.calls, 1), 1)
        cost = f'{share:.0%} of the images, and making them takes {each:.1f} ms an image'
        if self.why:
            return f'{who} needs the pixels of {cost}, since {self.why}'
        return f'{who} reads the pixels of {cost}. For the whole gain, {_MENDS[in_config]}'


@dataclass
class Record:
    """By pipeline and position, the Line of each step that has been called."""

    lines: dict[tuple[str, int], Line] = field(default_factory=dict)

    def line(self, pipeline: str, position: int, name: str) -> Line:
        """The Line of a step that is being called."""
        line = self.lines.setdefault((pipeline, position), Line(name))
        line.calls += 1
        return line

    def add(self, other: Record) -> None:
        for place, new in other.lines.items():
            line = self.lines.setdefault(place, Line(new.name))
            line.calls, line.seconds = line.calls + new.calls, line.seconds + new.seconds
            line.culprit, line.why = line.culprit or new.culprit, line.why or new.why
            line.outcomes += new.outcomes

    def rows(self, in_config: bool = True) -> list[Row]:
        """``in_config`` is false for plain PyTorch, whose users have other mends."""
        rows, lines = [], sorted(self.lines.items())
        for (pipeline, position), line in lines:
            outcome = line.outcome
            readers = [
                later.name
                for (name, place), later in lines
                if later.outcome is Outcome.MADE
                and place > position
                and (name == pipeline or place >= AFTER_THE_STEPS)
            ]
            if outcome is Outcome.WAITED and not readers:
                rows.append(Row(pipeline, line.name, Place.DEVICE))
            elif outcome is Outcome.WAITED:
                rows.append(
                    Row(pipeline, line.name, Place.WORKERS, f'{readers[0]} needs its result')
                )
            elif outcome is Outcome.RESUMED:
                rows.append(Row(pipeline, line.name, Place.TRAINING_PROCESS, line.advice()))
            elif outcome is Outcome.MADE:
                rows.append(Row(pipeline, line.name, Place.WORKERS, line.advice(in_config)))
            elif outcome is not Outcome.PACKED and position < AFTER_THE_STEPS:
                rows.append(Row(pipeline, line.name, Place.WORKERS, line.why or _WHY[outcome]))
        return _numbered(rows)


def _numbered(rows: list[Row]) -> list[Row]:
    """Of several kinds of pipeline with one name, the second is then called 'name 2'."""
    seen: Counter[str] = Counter()
    shown = {}
    for pipeline in dict.fromkeys(row.pipeline for row in rows):
        name = pipeline.partition(KIND)[0]
        seen[name] += 1
        shown[pipeline] = name if seen[name] == 1 else f'{name} {seen[name]}'
    return [row._replace(pipeline=shown[row.pipeline]) for row in rows]


_MENDS = {
    True: 'put it right after the load step, or write it as a DeviceTransform',
    False: "do that work first, or with torchvision's steps, or on the batch in your loop",
}
_WHY = {
    Outcome.NO_PIXELS: 'it reads no pixels',
    Outcome.ON_PIXELS: 'it gets pixels that are made already',
    Outcome.OPENED: 'it reads the files',
}
