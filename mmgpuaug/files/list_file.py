"""Reads an image list as people type it or as a spreadsheet exports it."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import log
from ..errors import UsageError, suggest

# Titles in lower case, without spaces or punctuation. An earlier pattern wins over a later one.
_PATH_TITLES = (
    r'(img|image|file|photo|picture)?s?(path|name|file|filename)?s?',
    r'(img|image|file|photo|picture)id',
    r'id(code)?',
)
_LABEL_TITLE = r'(gt)?(label|class|category|target|y|grade)(e?s)?(id|idx|index|name)?'
_REMARKED = re.compile(r'([^\s,;|]+) (\d+) +# ')  # a.jpg 0 # whatever, b.jpg
_LONGEST_NAME = 4096
_SEPARATORS = '\t,;|'
_NAME_THEM = "Name the columns in the dataset's config: path_column='...', label_column='...'."


class Entry(NamedTuple):
    line: int
    path: str
    label: str


class _Header(NamedTuple):
    line: int
    path: int
    label: int | None
    width: int
    titles: int  # columns that have one
    guess: str  # the label's title, if it was taken only for being the other one


def decode_text(data: bytes, name: str, encoding: str | None) -> str:
    """UTF-8, UTF-16 or UTF-32. Other encodings must be named."""
    encoding = encoding or json.detect_encoding(data)
    try:
        return data.decode(encoding).replace('\ufeff', '').rstrip('\x1a')
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b'\n') + 1
        raise UsageError(
            f'{name}, line {line}: this is not {encoding} text. Save the list as UTF-8, or name '
            "its encoding in the dataset's config, for example encoding='cp1252'."
        ) from None
    except LookupError:
        raise UsageError(f'{name}: encoding={encoding!r} is not one that Python has.') from None


@dataclass
class ListReader:
    """Turns the text of a list into entries.

    Attributes:
        name: The list's, for messages.
        is_image: Tells a file's name from a title or a label.
        exists: Whether a local file has that name.
        completed: Gives the file's name for an id that lacks its ending, or None.
        path_column, label_column: Their titles, if the user has given them.
    """

    name: str
    is_image: Callable[[str], bool]
    exists: Callable[[str], bool]
    completed: Callable[[str], str | None]
    with_label: bool = True
    path_column: str | None = None
    label_column: str | None = None

    def read(self, text: str) -> list[Entry]:
        self._lines, self._at = io.StringIO(text, newline=None).readlines(), 0
        try:
            entries = list(self._entries())
        except (UsageError, csv.Error) as error:
            shown = self._lines[self._at].strip()[:200]
            raise UsageError(f'{self.name}, line {self._at + 1}: {shown!r} {error}') from None
        if not entries:
            raise UsageError(f'{self.name} lists no images. Each line needs a file and a label.')
        return entries

    def _entries(self) -> Iterator[Entry]:
        header, self._at = self._find_header()
        if header is not None and header.guess and self.with_label:
            log.warn_once(
                f'{self.name}: the column {header.guess!r} is read as the label, since there is no '
                f'other. If that is right, label_column={header.guess!r} turns this warning off.'
            )
        while self._at < len(self._lines):
            row, length = self._row(header) if self._counts() else (None, 1)
            if row is not None:
                yield Entry(self._at + 1, row[0].replace('\\', '/'), row[1])
            elif self._counts() and not self._repeats(header):
                raise UsageError(self._why_unread(header))
            self._at += length

    def _counts(self) -> bool:
        """Whether the line is neither empty nor a comment. '#1.jpg 1' is a sample, unless
        1.jpg is on the disk and #1.jpg is not.
        """
        line = self._lines[self._at].strip()
        if not line.strip(f'{_SEPARATORS}" ') or re.fullmatch(r'sep=.?', line):
            return False
        if not line.startswith('#'):
            return True
        if line[1:2].isspace() or not any(map(self.is_image, re.split(r'[\s,;|]', line))):
            return False
        names = [cells[0] for cells in [*_splits(line), self._pair(line)] if cells]
        return any(map(self.exists, names)) or not any(self.exists(n.lstrip('#')) for n in names)

    def _find_header(self) -> tuple[_Header | None, int]:
        """The header if there is one, and the line after it. What stands above it is a title."""
        counted, commented = [], None
        for at, line in enumerate(self._lines):
            self._at = at
            if not self._counts():
                commented = commented or self._commented_header(line)
            elif any(self.is_image(cell) for cells in _splits(line) for cell in cells):
                counted.append(self._at)
                break
            elif header := self._header(line):
                return self._last_header(header)
            else:
                counted.append(self._at)
        self._at = counted[0] if counted else len(self._lines)
        if not counted or (self._row(None)[0] and not (self.path_column or self.label_column)):
            return None, self._at
        if commented and commented.line < self._at:
            return commented, self._at
        if self.path_column or self.label_column:
            titles = max(_splits(self._lines[self._at]), key=len)
            wanted = [name for name in (self.path_column, self.label_column) if name]
            hints = ''.join(suggest(name, titles) for name in wanted if name not in titles)
            raise UsageError(f'is no header with the column(s) {wanted}, and none follows.{hints}')
        return None, self._at

    def _last_header(self, header: _Header) -> tuple[_Header, int]:
        """A title such as 'Image list' reads like a header, but the real one follows it."""
        for at in range(header.line + 1, len(self._lines)):
            self._at = at
            if self._counts():
                below = None if self._row(header)[0] else self._header(self._lines[self._at])
                if below is None:
                    break
                header = below
        return header, header.line + 1

    def _commented_header(self, line: str) -> _Header | None:
        """NumPy writes its header as a comment. It serves only rows that are unreadable without."""
        line = line.strip().removeprefix('#')
        words = map(_word, line.split())
        titles = '|'.join([*_PATH_TITLES, _LABEL_TITLE, 'fold|split'])
        is_prose = not all(re.fullmatch(titles, word) for word in words)
        return None if is_prose and len(_splits(line)) == 1 else self._header(line)

    def _header(self, line: str) -> _Header | None:
        for cells in _splits(line):
            words = {k: _word(cell) for k, cell in enumerate(cells) if _word(cell)}
            labels = _columns(words, self.label_column, [_LABEL_TITLE])
            rest = {k: word for k, word in words.items() if k not in labels}
            paths = _columns(rest, self.path_column, _PATH_TITLES)
            guessed = not (labels or self.label_column) and len(words) == 2
            if guessed:
                labels = [k for k, word in words.items() if k not in paths and not word.isdigit()]
            if len(paths) == 1 and (len(labels) == 1 or not self.with_label or len(words) == 1):
                label = labels[0] if len(labels) == 1 else None
                guess = cells[label].casefold() if guessed and label is not None else ''
                return _Header(self._at, paths[0], label, len(cells), len(words), guess)
        return None

    def _repeats(self, header: _Header | None) -> bool:
        """Lists that were joined repeat their header."""
        again = self._header(self._lines[self._at])
        if again is None:
            return False
        if header is None:  # then it must say what is assumed anyway
            return (again.path, again.label, again.titles) == (0, 1, 2) and not again.guess
        return again._replace(line=header.line) == header

    def _row(self, header: _Header | None) -> tuple[tuple[str, str] | None, int]:
        """The line's file and label, or None; and the number of lines that they take."""
        line = self._lines[self._at].strip(' \n')
        if header is not None and (header.label is not None or not self.with_label):
            for separator in [*filter(line.__contains__, _SEPARATORS), ' ']:
                cells, length = self._record(separator, header.titles > 2)
                if row := self._in_columns(cells, header, exact=separator == ' '):
                    self._mention_rows_in_quotes(header, separator, length)
                    return row, length
            if header.titles > 2:
                return None, 1
        return self._pair(line) if self.with_label else self._lone_name(line), 1

    def _record(self, separator: str, may_go_on: bool) -> tuple[list[str], int]:
        """The cells from this line on. A quoted one may hold line breaks."""
        if may_go_on and '"' in self._lines[self._at] and separator != ' ':
            lines = map(self._lines.__getitem__, range(self._at, len(self._lines)))
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                return list(map(_unquoted, next(reader))), reader.line_num
            except csv.Error:  # a stray quote, such as the one in 5" disc
                pass
        return _cells(self._lines[self._at], separator), 1

    def _in_columns(self, cells: list[str], header: _Header, exact: bool) -> tuple[str, str] | None:
        label = header.label if self.with_label else header.path
        assert label is not None
        fits = max(header.path, label) < len(cells) and not any(cells[header.width :])
        if not fits or not cells[label] or (exact and len(cells) != header.width):
            return None
        name = cells[header.path]
        path = name if self.is_image(name) else self.completed(name)
        return (path, cells[label] * self.with_label) if path else None

    def _mention_rows_in_quotes(self, header: _Header, separator: str, length: int) -> None:
        inside = range(self._at + 1, self._at + length)
        rows = [
            n for n in inside if self._in_columns(_cells(self._lines[n], separator), header, False)
        ]
        if rows:
            log.warn(
                f'{self.name}, line {rows[0] + 1} looks like a sample, and is not read as one: a '
                f'quote that opens on line {self._at + 1} makes it part of a cell.'
            )

    def _pair(self, line: str) -> tuple[str, str] | None:
        remarked = _REMARKED.match(line[:_LONGEST_NAME])
        if remarked and self.is_image(remarked[1]):
            return remarked[1], remarked[2]
        for separator in filter(line.__contains__, _SEPARATORS):
            cells = _trimmed(_cells(line, separator))
            if len(cells) == 2 and self.is_image(cells[0]):
                return cells[0], cells[1]
        # Spaces may be inside the name as well as after it: it ends where an image's name can.
        line = line.strip()
        for gap in reversed(list(re.finditer(r'\s+', line[:_LONGEST_NAME]))):
            left, right = _unquoted(line[: gap.start()]), _unquoted(line[gap.end() :])
            if self.is_image(left) and set(right).isdisjoint(_SEPARATORS):
                return left, right
        return None

    def _lone_name(self, line: str) -> tuple[str, str] | None:
        path = _unquoted(line.strip(',;\t '))
        return (path, '') if self.is_image(path) else None

    def _why_unread(self, header: _Header | None) -> str:
        if self._header(self._lines[self._at]):
            return 'is a header after the first rows. A list has one header, above them all.'
        if header is not None and header.titles > 1:
            return (
                f'does not have an image file and a label in the columns that line '
                f'{header.line + 1} names. A name with no ending must be that of a file that '
                'exists, and one that holds the separator needs quotes.'
            )
        if not self.with_label:
            return 'is not the name of one image file, and the dataset has with_label=False.'
        return (
            'is not one image file followed by one label. Give the name its ending; separate the '
            "two with a space, a tab or a comma; start a title with '#'. If there are more "
            "columns, add a header row that calls one 'path' and one 'label'. If this is a header, "
            f'none of its titles fits one of those, or two do. {_NAME_THEM}'
        )


def _cells(line: str, separator: str) -> list[str]:
    line = ' '.join(line.split()) if separator == ' ' and '"' not in line else line.strip(' \n')
    return list(
        map(_unquoted, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    )


def _splits(line: str) -> list[list[str]]:
    """The line's cells under each separator that it holds, and last under spaces."""
    return [_cells(line, one) for one in [*filter(line.__contains__, _SEPARATORS), ' ']]


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] in '"\'' else cell


def _trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at either end."""
    filled = [k for k, cell in enumerate(cells) if cell]
    return list(cells[filled[0] : filled[-1] + 1]) if filled else []


def _word(title: str) -> str:
    return re.sub(r'[\W_]', '', title.casefold())


def _columns(words: dict[int, str], given: str | None, patterns: Sequence[str]) -> list[int]:
    """Those with the ``given`` title, or else those that fit the first pattern that any fits."""
    for pattern in [re.escape(_word(given))] if given else patterns:
        if found := [k for k, word in words.items() if re.fullmatch(pattern, word)]:
            return found
    return []
