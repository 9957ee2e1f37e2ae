"""Draw a contact sheet of what the model receives: a row per sample, a column per step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.runner import Runner

from ..engine import GpuAugRunner
from ..engine.inspection import loader_of, quiet_runner, trial_size, whole_batches
from ..errors import UsageError
from ..feed import PackedBatch
from ..feed.steps import type_name
from ..guards.memory import unwrapped
from ..networks import ViewingStep
from ..pictures import Cell, add_annotations, contact_sheet, model_input, network_cell, step_cell
from ..plan import Paste, Pick, Pixel
from ..preprocessor.barriers import Job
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
    rows = _rows(cfg, GpuAugRunner, 'model input', phase, number)
    others = _rows(cfg, Runner, 'stock', phase, number) if stock else [[]] * len(rows)
    return [row + other for row, other in zip(rows, others, strict=True)]


def _rows(cfg: Config, cls: type[Runner], title: str, phase: str, number: int) -> list[list[Cell]]:
    sampler, size = dict(type='DefaultSampler', shuffle=True), trial_size(cfg, phase, number)
    changes = dict(sampler=sampler, batch_sampler=None, drop_last=False, num_workers=0)
    found = []
    with quiet_runner(cfg, cls) as runner:
        loader = loader_of(runner, phase, batch_size=size, **changes)
        classes = getattr(loader.dataset, 'metainfo', {}).get('classes') or ()
        preprocessor = unwrapped(runner).data_preprocessor
        for batch in whole_batches(loader, number // size):
            rows, pixel = [list[Cell]() for _ in batch['data_samples']], None
            if isinstance(batch['inputs'], PackedBatch) and cls is GpuAugRunner:
                job = preprocessor.job(batch['inputs'], batch['data_samples'], phase == 'train')
                batch['inputs'].key, (rows, pixel) = job.key, _steps(job, preprocessor)
            _add_inputs(rows, title, preprocessor, batch, phase, classes, pixel)
            found += rows
    return found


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
            add_annotations(row[-1], sample, classes, at_source_size=phase != 'train')


@torch.no_grad()
def _steps(job: Any, preprocessor: Any) -> tuple[list[list[Cell]], Pixel | None]:
    """The batch after each step, by replaying its plan, and the kind of pixel that they leave.

    A row shows its own pipeline's steps. Views are left to the columns of the model's input.
    """
    if any(isinstance(op, Paste | Pick) for op in job.batch.plan.stages):  # no one source each
        return [[] for _ in job.facts.fields], None
    rows = [[cell] for cell in step_cell('source', job, 0)]
    if not job.tracks:  # mmseg's and mmdet's steps have run in the worker
        return rows, None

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
