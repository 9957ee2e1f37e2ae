"""Tables and a plot of benchmark results."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from .. import log
from ..guards.limits import Limits
from .timing import Result


def machine() -> str:
    info = Path('/proc/cpuinfo')
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(': ')[2] for line in lines if line.startswith('model name')), 'CPU')
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else 'no GPU'
    return f'{cpu}, {Limits.read().cores} core(s); {gpu}; torch {torch.__version__}'


def _stages(results: Mapping[str, Result]) -> list[str]:
    by_detail = sorted(results.values(), key=lambda result: -len(result.stages))
    return list(dict.fromkeys(stage for result in by_detail for stage in result.stages))


def stage_table(results: Mapping[str, Result], rates: Mapping[str, float]) -> str:
    """Times in ms an image. The first route is the one that the others are compared with."""
    stages, base = _stages(results), next(iter(results.values()))
    rows = [
        (
            name,
            *(f'{result.stages[s]:.2f}' if s in result.stages else '' for s in stages),
            f'{result.cpu:.2f}',
            f'{base.cpu / result.cpu:.2f}x',
            f'{result.wall:.2f}',
            f'{rates[name]:.0f}' if name in rates else '',
        )
        for name, result in results.items()
    ]
    header = ('ms an image', *stages, 'CPU total', 'speed-up', 'wall', 'images/s with workers')
    return log.table(header, rows)


def plot(recipes: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    figure = Figure((6.5 * len(recipes), 3.4), layout='constrained')
    panels = figure.subplots(1, len(recipes), squeeze=False)[0]
    for axes, (title, results) in zip(panels, recipes.items(), strict=True):
        left = np.zeros(len(results))
        for stage in _stages(results):
            widths = [result.stages.get(stage, 0) for result in results.values()]
            bars = axes.barh(list(results), widths, left=left, label=stage)
            left += widths
        axes.bar_label(bars, [f'{total:.2f}' for total in left], padding=3)
        axes.set(xlabel='CPU ms an image (less is better)', xlim=(0, 1.12 * left.max()))
        axes.set_title(title, parse_math=False)
        axes.invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc='outside lower center', ncols=4)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
