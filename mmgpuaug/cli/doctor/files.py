"""Checks every file and label."""

from __future__ import annotations

from typing import Any

from ... import log
from ...engine.class_names import is_retriever
from ...engine.scan import left_out, scan, skips_bad_files
from ...files.formats import count_by_ending
from ...guards.memory import unwrapped
from .findings import Findings


def scan_files(runner: Any, phase: str, loader: Any, findings: Findings) -> None:
    dataset, load = loader.dataset, loader.options.load
    unseen_classes = phase != 'train' and is_retriever(runner)
    preprocessor = unwrapped(runner).data_preprocessor
    one_hot = getattr(preprocessor, 'to_onehot', False)
    indices = one_hot or getattr(preprocessor, 'check_labels', False)
    classes = preprocessor.num_classes if indices and not unseen_classes else None
    if others := count_by_ending(left_out(dataset)):
        findings.advice.append(
            f"In {phase}'s class folders, {others} type='ImageListDataset' reads more endings."
        )
    files, labels = scan(dataset, load, classes, one_hot)
    print(f'{len(files)} unreadable file(s), {len(labels)} sample(s) with a label out of range.')
    if files or labels:
        print(log.table(('sample', 'problem'), files + labels))
    if files and phase == 'train' and skips_bad_files(dataset, load):
        findings.advice.append(f'{len(files)} file(s) of train will be skipped.')
    elif files:
        findings.fail(f'{len(files)} file(s) of {phase} cannot be read. Mend or remove them.')
    if labels:
        problem = f'{len(labels)} sample(s) of {phase} have labels outside 0 to {classes - 1}.'  # type: ignore[operator]
        (findings.fail if one_hot or phase == 'train' else findings.advice.append)(problem)
