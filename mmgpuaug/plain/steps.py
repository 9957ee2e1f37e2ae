"""Takes the transforms of a plain PyTorch dataset into the Walker, wherever they are kept.

A transform may be an attribute, a global or part of a closure, and its user may replace it between
epochs. So none is looked for or changed. While a batch is fetched, the classes that have adapters
get a door in place of ``__call__``. It lets in only the calls that a loader of ours has led to.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..compat import vision
from ..errors import UsageError, type_name
from ..lazy import (
    Adapter,
    BatchStep,
    LazyImage,
    PausingStep,
    Run,
    WaitingTensor,
    Walker,
    adapter_for,
    lifted,
    steps_in,
    waiting,
)
from ..lazy.record import KIND
from ..lazy.run import active_run
from ..lazy.waiting import LIFTABLE, SMALL, STANDS_FOR, all_made, waiting_in
from ..loader.pipeline import PartOf, Paused, paused_of
from ..loader.recipe import Recipe
from . import torchvision  # noqa: F401  (it fills the table of adapters)
from .adapting import IMAGE_STEPS, Series
from .samples import SAMPLE, output_of, results_of, through

NAME = 'transform'  # of a pipeline, in the record
_MOST_MEMBERS = 256  # that are searched for a Compose. More are samples, unless they are datasets
# The step that a Walker is calling as it is written.
_calling: contextvars.ContextVar[Any] = contextvars.ContextVar('calling', default=None)


class ValueWalker(Walker):
    """For steps that take an image and give one, where OpenMMLab's pass on a dict."""

    adapters, takes = IMAGE_STEPS, LIFTABLE

    def lift(self, results: dict, carry: bool) -> LazyImage | None:
        image = results.get('img')
        if type(image) is not LazyImage and (image := lifted(image)) is not None:
            results['img'] = image
        return image

    def _make_ready(self, step: Any, adapter: Adapter, results: dict, at: tuple[int, ...]) -> str:
        if vision.has_hooks(step):
            return 'it has a forward hook'
        if SAMPLE not in results or adapter.holds_steps:
            return super()._make_ready(step, adapter, results, at)
        leaves, structure = vision.tree_flatten(results[SAMPLE])
        for number, leaf in enumerate(leaves):
            # Any other tensor may be a target, which few steps touch.
            is_image = (
                isinstance(leaf, Image.Image | tv_tensors.Image | WaitingTensor) or not number
            )
            if is_image and (image := lifted(leaf)) is not None:
                image.at, image.random = self.before + at, image.random or adapter.draws
                leaves[number] = waiting(image)
        results[SAMPLE] = vision.tree_unflatten(leaves, structure)
        return ''

    def _call(self, step: Any, shown: dict, results: dict) -> Any:
        value = _given_to(step, output_of(results))
        return through(lambda *inputs: _as_it_is(step, inputs), value, results)

    def _declined(self, step: Any, adapter: Adapter, results: dict, why: str) -> Any:
        if self.run.line is not None:
            self.run.line.why = why
        return self.as_written(step, results, why)

    def _image_for(self, step: BatchStep, results: dict) -> LazyImage:
        image = self.lift(results, carry=False)
        if image is None:
            raise UsageError(
                f'{type_name(step)} needs {LIFTABLE}, alone, and is given '
                f'{type_name(type(output_of(results)))}. It does not move masks or boxes.'
            )
        return image


def _given_to(step: Any, value: Any) -> Any:
    """Real pixels, for a step that may ask for exact types. A PIL image can wait for any other.

    So a function that only calls ``convert('RGB')`` makes nothing, nor does a wrapper of views.
    """
    by_type = isinstance(step, v2.Transform) and not isinstance(step, v2.Lambda)
    leaves = vision.tree_flatten(value)[0] if isinstance(value, tuple | list | dict) else (value,)
    kinds = [type(leaf) for leaf in leaves if type(leaf) in STANDS_FOR]
    if any(by_type or issubclass(kind, torch.Tensor) for kind in kinds):
        return all_made(value)
    return value


def _walked(step: Any, adapter: Adapter, inputs: tuple, run: Run) -> Any:
    """What ``step(*inputs)`` returns, with a stand-in for each image that waits."""
    spread = len(inputs) > 1
    results = results_of(inputs if spread else inputs[0], spread)
    if type(vars(step).get('recipe')) is Recipe and SAMPLE not in results:
        results = run.run_pipeline(step, results)  # type: ignore[misc]
        paused = paused_of(results)
        return output_of(results) if paused is None else WaitingTensor(PartOf(paused, 'img'))
    if run.reads_small_images and run.watch is None and _is_small_and_made(inputs[0]):
        return _as_it_is(step, all_made(inputs))
    is_series = isinstance(adapter, Series) and not vision.has_hooks(step)
    steps = list(adapter.steps()) if is_series else [step]
    # The caller of a step that works in place may pass over what it returns.
    if steps and getattr(adapter_for(steps[0], IMAGE_STEPS), 'inplace', False):
        return _as_it_is(step, all_made(inputs))
    # An image's second transform comes after its first. Each view's first has the same place.
    earlier = getattr(results.get('img'), 'at', ())
    before = (earlier[0] + 1 if earlier else 0,)
    name = _name_of(steps, before[0]) if run.record is not None else NAME
    if run.record is not None:  # No step can take a stack, so its making is the caller's doing.
        all_made([one for one in vision.tree_flatten(inputs)[0] if _is_stack(one)])
    walker, line = ValueWalker(run, False, steps, name, before), run.line
    if run.watch is not None:
        run.watch(None, results, ())
    try:
        return output_of(walker.at_once(walker.walk_from(0, results)))
    finally:
        run.line = line


