"""Checks every file, label and annotation."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ... import log
from ...engine.class_names import is_retriever
from ...engine.scan import Scan, left_out, scan, skips_bad_files
from ...files.formats import count_by_ending
from ...guards.parts import preprocessor_of
from ...loader.names import phase_of
from .findings import Findings


def scan_files(runner: Any, name: str, loader: Any, findings: Findings) -> None:
    """``name`` is the loader's, such as ``'train'`` or ``'val.day'``."""
    dataset, load, trains = loader.dataset, loader.options.load, phase_of(name) == 'train'
    unseen_classes = not trains and is_retriever(runner)
    preprocessor = preprocessor_of(runner)
    one_hot = getattr(preprocessor, 'to_onehot', False)
    indices = one_hot or getattr(preprocessor, 'check_labels', False)
    classes = preprocessor.num_classes if indices and not unseen_classes else None
    if others := count_by_ending(left_out(dataset)):
        findings.advice.append(
            f"In {name}'s class folders, {others} type='ImageListDataset' reads more endings."
        )
    found = scan(dataset, load, classes, one_hot)
    _show(found)
    if found.files and trains and skips_bad_files(dataset, load):
        findings.advice.append(f'{len(found.files)} file(s) of {name} will be skipped.')
    elif found.files:
        findings.fail(f'{len(found.files)} file(s) of {name} cannot be read. Mend or remove them.')
    if found.labels:
        problem = f'{len(found.labels)} sample(s) of {name} have labels outside 0 to {classes - 1}.'  # type: ignore[operator]
        (findings.fail if one_hot or trains else findings.advice.append)(problem)
    if found.annotations:
        findings.fail(
            f'The annotations of {len(found.annotations)} sample(s) of {name} cannot be loaded. '
            'Mend or remove them.'
        )
    # Stock runs with most of these, and a later step of the user's may mend any of them.
    for kind, count in Counter(misfit.kind for _, misfit in found.misfits).items():
        findings.advice.append(f'In {count} sample(s) of {name}, {kind}. They are listed above.')


def _show(found: Scan) -> None:
    misfits = [(sample, misfit.cause) for sample, misfit in found.misfits]
    print(
        f'{len(found.files)} unreadable file(s), {len(found.labels)} sample(s) with a label out '
        'of range.'
    )
    if annotated := len(dict(found.annotations + misfits)):
        print(f'{annotated} sample(s) with annotations that cannot be loaded, or do not fit.')
    if found.unopened:
        print(f"{found.unopened} image(s) were not opened, for want of stock's LoadImageFromFile.")
    if rows := found.files + found.labels + found.annotations + misfits:
        print(log.table(('sample', 'problem'), rows))
