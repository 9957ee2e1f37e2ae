"""The report as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .processes import ROOT, Outcome

PLOT = 'plot.png'
_ALONE, _STOCK = 'model alone', 'stock'  # the names of those routes in ``mmgpuaug.bench``
_FIRST_LINES, _LAST_LINES, _WIDEST = 40, 160, 400  # of one part's output
_COLOURS = re.compile(r'\x1b\[[0-9;]*[A-Za-z]')

# For each benchmark's title and each route, the fields of its Speed.
Speeds = Mapping[str, Mapping[str, Mapping[str, float]]]


def page(lead: str, outcomes: Sequence[Outcome], speeds: Speeds, has_plot: bool) -> str:
    rows = [(one.title, one.verdict.value, f'{one.seconds:.0f}') for one in outcomes]
    blocks = ['# mmgpuaug GPU report', lead, _table(('part', 'result', 'seconds'), rows)]
    blocks += [f'![Images a second by each route]({PLOT})'] * has_plot
    for one in outcomes:
        blocks += [f'## {one.title}', f'Result: {one.verdict.value}.']
        blocks += [_speed_table(speeds[one.title])] if speeds.get(one.title) else []
        blocks += [_as_text(one.output)] if one.output.strip() else []
    return '\n\n'.join(blocks) + '\n'


def _speed_table(speeds: Mapping[str, Mapping[str, float]]) -> str:
    def against(route: str, other: str, form: str) -> str:
        return form.format(speeds[route]['rate'] / speeds[other]['rate']) if other in speeds else ''

    header = (
        'route', 'images/s', 'of the model alone', 'against stock',
        'CPU ms a batch: training process', 'in workers', 'workers',
    )  # fmt: skip
    rows = [
        (
            route,
            f'{speed["rate"]:.0f}',
            against(route, _ALONE, '{:.0%}'),
            against(route, _STOCK, '{:.2f}x'),
            f'{speed["process_cpu"]:.1f}',
            f'{speed["workers_cpu"]:.1f}' if speed['workers'] else '',
            str(speed['workers'] or ''),
        )
        for route, speed in speeds.items()
    ]
    return _table(header, rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return '\n'.join(f'| {" | ".join(row)} |' for row in (header, ['---'] * len(header), *rows))


def _as_text(output: str) -> str:
    """A code block that nothing in ``output`` can end. It leaves out the user's own folders."""
    for folder, short in ((ROOT, '.'), (Path.home(), '~')):
        output = output.replace(f'{folder}/', f'{short}/') if folder.name else output
    text = '\n'.join(_shortened(_COLOURS.sub('', output).strip('\n').splitlines()))
    fence = '`' * max([3, *(len(run) + 1 for run in re.findall('`+', text))])
    return f'{fence}text\n{text}\n{fence}'


def _shortened(lines: list[str]) -> Iterator[str]:
    extra = len(lines) - _FIRST_LINES - _LAST_LINES
    if extra > 0:
        lines[_FIRST_LINES:-_LAST_LINES] = [f'[{extra} lines are left out]']
    for line in lines:
        yield ''.join(c if c.isprintable() else repr(c)[1:-1] for c in line.expandtabs()[:_WIDEST])
