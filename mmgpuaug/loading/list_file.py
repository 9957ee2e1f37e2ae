"""Reads an image list as people type it or as a spreadsheet exports it."""

from __future__ import annotations

import codecs
import csv
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import UsageError

_PATH_COLUMN = re.compile(r'(img|image|file|photo|picture)?s?(path|name|file|filename)?s?')
_LABEL_COLUMN = re.compile(r'(gt)?(label|class|category|target|y|grade)(e?s)?(id|idx|index|name)?')
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, 'utf-32'),
    (codecs.BOM_UTF8, 'utf-8-sig'),
    (codecs.BOM_UTF16_LE, 'utf-16'),
    (codecs.BOM_UTF16_BE, 'utf-16'),
)


class Entry(NamedTuple):
    line: int
    path: str
    label: str


def decode_text(data: bytes, name: str, encoding: str | None) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark. Other encodings must be named."""
    if encoding is None:
        encoding = next((e for mark, e in _BYTE_ORDER_MARKS if data.startswith(mark)), 'utf-8')
        if encoding == 'utf-8' and b'\0' in data[:200]:
            little = data[1:200:2].count(0) > data[:200:2].count(0)
            encoding = 'utf-16-le' if little else 'utf-16-be'
    try:
        return data.decode(encoding).replace('\ufeff', '').rstrip('\x1a')
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b'\n') + 1
        raise UsageError(
            f'{name}, line {line}: this is not {encoding} text. Save the list as UTF-8, or name '
            "its encoding in the dataset's config, for example encoding='cp1252'."
        ) from None


def parse_list(
    text: str, name: str, is_image: Callable[[str], bool], with_label: bool = True
) -> list[Entry]:
    """The rows of a list. ``is_image`` tells a file's name from a title or a label."""
    lines = [
        (number, line.strip())
        for number, line in enumerate(re.split(r'\r\n|\r|\n', text), 1)
        if line.strip().strip(',;|"\t ') and not re.fullmatch(r'sep=.', line.strip())
    ]
    lines = [(n, line) for n, line in lines if not _is_comment(line, is_image)]
    columns: tuple[int, int] | None = None
    entries = []
    for number, line in lines:
        header = _header(line)
        if header is not None and not is_image(line):
            columns = header
            continue
        try:
            path, label = _row(line, columns, is_image) if with_label else _bare(line, is_image)
        except UsageError as error:
            raise UsageError(f'{name}, line {number}: {line[:200]!r} {error}') from None
        entries.append(Entry(number, path.replace('\\', '/'), label))
    if not entries:
        raise UsageError(f'{name} lists no images. Each line needs a file name and a label.')
    return entries


def _is_comment(line: str, is_image: Callable[[str], bool]) -> bool:
    """'# a.jpg 1' is a comment, and '#1.jpg 1' is a sample."""
    if not line.startswith('#') or _header(line) is not None:
        return False
    return line[1:2].isspace() or not any(is_image(word) for word in re.split(r'[\s,;|]', line))


def _splits(line: str) -> list[list[str]]:
    """The line's cells under each delimiter that it holds, and last under spaces."""
    splits = []
    for delimiter in (d for d in '\t,;|' if d in line):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        splits.append([_unquoted(cell) for cell in cells])
    return [*splits, [_unquoted(cell) for cell in re.findall(r'"[^"]*"|\S+', line)]]


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] in '"\'' else cell


def _header(line: str) -> tuple[int, int] | None:
    """The columns of the path and the label, counted from the end, if the line is a header."""
    if '.' in line:
        return None
    for cells in _splits(line.lstrip('# ')):
        words = [re.sub(r'[\W_]', '', cell.lower()) for cell in _trimmed(cells)]
        paths = [k for k, word in enumerate(words) if word and _PATH_COLUMN.fullmatch(word)]
        labels = [k for k, word in enumerate(words) if _LABEL_COLUMN.fullmatch(word)]
        if len(paths) == 1 and (len(labels) == 1 or len(words) == 1):
            return paths[0] - len(words), (labels or paths)[0] - len(words)
        if len(paths) == 1 and len(words) == 2 and not labels and not words[1].isdigit():
            return paths[0] - 2, -1 - paths[0]
    return None


def _trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at either end."""
    filled = [k for k, cell in enumerate(cells) if cell]
    return list(cells[filled[0] : filled[-1] + 1]) if filled else []


def _row(
    line: str, columns: tuple[int, int] | None, is_image: Callable[[str], bool]
) -> tuple[str, str]:
    *delimited, _ = map(_trimmed, _splits(line))
    for cells in delimited:
        if columns is not None and len(cells) >= -min(columns) and is_image(cells[columns[0]]):
            if columns[0] != columns[1]:
                return cells[columns[0]], cells[columns[1]]
        elif columns is None and len(cells) == 2 and is_image(cells[0]):
            return cells[0], cells[1]
    # Spaces may be inside the name as well as after it: the name ends where an image's name can.
    for gap in reversed(list(re.finditer(r'\s+', line))):
        left, right = _unquoted(line[: gap.start()]), _unquoted(line[gap.end() :])
        if is_image(left) and not re.search(r'[\t,;|]', right):
            return left, right
    raise UsageError(
        'is not one image file followed by one label. Separate them with a space, a tab or a '
        "comma; start a title with '#'; if there are more columns, add a header row that calls "
        "two of them 'path' and 'label'."
    )


def _bare(line: str, is_image: Callable[[str], bool]) -> tuple[str, str]:
    path = _unquoted(line.strip(',;\t '))
    if not is_image(path):
        raise UsageError('is not the name of one image file, and the dataset has with_label=False.')
    return path, ''
