"""Draw a contact sheet of what the model receives: a row per sample, a column per step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.runner import Runner

from ..engine.inspection import loader_of, quiet_runner, whole_batch
from ..errors import UsageError
from ..feed import PackedBatch
from ..feed.steps import type_name
from ..guards.memory import unwrapped
from ..networks import ViewingStep
from ..pictures import Cell, contact_sheet, model_input, network_cell, step_cell
from ..preprocessor.barriers import Job
from ..structures import Pixel
from ..transforms import Track
from ..transforms.base import Form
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
        pixel = None
        if isinstance(batch['inputs'], PackedBatch):
            job = preprocessor.job(batch['inputs'], batch['data_samples'], phase == 'train')
            batch['inputs'].key, (rows, pixel) = job.key, _steps(job, preprocessor)
        _add_inputs(rows, 'model input', preprocessor, batch, phase, classes, pixel)
    if stock:
        with quiet_runner(cfg, Runner) as runner:
            batch, classes = _batch(runner, phase, number)
            _add_inputs(rows, 'stock', unwrapped(runner).data_preprocessor, batch, phase, classes)
    return rows


def _batch(runner: Any, phase: str, number: int) -> tuple[dict, Sequence[str]]:
    sampler = dict(type='DefaultSampler', shuffle=True)
    changes = dict(sampler=sampler, batch_sampler=None, drop_last=False, num_workers=0)
    loader = loader_of(runner, phase, batch_size=number, **changes)
    return whole_batch(loader), getattr(loader.dataset, 'metainfo', {}).get('classes') or ()


def _add_inputs(
    rows: list[list[Cell]],
    title: str,
    preprocessor: Any,
    batch: dict,
    phase: str,
    classes: Sequence,
    pixel: Pixel | None = None,
) -> None:
    result = preprocessor(batch, phase == 'train')
    inputs = result['inputs']
    has_views = isinstance(inputs, list) or inputs.ndim == 5
    for view, images in enumerate(inputs) if has_views else [(None, inputs)]:
        name = title if view is None else f'{title}, view {view + 1}'
        for row, pixels, sample in zip(rows, images, result['data_samples'], strict=True):
            row.append(model_input(name, pixels, sample, preprocessor, classes, view, pixel))


@torch.no_grad()
def _steps(job: Any, preprocessor: Any) -> tuple[list[list[Cell]], Pixel | None]:
    """The batch after each step, by replaying its plan, and the kind of pixel that they leave.

    A row shows its own pipeline's steps. Views are left to the columns of the model's input.
    """
    rows = [[cell] for cell in step_cell('source', job, 0)]

    def add(track: Track, column: list[Cell]) -> None:
        for row in track.rows:
            rows[row].append(column[row])

    while isinstance(job, Job):
        for track in job.tracks:
            own = replace(job, tracks=[track])
            for position in range(track.start, track.host_steps.start):
                step, before = track.steps[position], track.steps[track.start : position][-1:]
                if step._form_after(Form.ARRAY) is Form.VIEWS:
                    break
                if isinstance(step, ViewingStep) and not any(map(step.shares_with, before)):
                    add(track, network_cell(step, own, position))
                add(track, step_cell(type_name(step), own, position + 1))
        if not job.has_host_steps:
            break
        tracks, job = job.tracks, preprocessor.job_after_host_steps(job)
        for track in (track for track in tracks if track.host_steps and isinstance(job, Job)):
            title = ' + '.join(type_name(track.steps[position]) for position in track.host_steps)
            add(track, step_cell(title, job, 0))
    if not isinstance(job, Job):
        return rows, None
    plan = job.replay(max(len(track.steps) for track in job.tracks))[0]
    return rows, plan.pixel
