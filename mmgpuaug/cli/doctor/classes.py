"""The class names of each dataset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import log
from ...engine.class_names import ClassNamesHook, Teacher
from ...engine.numbering import names_in
from ...errors import UsageError
from ...loader import phase_of
from .findings import Findings

_NAMED = 8  # classes that are shown


def check_classes(runner: Any, names: list[str], loader: Callable, findings: Findings) -> None:
    """Show the classes of the loaders ``names``, and match them as the run would."""
    hook = next((one for one in runner.hooks if isinstance(one, ClassNamesHook)), None)
    rows, trains = [], []
    for name in names:
        built = loader(name)
        classes = names_in(getattr(built.dataset, 'metainfo', None))
        shown = ', '.join(classes[:_NAMED]) + ', ...' * (len(classes) > _NAMED)
        rows.append((name, len(classes), shown))
        if phase_of(name) == 'train':
            trains.append(built)
        elif hook is not None:
            teacher = Teacher.of_loaders(trains) if trains else hook.teacher
            try:
                changes, doubts = teacher.teach(runner, name, built, hook.always)
                findings.advice += [f'In {name}, {line}' for line in changes + doubts]
            except UsageError as error:
                findings.fail(str(error))
    print(log.table(('dataset', 'names', 'in the order of their labels'), rows))
