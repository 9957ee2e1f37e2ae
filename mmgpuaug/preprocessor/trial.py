"""Takes blank lazy images through built steps, to see what they will do to real ones."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import UsageError, type_name
from ..lazy import LazyImage, PausingStep, Run, Walker, adapter_for, steps_in
from ..lazy.record import Outcome, Record
from ..networks import ModelCrop, ViewingStep, model_crops
from ..plan import Key, global_seed

# Padding may give small crops one size, and cropping large ones.
_LARGE, _SMALL = ((3000, 2000), (2500, 4000)), ((20, 40), (50, 30))
_DRAWS = 16  # a container may fix the size for only some of its draws


def keeps_waiting(steps: Sequence[Any]) -> bool:
    """Whether adapted steps take an 8-bit colour array, and each the result of the last."""
    run = Run(record=Record())
    with contextlib.suppress(Exception):  # a real sample may have a key that the blank lacks
        _size_after(steps, _LARGE[0], run, seed=0)
    assert run.record is not None
    # A step that its adapter declines may read no pixels in this draw, or may fail on them.
    return not any(line.why or line.outcome is Outcome.MADE for line in run.record.lines.values())


def check_size_is_fixed(steps: Sequence[Any], where: str) -> None:
    """Refuse a model-driven crop whose crops, each of its own size, would reach the model."""
    places = [position for position, step in enumerate(steps) if model_crops([step])]
    later = steps[places[-1] :] if places else ()
    if not later or not all(map(_is_foreseeable, steps_in(later))):
        return
    if all(_stay_unequal(later, sizes) for sizes in (_SMALL, _LARGE)):
        raise UsageError(
            f'{where}: {type_name(model_crops(later)[-1])} gives every image its own size, and no '
            "later step fixes it. Add dict(type='Resize', scale=224), a RandomResizedCrop or a "
            'Letterbox after it.'
        )


def _is_foreseeable(step: Any) -> bool:
    if isinstance(step, PausingStep):
        return isinstance(step, ViewingStep)
    return adapter_for(step) is not None


def _stay_unequal(steps: Sequence[Any], sizes: Sequence[tuple[int, int]]) -> bool:
    """Whether, for some draw, crops of these sizes in one batch end with unequal sizes."""
    for seed in range(_DRAWS):
        run = Run(Key(seed))
        try:
            ends = {_size_after(steps, size, run, seed) for size in sizes}
        except Exception:  # a real sample will tell more about that
            return False
        if len(ends - {None}) > 1:
            return True
    return False


def _size_after(steps: Sequence[Any], size: tuple[int, int], run: Run, seed: int) -> Any:
    """The last size of an image that a model-driven crop has cut to ``size``; None if none has.

    No step that needs a batch is run.
    """
    results = dict(img=_blank(size), img_shape=size, ori_shape=size)
    walk, cropped = Walker(run, pipeline=steps).walk_from(0, results), False
    with global_seed(seed, torch.device('cpu')), run.active():
        try:
            while True:
                call = next(walk)
                if isinstance(call.step, ModelCrop):
                    call.results['img'], cropped = _blank(size), True
        except StopIteration as end:
            image = end.value['img']
    views = getattr(image, 'items', [image])
    return tuple(view.shape[:2] for view in views) if cropped else None


def _blank(size: tuple[int, int]) -> LazyImage:
    return LazyImage.of(np.broadcast_to(np.uint8(0), (*size, 3)))
