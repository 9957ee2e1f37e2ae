"""Finds the steps of a user's that workers cannot run, because they hold or would start CUDA."""

from __future__ import annotations

import contextlib
import copy
import gc
import logging
import multiprocessing
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..compat import pytorch
from ..lazy import PausingStep, steps_in, unpaused_in
from .child import Child, ChildFailed
from .datasets import is_library

_MOST_OBJECTS = 50_000
_SAMPLES = 4
_GLOBAL = (types.ModuleType, type, logging.Logger)
# How other libraries, and torch after a fork, say that they could not use CUDA.
_CUDA_FAILURE = re.compile(r'cuda|cudnn|cublas', re.IGNORECASE)


def users_steps(step: Any) -> list[Any]:
    """The ordinary transforms of a user's own, among ``step`` and the steps in it."""
    return [one for one in unpaused_in([step]) if callable(one) and not is_library(type(one))]


def holds_cuda(value: Any) -> bool:
    """Whether a CUDA tensor can be reached from ``value``, short of any module's globals."""
    todo, seen = [value], {id(value)}
    for one in todo:
        kind = type(one)  # ``isinstance`` would ask a proxy for its ``__class__``, and so wake it
        if issubclass(kind, torch.Tensor):
            if one.device.type == 'cuda':
                return True
        elif len(seen) < _MOST_OBJECTS and not issubclass(kind, _GLOBAL):
            members = (
                [one.__closure__, one.__defaults__]
                if kind is types.FunctionType
                else gc.get_referents(one)
            )
            todo += [member for member in members if id(member) not in seen]
            seen.update(map(id, members))
    return False


def try_in_a_worker(
    dataset: Any, pipelines: Sequence[Any], steps: Sequence[Any], worker_init: Callable | None
) -> list[bool | None]:
    """Load a few samples in a forked worker, and say of each of ``steps`` whether it wanted CUDA.

    That is None for a step that never ran to its end, and for all if the worker hangs or dies.
    """
    if 'fork' in multiprocessing.get_all_start_methods():
        trial = _Trial(dataset, pipelines, steps, worker_init)
        # A step that does want CUDA will say so in a real worker, with the mend.
        with (
            contextlib.suppress(ChildFailed, OSError),
            Child(trial, dataset, multiprocessing.get_context('fork')) as child,
        ):
            return child.result()
    return [None] * len(steps)


@dataclass
class _Trial:
    """It works on the worker's own copies, and may do as it likes with them."""

    dataset: Any
    pipelines: Sequence[Any]
    steps: Sequence[Any]
    worker_init: Callable | None
    verdicts: dict[int, bool] = field(default_factory=dict)
    asked: bool = False

    def __call__(self) -> list[bool | None]:
        pytorch.on_cuda_start(self._ask)
        for pipeline in self.pipelines:
            pipeline.recipe = None  # so its steps run as in stock
            pipeline.transforms = [self._spy(step) for step in pipeline.transforms]
        with contextlib.suppress(Exception):  # any other fault shows in the run itself
            if self.worker_init is not None:
                self.worker_init(0)
        count = len(self.dataset)
        for index in np.linspace(0, count - 1, min(count, _SAMPLES * len(self.pipelines))):
            with contextlib.suppress(Exception):
                self.dataset[round(index)]
        return [self.verdicts.get(id(step)) for step in self.steps]

    def _ask(self, start: Callable) -> None:
        self.asked = True  # the step may catch the error
        raise RuntimeError('CUDA cannot start in a dataloader worker.')

    def _spy(self, step: Any) -> Callable:
        def call(results: dict) -> Any:
            if any(isinstance(one, PausingStep) and one.is_network for one in steps_in([step])):
                return results
            for inner in users_steps(step):  # a container may skip it on these few samples
                if inner is not step:
                    with contextlib.suppress(Exception):
                        self._run(inner, step, copy.deepcopy(results))
            return self._run(step, step, results)

        if hasattr(step, 'get_indexes'):  # a mixing dataset asks its steps for these
            call.get_indexes = step.get_indexes  # type: ignore[attr-defined]
        return call

    def _run(self, step: Any, owner: Any, results: dict) -> Any:
        self.asked = False
        try:
            results = step(results)
        except Exception as error:
            self.asked |= bool(_CUDA_FAILURE.search(f'{type(error).__name__} {error}'))
            if not self.asked:
                raise
        self.verdicts[id(owner)] = self.asked or self.verdicts.get(id(owner), False)
        return results
