"""The explicit form: samples that have paused before the first step of a pipeline of ours.

Any DataLoader may have collated them, so their data samples exist already. What the steps change in
a sample's results is then changed in its data sample.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.structures import BaseDataElement

from ..compat import openmmlab
from ..errors import UnlikeImagesError, UsageError, describe
from ..lazy import LazyList, ReadOptions, Run, Walker, steps_in
from ..lazy.pausing import OrdinarySteps
from ..lazy.results import lift, put_down
from ..lazy.together import Task, run_together
from ..lazy.values import real
from ..loader import PackedBatch, sending
from ..loader.batch import Remainder
from ..loader.collating import Column, Packing
from ..plan import Key
from ..targets import TARGET_KEYS
from .packing import WRITTEN_KEYS, as_inputs, extra_metainfo, tasks_of

PACK = '_pack'  # in whole results that have been sent: what makes their data sample


def resumed(
    batch: PackedBatch, samples: Sequence[Any], pipelines: Mapping[str, list], run: Run
) -> PackedBatch | list:
    """The batch after its remaining steps; or each sample's tensor, if they cannot share a Plan."""
    key, device = run.key or Key(), run.new_kernels(False).device
    walkers: dict[Any, Walker] = {}
    tasks, before = [], []
    rows = zip(batch.remainders, batch.lazy_images(run.new_kernels), samples, strict=True)
    for row, (remainder, image, sample) in enumerate(rows):
        if remainder.pipeline not in walkers:
            walkers[remainder.pipeline] = _walker(remainder, pipelines, run)
        results = _fields(sample) if remainder.results is None else sending.loads(remainder.results)
        before.append(
            None if remainder.results is None else _repacked(sending.loads(remainder.results))
        )
        walk = walkers[remainder.pipeline].walk_from(remainder.position, {**results, 'img': image})
        state = key.sample_seed(row) if remainder.state is None else remainder.state
        tasks.append(Task(walk, state, row=row))
    ends = run_together(tasks, run, device)
    for end, sample in zip(ends, samples, strict=True):
        if isinstance(end, Exception):
            raise end
        if not isinstance(end, dict):
            raise UsageError(
                f"A step of the preprocessor's pipeline returned {end!r:.80} for "
                f'{describe(sample)}. It runs after its batch is made, so it must return the '
                'results dict, and cannot drop a sample. Drop samples in a step before '
                'PackRawInputs, or from the dataset.'
            )
    inputs = [_finish(*one, run) for one in zip(ends, samples, before, strict=True)]
    try:
        (packed,) = Packing([Column.of(inputs)], ReadOptions()).packed(device, listed=batch.listed)
    except UnlikeImagesError:
        return list(map(real, inputs))
    packed.new_kernels = run.new_kernels
    return packed


def _walker(remainder: Remainder, pipelines: Mapping[str, list], run: Run) -> Walker:
    name = remainder.pipeline
    if not isinstance(name, str):  # the rest of a dataset's own pipeline
        steps = name.require_steps()
        return replace(Walker.of(run, steps, name.name), pipeline=steps[:-1])
    if name not in pipelines:
        raise UsageError(
            f"PackRawInputs names the pipeline {name!r}, and the model's data_preprocessor has "
            f'{list(pipelines)}. Add it to pipelines, or mend the name.'
        )
    ordinary = any(isinstance(step, OrdinarySteps) for step in steps_in(pipelines[name]))
    if ordinary and remainder.results is None:
        raise UsageError(
            f'pipelines[{name!r}] has a RunInPreprocessor, which needs the whole results dict. '
            'Give its PackRawInputs keep_results=True.'
        )
    return Walker(run, True, pipelines[name], f'pipelines[{name!r}]')


def _fields(sample: Any) -> dict:
    """Its fields and metainfo as a results dict."""
    holders = tasks_of(sample)
    return {k: v for k, v in vars(holders[0]).items() if k[0] != '_'} if holders else {}


def _finish(results: dict, sample: Any, before: Any, run: Run) -> Any:
    """Bring the data sample up to date, and return its ``'inputs'``."""
    if type(results.get('img')) is not LazyList:
        lift(results, run, carry=True)
    put_down(results)
    if before is not None:
        _merge(sample, before, _repacked(results))
    metainfo = {key: results[key] for key in WRITTEN_KEYS if key in results}
    for holder in tasks_of(sample):
        openmmlab.set_metainfo(holder, metainfo | extra_metainfo(results, holder))
    for key in TARGET_KEYS:
        if key in results and key in vars(sample):
            setattr(sample, key, results[key])
    return as_inputs(results['img'])


def _repacked(results: dict) -> Any:
    """The data sample as far as it can be made. A later step may be what makes the label."""
    rest = {key: value for key, value in results.items() if key != 'img'}
    try:
        return results[PACK](rest)['data_samples']
    except (AttributeError, TypeError, ValueError):
        return results[PACK]({})['data_samples']


def unfinished(results: dict, pack: Any) -> tuple[bytes, Any]:
    """A sample's whole results less the image, and its data sample so far."""
    rest = {key: value for key, value in results.items() if key != 'img'} | {PACK: pack}
    return sending.dumps(rest), _repacked(rest)


def _merge(sample: Any, old: Any, new: Any) -> None:
    """Make in ``sample`` the changes from ``old`` to ``new``. A hook's other edits stay."""
    for key in set(old.all_keys()) - set(new.all_keys()):
        sample.pop(key, None)
    for key, value in new.all_items():
        if all(isinstance(one.get(key), BaseDataElement) for one in (sample, old, new)):
            _merge(sample.get(key), old.get(key), value)
        elif key not in old or not _same(old.get(key), value):
            kind = 'metainfo' if key in new.metainfo_keys() else 'data'
            sample.pop(key, None)
            sample.set_field(value, key, field_type=kind)


def _same(a: Any, b: Any) -> bool:
    try:
        return a is b or (type(a) is type(b) and np.array_equal(a, b))
    except (RuntimeError, TypeError, ValueError):
        return False
