"""Where each step runs, and what that costs."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...compat import pytorch
from ...engine.inspection import preprocessed
from ...guards.parts import preprocessor_of
from ...lazy.record import Outcome, Record, format_rows
from ...loader.parcel import RECORDED_BATCHES
from .findings import Findings


def show_steps(runner: Any, loaders: dict[str, Any], findings: Findings) -> None:
    """Load some batches, and say what happened to them."""
    preprocessor, rows = preprocessor_of(runner), []
    for name, loader in loaders.items():
        pytorch.reconfigure_loader(loader, num_workers=min(loader.num_workers, 1))
        with contextlib.closing(loader):
            for _ in range(2):  # the first pass also pays for imports, and fills the caches
                for batch in itertools.islice(loader, RECORDED_BATCHES):
                    preprocessed(preprocessor, batch, loader.options.phase == 'train')
        rows += loader.rows()
        findings.advice += _losses(loader.findings.record)
        findings.advice += [f'In {name}, {one}' for one in loader.findings.warnings.first.values()]
    print(format_rows(rows))
    hindrances = dict.fromkeys(loader.options.hindrance for loader in loaders.values())
    findings.advice += [f'No pixels wait for the device, since {why}.' for why in hindrances if why]


def _losses(record: Record) -> Iterator[str]:
    """For each step that has made pixels: the steps that lose by it, its cost, and the mend."""
    waited: dict[str, list[str]] = defaultdict(list)
    for (pipeline, _), line in sorted(record.lines.items()):
        if line.outcome is Outcome.WAITED:
            waited[pipeline].append(line.name)
        elif line.outcome is Outcome.MADE and (names := waited.pop(pipeline, None)):
            yield (
                f'In {pipeline}, {line.name} keeps {", ".join(names)} in the workers: '
                f'{line.advice()}.'
            )