def _is_stack(value: Any) -> bool:
    return bool(waiting_in(value)) and value.ndim > 3


def _is_small_and_made(value: Any) -> bool:
    if type(value) in STANDS_FOR:
        return False
    if isinstance(value, Image.Image):
        return math.prod(value.size) <= SMALL
    return isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) <= 3 * SMALL


def _as_it_is(step: Any, inputs: Sequence[Any]) -> Any:
    """Call a step past its door, and past those of its own steps if it is a library's container."""
    token = _calling.set(step)
    try:
        return step(*inputs)
    finally:
        _calling.reset(token)


def _name_of(steps: Sequence[Any], depth: int = 0) -> str:
    """Transforms with the same steps share their lines of the record, in every worker."""
    return f'{NAME}{KIND}{depth} {" ".join(map(type_name, steps))}'


@functools.cache
def _door(own: Callable, is_inherited: bool) -> Callable:
    """For a class whose ``__call__`` is ``own``."""

    @functools.wraps(own)
    def door(step: Any, *inputs: Any, **named: Any) -> Any:
        run, calling = active_run(), _calling.get()
        is_ours = run is not None and run.run_pipeline is not None and inputs and not named
        if not is_ours or calling is step or type(calling) in IMAGE_STEPS:
            return own(step, *inputs, **named)
        adapter = adapter_for(step, IMAGE_STEPS)
        if adapter is None or (len(inputs) > 1 and not isinstance(step, v2.Transform)):
            return own(step, *_given_to(step, inputs))
        return _walked(step, adapter, inputs, run)  # type: ignore[arg-type]

    door.behind = None if is_inherited else own  # type: ignore[attr-defined]
    return door


class _Doors:
    """They are open while any thread fetches a batch."""

    def __init__(self) -> None:
        self._lock, self._users, self._classes = threading.Lock(), 0, list[type]()

    def open(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            if 'timm' in sys.modules:
                importlib.import_module('.timm', __package__)
            # One door serves all of v2. A Sequential may be a model, and its steps have doors.
            others = (c for c in IMAGE_STEPS if not issubclass(c, v2.Transform | nn.Sequential))
            self._classes = [v2.Transform, *others]
            doors = [_door(cls.__call__, '__call__' not in vars(cls)) for cls in self._classes]
            for cls, door in zip(self._classes, doors, strict=True):
                cls.__call__ = door  # type: ignore[method-assign]

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            for cls in () if self._users else self._classes:
                own = vars(cls)['__call__'].behind
                delattr(cls, '__call__') if own is None else setattr(cls, '__call__', own)


_doors = _Doors()


@contextlib.contextmanager
def taken_over() -> Iterator[None]:
    """In the block, the transforms that are called for an active Run go through the Walker."""
    _doors.open()
    try:
        yield
    finally:
        _doors.close()


def adopt(dataset: Any) -> list[Any]:
    """Before workers start: give a Recipe to each Compose in which samples can pause.

    The training process must know such a Compose, so it has to be reached through attributes.
    """
    found = [one for one in _reached_from(dataset, set(), 8) if _has_a_pause(one)]
    for compose in found:
        compose.recipe = Recipe(_name_of(compose.transforms), compose.transforms, kind=ValueWalker)
    return found


def _has_a_pause(compose: Any) -> bool:
    steps = compose.transforms
    return type(steps) is list and any(isinstance(one, PausingStep) for one in steps_in(steps))


def _reached_from(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """The outermost Composes among the datasets and callables that ``value`` holds."""
    if id(value) in seen or not depth or isinstance(value, PausingStep | type):
        return
    seen.add(id(value))
    if type(value) in (v1.Compose, v2.Compose):
        yield value
        return
    if isinstance(value, dict | list | tuple):
        members = list(islice(value.values() if isinstance(value, dict) else value, _MOST_MEMBERS))
        if len(value) > _MOST_MEMBERS and not isinstance(members[0], Dataset):
            return
    elif callable(value) or hasattr(type(value), '__getitem__') or hasattr(type(value), '__iter__'):
        members = list(getattr(value, '__dict__', {}).values())
    else:
        return
    for member in members[:_MOST_MEMBERS]:
        yield from _reached_from(member, seen, depth - 1)


def paused_in(value: Any) -> Paused | None:
    """What a transform's result waits for, unless somebody has read it."""
    part = value.lazy if type(value) is WaitingTensor else None
    return part.paused if type(part) is PartOf and part.paused.sample is None else None
