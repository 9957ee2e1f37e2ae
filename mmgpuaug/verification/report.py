"""The verdicts on a loader, and their text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import log
from ..errors import printable
from .differences import Difference, Kind
from .samples import Reach, Verdict

_FAULTS = 4  # that are shown for one step


@dataclass
class Report:
    """The verdicts on one loader's samples.

    Attributes:
        settings: How the loader ran, for the reader.
        gaps: What could not be compared for any of its samples.
    """

    name: str
    settings: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    @property
    def departures(self) -> list[Verdict]:
        return [one for one in self.verdicts if one.departs_at]

    @property
    def is_empty(self) -> bool:
        return not self.departures and all(one.reach is Reach.NOTHING for one in self.verdicts)

    @property
    def passes(self) -> bool:
        return not (self.departures or self.is_empty)


def text_of(reports: Sequence[Report]) -> str:
    return '\n'.join(map(printable, _lines(reports)))


def _lines(reports: Sequence[Report]) -> Iterator[str]:
    yield from (f'{one.name}: {"; ".join(one.settings)}.' for one in reports if one.settings)
    yield ''
    header = ('worst difference', 'samples compared', *(kind.value for kind in Kind))
    yield from log.table(header, list(map(_row, reports))).split('\n')
    gaps = [line for report in reports for line in _gaps(report)]
    yield from ['', 'Not compared:', *gaps] if gaps else ()
    yield ''
    for report in reports:
        yield from _departures(report)
        if report.is_empty:
            yield f'FAIL: nothing of {report.name} could be compared, for the reasons above.'
    if all(report.passes for report in reports):
        yield f'PASS: {"all that was compared" if gaps else "every sample"} is within the bounds.'


def _row(report: Report) -> list[str]:
    reached, total = Counter(one.reach for one in report.verdicts), len(report.verdicts)
    count = f'{reached[Reach.MODEL_INPUT]} of {total}'
    if reached[Reach.SOME_STEPS]:
        count += f', and {reached[Reach.SOME_STEPS]} in part'
    found: dict[Kind, list[Difference]] = {kind: [] for kind in Kind}
    for difference in (one for verdict in report.verdicts for one in verdict.differences):
        found[difference.kind].append(difference)
    return [report.name, count, *map(_worst, found.values())]


def _worst(differences: list[Difference]) -> str:
    if not differences:
        return '-'
    worst = max(differences, key=lambda one: (one.is_past, one.amount, one.bound))
    if worst.kind in (Kind.LABELS, Kind.METAINFO) or not np.isfinite(worst.amount):
        return 'DIFFER' if worst.is_past else 'equal'
    if worst.kind is Kind.MASKS:
        return f'{100 * worst.amount:.2g}% DIFFER' if worst.is_past else 'equal'
    unit = 'levels' if worst.kind is Kind.PIXELS else 'px'
    past = ', PAST its' if worst.is_past else ','
    bound = f'{past} bound {worst.bound:.2g}' if worst.amount else ''
    return f'{worst.amount:.3f} {unit}{bound}'


def _gaps(report: Report) -> Iterator[str]:
    counts = Counter(gap for verdict in report.verdicts for gap in sorted(verdict.gaps))
    yield from (f'- {report.name}: {gap}.' for gap in report.gaps)
    total = len(report.verdicts)
    yield from (f'- {report.name}, {n} of {total} samples: {gap}.' for gap, n in counts.items())


def _departures(report: Report) -> Iterator[str]:
    by_step: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in report.departures:
        by_step[verdict.departs_at].append(verdict)
    for step, verdicts in by_step.items():
        worst = max(verdicts, key=lambda one: one.badness)
        yield (
            f'FAIL: in {report.name}, {len(verdicts)} of {len(report.verdicts)} samples first '
            f'depart from stock at {step}. In {worst.name}:'
        )
        yield from (f'  {fault}' for fault in worst.faults[:_FAULTS])
