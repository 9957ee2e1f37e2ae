"""A dataset for image lists as they are really typed."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from mmengine import fileio
from mmengine.registry import DATASETS
from mmpretrain.datasets import CustomDataset
from mmpretrain.datasets.custom import find_folders, get_samples

from ... import log
from ...compat import openmmlab
from ...errors import UsageError, printable, suggest
from ...files.formats import IMAGE_ENDINGS, count_by_ending, is_hidden, readable_endings
from ...files.list_file import Entry, ListReader, decode_text

_INTEGER = re.compile(r'([-+]?\d{1,18})(\.0*)?')
_COMMENT = re.compile(r'\s+#(\s.*|\D.*)?$')  # but 'cat #2' may be a class
_NUMBERS = re.compile(r'[-+\d.,\s]+')


@DATASETS.register_module()
class ImageListDataset(CustomDataset):
    """``CustomDataset`` that is not thrown by how its list was saved.

    A line holds a file name and a label, separated by spaces, a tab, a comma or a semicolon.
    Blank lines, ``#`` comments, a header row, quotes, backslashes, any line ending and UTF-8 or
    UTF-16 make no difference. A label is a class's index or its name. Without ``ann_file`` the
    dataset is a folder per class. Folders are matched to ``classes`` by name, and hidden files and
    folders are left out.

    Args:
        encoding: The list's encoding, if it is neither UTF-8 nor UTF-16.
        path_column, label_column: The titles of those two columns, where the header leaves a doubt.
        **kwargs: Those of ``CustomDataset``. Labels that are names need ``classes``, so that every
            list numbers them alike.
    """

    def __init__(
        self,
        *args: Any,
        encoding: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.encoding, self.path_column, self.label_column = encoding, path_column, label_column
        super().__init__(*args, **{'extensions': readable_endings(), **kwargs})

    def load_data_list(self) -> list[dict]:
        self._backend = fileio.get_file_backend(self.img_prefix, enable_singleton=True)
        try:
            if not self.ann_file:
                return self._from_folders()
            text = decode_text(fileio.get(self.ann_file), self.ann_file, self.encoding)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise UsageError(
                f"Cannot read {error.filename}: {error.strerror}. Check the dataset's data_root, "
                'data_prefix and ann_file.'
            ) from None
        completed = functools.partial(self._completed, functools.cache(self._names_by_stem))
        columns = self.with_label, self.path_column, self.label_column
        reader = ListReader(self.ann_file, self._is_image, self._exists, completed, *columns)
        entries = reader.read(text)
        infos: list[dict] = [dict(img_path=self._locate(entry.path)) for entry in entries]
        if self.with_label:
            for info, label in zip(infos, self._labels(entries), strict=True):
                info['gt_label'] = label
        return infos

    def _from_folders(self) -> list[dict]:
        others: list[str] = []

        def is_wanted(name: str) -> bool:
            shown, wanted = not is_hidden(name), self.is_valid_file(name)
            others.extend([name] * (shown and not wanted))
            return shown and wanted

        numbers = None
        if self.with_label:
            folders = [name for name in find_folders(self.img_prefix)[0] if not is_hidden(name)]
            numbers = self.folder_to_idx = self._numbered(folders)
        samples, empty = get_samples(self.img_prefix, numbers, is_wanted)
        where, left_out = printable(self.img_prefix), count_by_ending(others)
        if not samples:
            raise UsageError(
                f'{where} has no {"folders with " * self.with_label}{sorted(self.extensions)} '
                "files. Put each class's images in a folder of its own, or name a list in "
                f'ann_file. {left_out}'
            )
        if left_out:
            log.warn(f'in {where}, {left_out} extensions=[...] sets the endings that count.')
        if empty:
            log.warn(f'in {where}, the class folders {sorted(empty)} hold no image.')
        join = functools.partial(self._backend.join_path, self.img_prefix)
        if not self.with_label:
            return [dict(img_path=join(name)) for name in samples]
        return [dict(img_path=join(name), gt_label=label) for name, label in samples]

    def _numbered(self, folders: list[str]) -> dict[str, int]:
        """Each folder's label: by its name if all are classes, or else by its sorted position."""
        if self.CLASSES is None:
            openmmlab.set_classes(self, tuple(map(_composed, folders)))
        by_name = {_composed(name): index for index, name in enumerate(self.CLASSES)}
        named = [by_name.get(_composed(folder)) for folder in folders]
        if None not in named:
            return {folder: by_name[_composed(folder)] for folder in folders}
        if len(folders) == len(self.CLASSES) and all(n in (None, k) for k, n in enumerate(named)):
            return {folder: index for index, folder in enumerate(folders)}
        stray = folders[named.index(None)]
        raise UsageError(
            f'In {self.img_prefix}, the folder {stray!r} is not one of the classes '
            f'{list(by_name)[:20]}.{suggest(stray, by_name)} Rename it, or mend classes.'
        )

    def _is_image(self, name: str) -> bool:
        return name.lower().endswith((*self.extensions, *IMAGE_ENDINGS)) or self._exists(name)

    def _exists(self, name: str) -> bool:
        return bool(name) and os.path.isfile(self._locate(name.replace('\\', '/')))

    def _completed(self, names_by_stem: Callable, name: str) -> str | None:
        """The file that an id with no ending stands for."""
        folder, stem = os.path.split(name.replace('\\', '/'))
        found = names_by_stem(folder).get(_composed(stem), ())
        if len(found) > 1:
            raise UsageError(f'could mean any of {sorted(found)}. Give the name its ending.')
        return os.path.join(folder, found[0]) if found else None

    def _names_by_stem(self, folder: str) -> dict[str, list[str]]:
        names, path = defaultdict(list), self._locate(folder) or '.'
        for name in filter(self.is_valid_file, os.listdir(path) if os.path.isdir(path) else ()):
            names[_composed(os.path.splitext(name)[0])].append(name)
        return names

    def _locate(self, name: str) -> str:
        path = self._backend.join_path(self.img_prefix, name)
        if path.isascii():
            return path
        # macOS and Windows spell an accented letter with different code points.
        forms = [unicodedata.normalize(form, name) for form in ('NFC', 'NFD')]
        spellings = [path, *(self._backend.join_path(self.img_prefix, form) for form in forms)]
        return next(filter(os.path.exists, spellings), path)

    def _labels(self, entries: list[Entry]) -> list[int]:
        classes = [_composed(name) for name in self.CLASSES or ()]
        by_name = {name: index for index, name in enumerate(classes)}
        labels, outside = [], []
        for entry in entries:
            label, where = _composed(entry.label), f'{self.ann_file}, line {entry.line}'
            label = label if label in by_name else _COMMENT.sub('', label)
            number = int(whole[1]) if (whole := _INTEGER.fullmatch(label)) else None
            named = by_name.get(label if number is None else str(number), by_name.get(label))
            if number is None and named is None:
                raise UsageError(f'{where}: {_unknown_label(label, classes, entries)}')
            if number is not None and named not in (None, number):
                raise UsageError(
                    f'{where}: label {label} could be the class of that name, which has index '
                    f'{named}, or the class of that index. Give the classes names that are not '
                    'numbers, and use either the names or the indices in the list.'
                )
            if number is not None and classes and not 0 <= number < len(classes):
                outside.append(f'{where}: label {number}')
            labels.append(by_name[label] if number is None else number)
        if outside:  # a loss may ignore them
            log.warn(
                f'{outside[0]} is out of range, as are {len(outside) - 1} more; the {len(classes)} '
                f'classes are numbered 0 to {len(classes) - 1}.'
            )
        return labels


def _composed(name: object) -> str:
    return unicodedata.normalize('NFC', str(name))


def _unknown_label(label: str, classes: list[str], entries: list[Entry]) -> str:
    label = label[:200]
    if _NUMBERS.fullmatch(label):
        return f'{label!r} is not one whole number. A list holds one label per image.'
    if classes:
        return f'{label!r} is not one of the classes {classes[:20]}.{suggest(label, classes)}'
    names = sorted({_COMMENT.sub('', entry.label[:200]) for entry in entries})
    return (
        f'the label {label!r} is a name, and nothing says which index it has. Add '
        f'classes={names[:50]} to the config of every dataset, in the order that you want.'
    )
