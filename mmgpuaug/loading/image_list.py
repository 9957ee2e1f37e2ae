"""A dataset for image lists as they are really typed."""

from __future__ import annotations

import os
import re
import unicodedata
from typing import Any

from mmengine import fileio
from mmengine.registry import DATASETS
from mmpretrain.datasets import CustomDataset

from ..errors import UsageError, suggest
from .list_file import Entry, decode_text, parse_list

EXTENSIONS = ('.jpg', '.jpeg', '.png', '.ppm', '.bmp', '.pgm', '.tif', '.tiff', '.webp', '.gif')
_INTEGER = re.compile(r'[-+]?\d+(\.0*)?')
_NUMBERS = re.compile(r'[-+\d.,\s]+')


@DATASETS.register_module()
class ImageListDataset(CustomDataset):
    """``CustomDataset`` that is not thrown by how its list was saved.

    A line holds a file name and a label, separated by spaces, a tab, a comma or a semicolon.
    Blank lines, ``#`` comments, a header row, quotes, backslashes, any line ending and UTF-8 or
    UTF-16 make no difference. A label is a class's index or its name. Without ``ann_file`` the
    dataset is a folder per class, as in stock.

    Args:
        encoding: The list's encoding, if it is neither UTF-8 nor UTF-16.
        **kwargs: Those of ``CustomDataset``. Labels that are names need ``classes``, so that every
            list numbers them alike.
    """

    def __init__(self, *args: Any, encoding: str | None = None, **kwargs: Any) -> None:
        self.encoding = encoding
        super().__init__(*args, **{'extensions': EXTENSIONS, **kwargs})

    def load_data_list(self) -> list[dict]:
        try:
            if not self.ann_file:
                return super().load_data_list()
            text = decode_text(fileio.get(self.ann_file), self.ann_file, self.encoding)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise UsageError(
                f"Cannot read {error.filename}: {error.strerror}. Check the dataset's data_root, "
                'data_prefix and ann_file.'
            ) from None
        self._backend = fileio.get_file_backend(self.img_prefix, enable_singleton=True)
        entries = parse_list(text, self.ann_file, self._is_image, self.with_label)
        infos: list[dict] = [dict(img_path=self._locate(entry.path)) for entry in entries]
        if self.with_label:
            for info, label in zip(infos, self._labels(entries), strict=True):
                info['gt_label'] = label
        return infos

    def _is_image(self, name: str) -> bool:
        return self.is_valid_file(name) or (
            bool(name) and os.path.isfile(self._locate(name.replace('\\', '/')))
        )

    def _locate(self, name: str) -> str:
        path = self._backend.join_path(self.img_prefix, name)
        if path.isascii():
            return path
        # macOS and Windows spell an accented letter with different code points.
        forms = [unicodedata.normalize(form, name) for form in ('NFC', 'NFD')]
        spellings = [path, *(self._backend.join_path(self.img_prefix, form) for form in forms)]
        return next(filter(os.path.exists, spellings), path)

    def _labels(self, entries: list[Entry]) -> list[int]:
        classes = [unicodedata.normalize('NFC', str(name)) for name in self.CLASSES or ()]
        by_name = {name: index for index, name in enumerate(classes)}
        labels = []
        for entry in entries:
            label, where = (
                unicodedata.normalize('NFC', entry.label),
                f'{self.ann_file}, line {entry.line}',
            )
            number = int(float(label)) if _INTEGER.fullmatch(label) else None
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
                raise UsageError(
                    f'{where}: label {number} is out of range; the {len(classes)} classes are '
                    f'numbered 0 to {len(classes) - 1}.'
                )
            labels.append(by_name[label] if number is None else number)
        return labels


def _unknown_label(label: str, classes: list[str], entries: list[Entry]) -> str:
    if _NUMBERS.fullmatch(label):
        return f'{label!r} is not one whole number. A list holds one label per image.'
    if classes:
        return f'{label!r} is not one of the classes {classes[:20]}.{suggest(label, classes)}'
    names = sorted({entry.label for entry in entries})
    return (
        f'the label {label!r} is a name, and nothing says which index it has. Add '
        f'classes={names[:50]} to the config of every dataset, in the order that you want.'
    )
