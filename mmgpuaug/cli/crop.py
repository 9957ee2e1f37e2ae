"""Run a config's crop network over its datasets once, keep the boxes, and report odd ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from rich.progress import track

from .. import log
from ..engine.inspection import distinct_loaders, in_order, loader_of, quiet_runner
from ..errors import UsageError, describe
from ..guards.parts import preprocessor_of
from ..guards.workers import WorkerGuardHook
from ..loader import Batch, PackedBatch
from ..networks import ModelCrop, model_crops
from ..tuning.limits import Limits
from .common import config_parser, load_config, positive

_OUTLYING = 3.5  # robust standard deviations


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('crop', __doc__)
    parser.add_argument('--batch-size', type=positive, default=8)
    args = parser.parse_args(arguments)
    with quiet_runner(load_config(args)) as runner:
        stores = {}
        for name in distinct_loaders(runner.cfg):
            for crop in _fill(runner, name, args.batch_size):
                stores[crop.cache_file] = crop.store
    if not stores:
        raise UsageError(f'{args.config} has no CropBySeg or CropByDet in its pipelines.')
    for file, store in stores.items():
        if file is None:
            print("Boxes were not kept: give the crop cache='boxes.npz' for that.")
        else:
            print(f'{file} holds {len(store)} boxes.')


def _fill(runner: Any, name: str, batch_size: int) -> list[ModelCrop]:
    loader = loader_of(runner, name, **in_order(batch_size))
    preprocessor = preprocessor_of(runner)
    crops = model_crops(loader.steps()) + getattr(preprocessor, 'crops', [])
    if not crops:
        return []
    WorkerGuardHook().guard({name: loader}, Limits.read())
    found: dict[str, np.ndarray] = {}
    for crop in crops:
        crop.on_boxes = partial(_note_box, found)
    try:
        for batch in track(loader, f'{name:5}'):
            _go_on(batch)
    finally:  # an interrupted run keeps what it has found
        loader.close()
        for crop in crops:
            crop.store.save(must=True)
    if found:
        problems = dict.fromkeys(filter(None, (crop.problem() for crop in crops)))
        print(_report(name, found), *problems, sep='\n')
    return crops if found else []


def _go_on(batch: Any) -> None:
    """Take its paused samples through their steps. The model's input is never made."""
    inputs = batch.unmade().get('inputs') if isinstance(batch, Batch) else None
    for view in inputs if isinstance(inputs, list) else [inputs]:
        if isinstance(view, PackedBatch) and view.remainders and view.resume:  # the explicit form
            view.resume(view)


def _note_box(found: dict[str, np.ndarray], sample: Any, box: np.ndarray, size: np.ndarray) -> None:
    found[describe(sample)] = box / np.tile(size[::-1], 2)


def _report(loader: str, found: dict[str, np.ndarray]) -> str:
    """Lists empty masks, and boxes whose area or shape is far from the others'."""
    names, boxes = np.array(list(found)), np.array(list(found.values()))
    sides = boxes[:, 2:] - boxes[:, :2]
    empty = sides[:, 0] == 0
    rows = [(name, 'nothing found') for name in names[empty]]
    if not empty.all():
        width, height = np.log(sides[~empty]).T
        measures = np.column_stack([width + height, width - height])
        distance = np.abs(measures - np.median(measures, axis=0))
        spread = np.maximum(1.4826 * np.median(distance, axis=0), 0.1)
        odd = (distance > _OUTLYING * spread).any(axis=1)
        for name, (w, h) in zip(names[~empty][odd], sides[~empty][odd], strict=True):
            rows.append((name, f'outlying: {w:.0%} of the width, {h:.0%} of the height'))
    lines = [
        f'{loader}: {len(found)} images, {empty.sum()} empty, {len(rows) - empty.sum()} outlying'
    ]
    return '\n'.join([*lines, log.table(('image', 'box'), rows)] if rows else lines)
