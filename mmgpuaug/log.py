"""Lines for the run's log."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Sequence

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .errors import printable

_said: set[str] = set()
_RULE_UNDER_THE_HEADER = Box('    \n' * 2 + ' -  \n' + '    \n' * 5, ascii=True)
_write: Callable[[int, str], None] = logging.getLogger('mmgpuaug').log


def write_with(write: Callable[[int, str], None]) -> None:
    """Send each level and line to ``write``, in place of the standard library's logger."""
    global _write
    _write = write


def info(message: str) -> None:
    _log(message, logging.INFO)


def warn(message: str) -> None:
    _log(message, logging.WARNING)


def _log(message: str, level: int) -> None:
    _write(level, 'mmgpuaug: ' + '\n'.join(map(printable, message.split('\n'))))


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
    grid = Table(box=_RULE_UNDER_THE_HEADER, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for title in header:
        grid.add_column(Text(title))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=1 << 20, color_system=None, force_jupyter=False).print(grid)
    return '\n'.join(map(str.rstrip, text.getvalue().splitlines()))
