"""Check that the same seed gives stock's sample. Exits non-zero past the documented bounds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config

from ..engine import config_tree
from ..engine.inspection import distinct_loaders, loader_names, quiet_runner
from ..engine.verification import verify
from ..errors import UsageError
from ..guards.parts import preprocessor_of
from ..loader import phase_of
from ..verification.report import Report, text_of
from .common import config_parser, kernels_line, load_config, positive
from .pictures import (
    Cell,
    add_annotations,
    check_ending,
    contact_sheet,
    model_input,
    step_cell,
)


def main(arguments: Sequence[str]) -> int:
    parser = config_parser('verify', __doc__)
    parser.add_argument('--phase', choices=('train', 'val', 'test'), help='by default, each')
    parser.add_argument(
        '-n', '--number', type=positive, default=16, help='images of each loader; each runs twice'
    )
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--tta', action='store_true', help="test with the config's tta_pipeline")
    parser.add_argument('-o', '--out', type=Path, default=Path('verify.png'), help='the worst pair')
    args = parser.parse_args(arguments)
    check_ending(args.out)
    cfg = load_config(args)
    cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': args.seed}
    if args.tta:
        _use_tta(cfg)
    phase = args.phase or ('test' if args.tta else None)
    names = (loader_names(cfg, [phase]) or [phase]) if phase else distinct_loaders(cfg)
    if not names:
        raise UsageError(
            f'{args.config} has no train_dataloader, val_dataloader or test_dataloader.'
        )
    with quiet_runner(cfg, level='ERROR') as runner:
        print(kernels_line(runner), flush=True)
        reports = verify(runner, names, args.number)
        print(text_of(reports))
        rows = _worst_pair(reports, preprocessor_of(runner))
    if rows:
        contact_sheet(rows, args.out)
        print(f'The worst pair is in {args.out}.')
    return int(not all(report.passes for report in reports))


def _use_tta(cfg: Config) -> None:
    loaders = config_tree.loaders_in(cfg.get('test_dataloader'), 'test').values()
    sites = [site for loader in loaders for site in config_tree.sites(loader['dataset'], '')]
    if not (sites and cfg.get('tta_pipeline')):
        raise UsageError('--tta needs a tta_pipeline, and a test_dataloader that has a pipeline.')
    for site in sites:
        site.holder[site.key] = cfg.tta_pipeline


def _worst_pair(reports: Sequence[Report], preprocessor: Any) -> list[list[Cell]]:
    """A row for the step at which it departs, if it does, and one for the model's input."""
    drawn = [(v, phase_of(r.name)) for r in reports for v in r.verdicts if v.inputs or v.steps]
    if not drawn:
        return []
    verdict, phase = max(drawn, key=lambda one: one[0].badness)
    pairs = []
    if verdict.steps and all(one.image is not None for one in verdict.steps):
        pairs.append([step_cell(f'after {one.name}', one) for one in verdict.steps])
    if verdict.inputs:
        pairs.append([])
        for pixels, sample, view, _ in verdict.inputs:
            pairs[-1].append(model_input('model input', pixels, sample, preprocessor, (), view))
            add_annotations(pairs[-1][-1], sample, (), at_source_size=phase != 'train')
    for ours, theirs in pairs:
        ours.title, theirs.title = f'mmgpuaug\n{ours.title}', f'stock\n{theirs.title}'
        theirs.targets = {k: v for k, v in theirs.targets.items() if k not in verdict.left_behind}
    return [[theirs, ours, *_difference(ours, theirs)] for ours, theirs in pairs]


def _difference(ours: Cell, theirs: Cell) -> list[Cell]:
    if ours.image.shape != theirs.image.shape:
        return []
    gaps = np.abs(ours.image.astype(int) - theirs.image).max(axis=2, keepdims=True)
    stretched = (gaps * 255 // max(gaps.max(), 1)).astype(np.uint8)
    return [Cell('difference', stretched, f'white is {gaps.max()}' if gaps.any() else 'none')]
