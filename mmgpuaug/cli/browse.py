"""Draw a contact sheet of what the model receives: a row per sample, a column per step."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.runner import Runner

from ..engine.inspection import loader_of, quiet_runner
from ..errors import UsageError
from ..guards.memory import unwrapped
from ..loading import stage
from ..pictures import Cell, contact_sheet, crop_cell, model_input, step_cell
from ..structures import PackedBatch
from ..transforms import BatchPlan, ModelCrop
from .common import config_parser, load_config, positive


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('browse', __doc__)
    parser.add_argument('--phase', choices=('train', 'val', 'test'), default='train')
    parser.add_argument('-n', '--number', type=positive, default=6, help='rows, up to 64')
    parser.add_argument('-o', '--out', type=Path, default=Path('browse.png'))
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument(
        '--stock', action='store_true', help='add the stock result, which makes its own draws'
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
    with quiet_runner(cfg) as runner:
        batch, classes = _batch(runner, phase, number)
        preprocessor = unwrapped(runner).data_preprocessor
        rows: list[list[Cell]] = [[] for _ in batch['data_samples']]
        if isinstance(batch['inputs'], PackedBatch):
            batch['inputs'] = stage(batch['inputs'], preprocessor.device)
            rows = _steps(preprocessor, batch['inputs'], batch['data_samples'])
        _add_inputs(rows, 'model input', preprocessor, batch, phase, classes)
    if stock:
        with quiet_runner(cfg, Runner) as runner:
            batch, classes = _batch(runner, phase, number)
            _add_inputs(rows, 'stock', unwrapped(runner).data_preprocessor, batch, phase, classes)
    return rows


def _batch(runner: Any, phase: str, number: int) -> tuple[dict, Sequence[str]]:
    sampler = dict(type='DefaultSampler', shuffle=True)
    changes = dict(sampler=sampler, batch_sampler=None, drop_last=False, num_workers=0)
    loader = loader_of(runner, phase, batch_size=number, **changes)
    return next(iter(loader)), getattr(loader.dataset, 'metainfo', {}).get('classes') or ()


def _add_inputs(
    rows: list[list[Cell]],
    title: str,
    preprocessor: Any,
    batch: dict,
    phase: str,
    classes: Sequence,
) -> None:
    result = preprocessor(batch, phase == 'train')
    for row, pixels, sample in zip(rows, result['inputs'], result['data_samples'], strict=True):
        row.append(model_input(title, pixels, sample, preprocessor, classes))


@torch.no_grad()
def _steps(preprocessor: Any, batch: PackedBatch, samples: list) -> list[list[Cell]]:
    """The batch after each step. Every prefix is planned afresh with the draws of the real call."""
    if len(set(batch.pipelines)) > 1:  # a prefix of one pipeline would shift the next one's draws
        return [[cell] for cell in step_cell('source', _plan(preprocessor, batch, samples, []))]
    steps = preprocessor.pipelines[batch.pipelines[0]].steps
    columns = [step_cell('source', _plan(preprocessor, batch, samples, []))]
    for position, step in enumerate(steps):
        if isinstance(step, ModelCrop):
            columns.append(crop_cell(step, _plan(preprocessor, batch, samples, steps[:position])))
        plan = _plan(preprocessor, batch, samples, steps[: position + 1])
        columns.append(step_cell(type(step).__name__, plan))
    return [list(row) for row in zip(*columns, strict=True)]


def _plan(preprocessor: Any, batch: PackedBatch, samples: list, steps: list) -> BatchPlan:
    plan = copy.deepcopy(preprocessor).empty_plan(batch, samples)  # the copy counts the call
    plan.apply(steps, np.arange(len(batch)))
    return plan
