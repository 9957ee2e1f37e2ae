"""Classify files with a trained checkpoint, and write a CSV row for each."""

from __future__ import annotations

import csv
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmpretrain.structures import MultiTaskDataSample
from rich.console import Console
from rich.progress import track

from ..engine.class_names import Teacher
from ..engine.inspection import load_checkpoint, quiet_runner
from ..engine.prediction import predictions
from ..errors import UsageError
from ..files.formats import count_by_ending, is_hidden, readable_endings
from . import plain_message
from .common import config_parser, kernels_line, load_config, positive

_HEADER = ('file', 'class', 'label', 'score', 'x0', 'y0', 'x1', 'y1', 'error')
_FORMULA_STARTS = ('=', '+', '-', '@', '\t', '\r')


def main(arguments: Sequence[str]) -> int:
    parser = config_parser('predict', __doc__)
    parser.add_argument('checkpoint')
    parser.add_argument('inputs', nargs='+', help='image files, or folders to search')
    parser.add_argument('-o', '--out', type=Path, default=Path('predictions.csv'))
    parser.add_argument('--batch-size', type=positive, help="by default, the test loader's")
    args = parser.parse_args(arguments)
    if args.out.suffix.lower() != '.csv':
        raise UsageError(f'-o {args.out} must end in .csv.')
    paths, failed = _files(args.inputs), 0
    draft = args.out.with_name(f'{args.out.name}.{os.getpid()}.draft')
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with (
            draft.open('w', newline='', encoding='utf-8', errors='backslashreplace') as file,
            quiet_runner(load_config(args)) as runner,
        ):
            names = Teacher.of_checkpoint(load_checkpoint(runner, args.checkpoint)).names.shown()
            print(kernels_line(runner), file=sys.stderr)
            writer = csv.writer(file)
            writer.writerow(_HEADER)
            found = predictions(runner, paths, args.batch_size)
            progress = track(found, 'predict', len(paths), console=Console(stderr=True))
            for sample, path in zip(progress, paths, strict=True):
                failed += isinstance(sample, Exception)
                # A spreadsheet would run a cell that starts like a formula.
                writer.writerow(
                    ['./' * path.startswith(_FORMULA_STARTS) + path, *_cells(sample, names)]
                )
        os.replace(draft, args.out)
    except OSError as error:
        if error.filename is not None and Path(error.filename) not in (draft, args.out.parent):
            raise
        raise UsageError(f'Cannot write {args.out}: {error.strerror}.') from error
    finally:
        if os.path.exists(draft):
            draft.unlink()
    print(f'Wrote {args.out}: {len(paths) - failed} file(s) classified, {failed} with an error.')
    return int(failed == len(paths))


def _files(inputs: Sequence[str]) -> list[str]:
    paths, endings = [], readable_endings()
    others: list[str] = []
    for given in inputs:
        if not os.path.isdir(given):
            paths.append(given)
            continue
        for folder, folders, names in os.walk(given, followlinks=True):
            folders[:] = sorted(name for name in folders if not is_hidden(name))
            shown = sorted(name for name in names if not is_hidden(name))
            images = [name for name in shown if name.lower().endswith(endings)]
            paths += [os.path.join(folder, name) for name in images]
            others += set(shown).difference(images)
    if not paths:
        raise UsageError(
            f'{", ".join(inputs)}: no file there ends in one of {list(endings)}. '
            f'{count_by_ending(others)}'
        )
    if others:
        print(count_by_ending(others), 'A file that you name is always tried.', file=sys.stderr)
    return paths


def _cells(sample: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(sample, Exception):
        kind = '' if isinstance(sample, UsageError) else f'{type(sample).__name__}: '
        problem = (kind + plain_message(sample)).partition('. Mend or remove the file')[0]
        return [*[''] * (len(_HEADER) - 2), _as_text(problem)]
    several = isinstance(sample, MultiTaskDataSample)
    tasks = dict(sample.items()) if several else {'': sample}
    classes, labels, scores = [], [], []
    for task, one in tasks.items():
        if 'pred_label' not in one:
            raise UsageError('The model gives no pred_label. predict serves classifiers.')
        for label in one.pred_label.tolist():
            named = names[label] if label < len(names) and not several else str(label)
            classes.append(f'{task}: {named}' if several else named)
            labels.append(str(label))
            scores.append(f'{float(one.pred_score[label]):.6f}')
    found = sample.get('source_crop', next(iter(tasks.values())).get('source_crop'))
    box = [''] * 4 if found is None else [round(float(edge)) for edge in found]
    return [_as_text(';'.join(classes)), ';'.join(labels), ';'.join(scores), *box, '']


def _as_text(cell: str) -> str:
    return "'" * cell.startswith(_FORMULA_STARTS) + cell
