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


class _Columns(NamedTuple):
    path: int
    label: int
    width: int
    named: int  # columns that have a title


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
        (number, line.strip(' '))
        for number, line in enumerate(re.split(r'\r\n|\r|\n', text), 1)
        if line.strip().strip(',;|"\t ') and not re.fullmatch(r'sep=.', line.strip())
    ]
    lines = [(n, line) for n, line in lines if not _is_comment(line, is_image)]
    columns: _Columns | None = None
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


def _header(line: str) -> _Columns | None:
    """Where the path and the label are, if the line is a header."""
    if '.' in line:
        return None
    for cells in _splits(line.lstrip('# ')):
        words = [re.sub(r'[\W_]', '', cell.lower()) for cell in cells]
        named = [k for k, word in enumerate(words) if word]
        paths = [k for k in named if _PATH_COLUMN.fullmatch(words[k])]
        labels = [k for k in named if _LABEL_COLUMN.fullmatch(words[k])]
        if not labels and len(named) <= 2:  # the only other column, whatever it is called
            labels = [k for k in named if k not in paths and not words[k].isdigit()]
        if len(paths) == 1 and (len(labels) == 1 or len(named) == 1):
            return _Columns(paths[0], (labels or paths)[0], len(words), len(named))
    return None


def _trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at either end."""
    filled = [k for k, cell in enumerate(cells) if cell]
    return list(cells[filled[0] : filled[-1] + 1]) if filled else []


def _row(line: str, header: _Columns | None, is_image: Callable[[str], bool]) -> tuple[str, str]:
    *delimited, words = _splits(line)
    if header is not None and header.path != header.label:
        for cells in [*delimited, *[words] * (len(words) == header.width)]:
            fits = max(header.path, header.label) < len(cells) and not any(cells[header.width :])
            if fits and is_image(cells[header.path]) and cells[header.label]:
                return cells[header.path], cells[header.label]
        if header.named > 2:
            raise UsageError(
                "has no image file and label in the header's columns. Put quotes round a name that "
                'holds the separator.'
            )
    for cells in map(_trimmed, delimited):
        if len(cells) == 2 and is_image(cells[0]):
            return cells[0], cells[1]
    # Spaces may be inside the name as well as after it: the name ends where an image's name can.
    line = line.strip()
    for gap in reversed(list(re.finditer(r'\s+', line))):
        left, right = _unquoted(line[: gap.start()]), _unquoted(line[gap.end() :])
        if is_image(left) and not re.search(r'[\t,;|]', right):
            return left, right
    raise UsageError(
        'is not one image file followed by one label. Give the name its extension; separate the '
        "two with a space, a tab or a comma; start a title with '#'. If there are more columns, "
        "add a header row that calls one 'path' and one 'label', and no other 'file', 'image', "
        "'class' or the like."
    )


def _bare(line: str, is_image: Callable[[str], bool]) -> tuple[str, str]:
    path = _unquoted(line.strip().strip(',;\t '))
    if not is_image(path):
        raise UsageError('is not the name of one image file, and the dataset has with_label=False.')
    return path, ''
