"""Tables and a plot of benchmark results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import log
from ..tuning.limits import Limits
from .routes import STOCK
from .stopwatch import Speed
from .timing import Result


def machine() -> str:
    info = Path('/proc/cpuinfo')
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(': ')[2] for line in lines if line.startswith('model name')), 'CPU')
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else 'no GPU'
    return f'{cpu}, {Limits.read().cores} core(s); {gpu}; torch {torch.__version__}'


def speed_table(speeds: Mapping[str, Speed], phase: str = 'train') -> str:
    rows = [
        (
            name,
            f'{speed.rate:.0f}',
            f'{speed.rate / speeds[STOCK].rate:.2f}x',
            f'{speed.process_cpu:.1f}',
            f'{speed.workers_cpu:.1f}' if speed.workers else '',
            speed.workers or '',
        )
        for name, speed in speeds.items()
    ]
    run = {'train': 'training', 'val': 'validation', 'test': 'test'}[phase]
    header = (
        run,
        'images/s',
        'speed-up',
        f'CPU ms a batch: {run} process',
        'in workers',
        'workers',
    )
    return log.table(header, rows)


def _stages(results: Mapping[str, Result]) -> list[str]:
    by_detail = sorted(results.values(), key=lambda result: -len(result.stages))
    return list(dict.fromkeys(stage for result in by_detail for stage in result.stages))


def stage_table(results: Mapping[str, Result]) -> str:
    """Times in ms an image. The first route is the one that the others are compared with."""
    stages, base = _stages(results), next(iter(results.values()))
    rows = [
        (
            name,
            *(f'{result.stages[s]:.2f}' if s in result.stages else '' for s in stages),
            f'{result.cpu:.2f}',
            f'{base.cpu / result.cpu:.2f}x',
            f'{result.wall:.2f}',
        )
        for name, result in results.items()
    ]
    header = ('ms an image', *stages, 'CPU total', 'speed-up', 'wall')
    return log.table(header, rows)


def plot(
    rates: Mapping[str, Mapping[str, Speed]],
    stages: Mapping[str, Mapping[str, Result]],
    path: Path,
    columns: int | None = None,
) -> None:
    """Panels for the images a second, and below them for the stages. Keys are the titles.

    Each kind has one row, or as many as it takes to have at most ``columns`` panels in each.
    """
    width = min(columns or len(rates) + len(stages), max(len(rates), len(stages)))
    kinds: list[tuple[Mapping, Callable]] = [(rates, _draw_rates), (stages, _draw_stages)]
    rows = [
        (dict(list(tables.items())[start : start + width]), draw)
        for tables, draw in kinds
        for start in range(0, len(tables), width)
    ]
    figure = Figure((6.5 * width, 3.2 * len(rows)), layout='constrained')
    strips = figure.subfigures(len(rows), squeeze=False)[:, 0]
    for strip, (tables, draw) in zip(strips, rows, strict=True):
        panels = strip.subplots(1, len(tables), squeeze=False)[0]
        for axes, (title, table) in zip(panels, tables.items(), strict=True):
            draw(axes, table)
            axes.set_title(title, parse_math=False)
            axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _draw_rates(axes: Axes, speeds: Mapping[str, Speed]) -> None:
    rates = [speed.rate for speed in speeds.values()]
    axes.bar_label(axes.barh(list(speeds), rates, color='C4'), fmt='%.0f', padding=3)
    axes.set(xlabel='images a second (more is better)', xlim=(0, 1.12 * max(rates)))


def _draw_stages(axes: Axes, results: Mapping[str, Result]) -> None:
    left = np.zeros(len(results))
    for stage in _stages(results):
        widths = [result.stages.get(stage, 0) for result in results.values()]
        bars = axes.barh(list(results), widths, left=left, label=stage)
        left += widths
    axes.bar_label(bars, [f'{total:.2f}' for total in left], padding=3)
    axes.set(xlabel='CPU ms an image (less is better)', xlim=(0, 1.12 * left.max()))
    axes.legend()
