"""Works out, from their names, which numbers a dataset's classes have in a trained model."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import suggest


@dataclass(frozen=True)
class ClassNames:
    """What a dataset calls its labels.

    Attributes:
        classes: Those of its metainfo, in the order of their labels.
        folders: The label of each class folder, if it reads such folders. These say more than
            ``classes``: stock numbers the folders in sorted order, whatever ``classes`` lists.
    """

    classes: list[str] = field(default_factory=list)
    folders: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Any) -> ClassNames:
        folders = getattr(dataset, 'folder_to_idx', None)
        pairs = folders.items() if isinstance(folders, Mapping) else ()
        return cls(
            names_in(getattr(dataset, 'metainfo', None)),
            {str(name): int(label) for name, label in pairs},
        )

    def shown(self) -> list[str]:
        """A name for each label, for people."""
        if self.folders.keys() == set(self.classes):
            return sorted(self.folders, key=self.folders.__getitem__)
        return self.classes


@dataclass(frozen=True)
class Match:
    """A dataset's labels beside the ones that a model was taught.

    Attributes:
        taught, given: The name of each label, in the model and in the dataset.
        labels: For each of the dataset's labels, the model's label of that name. It lacks the
            names that the model does not know, or has at several other places.
    """

    taught: dict[int, str]
    given: dict[int, str]
    labels: dict[int, int]

    @classmethod
    def of(cls, taught: ClassNames, given: ClassNames) -> Match:
        """Folders are compared first. Two sets with no name in common say nothing of each other."""
        classes, folders = list(enumerate(taught.classes)), _by_label(taught.folders)
        for own, tables in (
            (_by_label(given.folders), (folders, classes)),
            (list(enumerate(given.classes)), (classes, folders)),
        ):
            places: dict[Any, list[int]] = {}
            for table in reversed(tables):
                places.update(_places(table))
            if any(_key(name) in places for _, name in own):
                labels = {}
                for label, name in own:
                    found = places.get(name) or places.get(_key(name), [])
                    if label in found or len(found) == 1:
                        labels[label] = label if label in found else found[0]
                return cls(dict(tables[1] + tables[0]), dict(own), labels)
        return cls({}, {}, {})

    @property
    def moved(self) -> list[int]:
        """The dataset's labels whose names the model has at another place."""
        return [label for label, theirs in self.labels.items() if label != theirs]

    @property
    def strangers(self) -> list[int]:
        """The dataset's labels whose names give no one label of the model."""
        return [label for label in self.given if label not in self.labels]

    def among(self, used: Collection[int]) -> Match:
        """Without the classes that have no sample."""
        given = {label: name for label, name in self.given.items() if label in used}
        return Match(self.taught, given, {k: v for k, v in self.labels.items() if k in used})

    def strangers_keep_their_places(self) -> bool:
        """Whether they can be the model's classes under other names, or new ones after those."""
        return not self.moved and len(self.given) >= len(self.taught)

    def describe(self, label: int, teacher: str, loader: str) -> str:
        name = self.given[label]
        if label in self.labels:
            return (
                f'the class {name!r} is number {self.labels[label]} in {teacher} and number '
                f'{label} in {loader}.'
            )
        if name in self.taught.values():
            return f'{loader} has the class {name!r}, and {teacher} has several of that name.'
        return (
            f'{loader} has the class {name!r}, and {teacher} does not.'
            f'{suggest(name, self.taught.values())}'
        )


def names_in(metainfo: Any) -> list[str]:
    """The class names of a dataset's or a checkpoint's metainfo; it may have none."""
    names = metainfo.get('classes') if isinstance(metainfo, Mapping) else None
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def _by_label(folders: Mapping[str, int]) -> list[tuple[int, str]]:
    return [(label, name) for name, label in folders.items()]


def _places(table: list[tuple[int, str]]) -> dict[Any, list[int]]:
    """The labels of each name: under its exact spelling, and under its :func:`_key`."""
    places: dict[Any, list[int]] = {}
    for label, name in table:
        for key in (name, _key(name)):
            places.setdefault(key, []).append(label)
    return places


def _key(name: str) -> tuple[str]:
    """macOS and Windows ignore a folder's letter case, and spell its accents differently."""
    return (unicodedata.normalize('NFC', name).casefold(),)
