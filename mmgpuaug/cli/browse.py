"""Draw a contact sheet of what the model receives: a row per sample, a column per step."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config

from ..engine.inspection import loader_of, preprocessed, quiet_runner, trial_size
from ..engine.numbering import names_in
from ..engine.verification.stock import Stock
from ..errors import UsageError, type_name
from ..guards.parts import preprocessor_of
from ..networks import ViewingStep
from ..verification.differences import model_inputs
from ..verification.snapshots import Snapshot, Snapshots
from .common import config_parser, load_config, positive
from .pictures import Cell, add_annotations, contact_sheet, model_input, network_cell, step_cell


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('browse', __doc__)
    parser.add_argument('--phase', choices=('train', 'val', 'test'), default='train')
    parser.add_argument('-n', '--number', type=positive, default=6, help='rows, up to 64')
    parser.add_argument('-o', '--out', type=Path, default=Path('browse.png'))
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument(
        '--stock', action='store_true', help="add stock's result from the same seeds"
    )
    args = parser.parse_args(arguments)
    if args.number > 64:
        raise UsageError(f'-n {args.number} is past the limit of 64 rows; vary --seed instead.')
    cfg = load_config(args)
    cfg.randomness = dict(seed=args.seed)
    rows = sheet_rows(cfg, args.phase, args.number, args.stock)
    contact_sheet(rows, args.out)
    print(f'Wrote {args.out}')


def sheet_rows(cfg: Config, phase: str, number: int, stock: bool = False) -> list[list[Cell]]:
    sampler, size = dict(type='DefaultSampler', shuffle=True), trial_size(cfg, phase, number)
    changes = dict(sampler=sampler, batch_sampler=None, drop_last=False, num_workers=0)
    found, training = list[list[Cell]](), phase == 'train'
    with quiet_runner(cfg) as runner:
        loader = loader_of(runner, phase, batch_size=size, **changes)
        loader.watch = snapshots = Snapshots(deepest=1)
        classes = names_in(getattr(loader.dataset, 'metainfo', None))
        preprocessor, key = preprocessor_of(runner), copy.copy(loader.keys).for_pass()
        theirs, indices = Stock(runner, loader) if stock else None, iter(loader.sampler)
        for batch in itertools.islice(loader, number // size):
            results = preprocessed(preprocessor, batch, training)
            if isinstance(results[0]['data_samples'], Mapping):
                raise UsageError(
                    f'browse draws one image for each sample, and {type_name(preprocessor)} gives '
                    'a batch for each branch.'
                )
            watched = snapshots.take(len(results[0]['data_samples']))
            rows = [_step_cells(own, loader.options.new_kernels) for own in watched]
            shown = {'model input': results}
            if theirs is not None:
                own = itertools.islice(indices, size)
                samples = [theirs.fetch(index, key, row).require() for row, index in enumerate(own)]
                shown['stock'] = preprocessed(preprocessor, theirs.collate(samples), training)
            last = [next((s for s in own[::-1] if s.image is not None), None) for own in watched]
            for title, views in shown.items():
                _add_inputs(rows, title, views, preprocessor, classes, last, not training)
            found, key = found + rows, key._replace(batch=key.batch + 1)
    return found


def _step_cells(snapshots: Sequence[Snapshot], new_kernels: Any) -> list[Cell]:
    """Of a pipeline that has run several times for one sample, the last run is shown."""
    cells: dict[Any, list[Cell]] = {}
    before, source = None, None
    for snapshot in snapshots:
        step = snapshot.step
        if step is None:
            before = None
        if snapshot.image is None:
            continue
        if before is None:
            source = step_cell('source', snapshot)
            cells['source'] = [source]
        elif snapshot.name.startswith('Load') and source is not None:  # annotations are its own
            source.targets.update(step_cell('', snapshot).targets)
        else:
            looks = isinstance(step, ViewingStep) and not step.shares_with(before.step)
            network = [network_cell(step, before, new_kernels)] if looks else []
            cells[id(step)] = [*network, step_cell(snapshot.name, snapshot)]
        before = snapshot
    return [cell for own in cells.values() for cell in own]


def _add_inputs(
    rows: list[list[Cell]],
    title: str,
    results: list[dict],
    preprocessor: Any,
    classes: Sequence[str],
    last: Sequence[Snapshot | None],
    at_source_size: bool,
) -> None:
    """A cell for each view of each sample. ``last`` has each one's last image before the pack."""
    for row, views, before in zip(rows, model_inputs(results, len(rows)), last, strict=True):
        for number, (pixels, sample, view, _) in enumerate(views, 1):
            name = title if view is None and len(views) == 1 else f'{title}, view {number}'
            row.append(model_input(name, pixels, sample, preprocessor, classes, view, before))
            add_annotations(row[-1], sample, classes, at_source_size)
