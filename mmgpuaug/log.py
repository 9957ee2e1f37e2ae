"""Lines for the run's log."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from mmengine.logging import print_log

_said: set[str] = set()


def info(message: str) -> None:
    print_log(f'mmgpuaug: {message}', logger='current')


def warn(message: str) -> None:
    print_log(f'mmgpuaug: {message}', logger='current', level=logging.WARNING)


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


def amount(size: float) -> str:
    """A number of bytes, for people."""
    for unit, scale in (('GiB', 1 << 30), ('MiB', 1 << 20)):
        if size >= scale:
            return f'{size / scale:.1f} {unit}'
    return f'{size / 1024:.0f} KiB'


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns of plain text. Control characters in a cell are shown, not obeyed."""
    cells = [
        [''.join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell)) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ['-' * width for width in widths])
    return '\n'.join('  '.join(map(str.ljust, row, widths)).rstrip() for row in cells)
