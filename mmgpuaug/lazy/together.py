"""Goes on with paused samples in the training process, so that each BatchStep gets many at once."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..plan import Key, global_seed
from ..plan.randomness import RandomState, seed_globals
from .adapters import Walk
from .pausing import Call
from .record import Outcome
from .run import Run


class Task(NamedTuple):
    """The rest of one sample's way, and its generators.

    Attributes:
        state: The global generators as the sample left them, or the seed if it has drawn nothing.
        attach: Gives the steps that have generators of their own those of this sample.
        row: Its place in its batch, if that is not the run's own.
    """

    walk: Walk
    state: RandomState | int
    attach: Callable[[], None] | None = None
    row: int | None = None


def saved_state(seed: int | None) -> RandomState | int:
    """A :attr:`Task.state`, for a sample that began with ``seed``.

    The generators are then seeded anew, so that whatever draws next does not repeat its draws.
    """
    state: RandomState | int = RandomState.now()
    upcoming = _next_draws()
    if seed is not None:
        seed_globals(seed)
        state = seed if _next_draws() == upcoming else state
    seed_globals(upcoming[0])
    return state


def _next_draws() -> tuple[int, float, float]:
    """They tell two states apart, much sooner than reading those does."""
    by_torch = torch.rand((), dtype=torch.float64, device='cpu').item()
    return random.getrandbits(128), np.random.random_sample(), by_torch


def run_together(tasks: Sequence[Task], run: Run, device: torch.device) -> list[Any]:
    """What each walk returns, or the error that one of its own steps has raised.

    Each sample has the global generators to itself, and they are left as they were.
    """
    key, ends = run.key or Key(), [None] * len(tasks)
    waiting: dict[int, tuple[Call, Any, RandomState]] = {}

    def advance(row: int, state: RandomState | int) -> None:
        seed_globals(state) if isinstance(state, int) else state.restore()
        if (place := tasks[row].row) is not None:
            run.row = place
        if (attach := tasks[row].attach) is not None:
            attach()
        try:
            call = next(tasks[row].walk)
            waiting[row] = call, run.line, RandomState.now()
        except StopIteration as end:
            ends[row] = end.value
        except Exception as error:
            ends[row] = error  # type: ignore[call-overload]

    turns: Counter[tuple] = Counter()
    # As in a dataloader's worker, gradients are on and autocast is off.
    with (
        global_seed(key.number('resume'), device),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        run.active(),
    ):
        for row, task in enumerate(tasks):
            advance(row, task.state)
        while waiting:
            first, line, _ = min(waiting.values(), key=lambda one: one[0].at)
            rows = sorted(row for row, one in waiting.items() if one[0].step is first.step)
            calls, _, states = zip(*map(waiting.pop, rows), strict=True)
            turns[first.at] += 1
            run.line, start = line, time.perf_counter()
            run.note(Outcome.RESUMED)
            first.step.run_batch(calls, key.number('step', *first.at, turns[first.at]))
            if line is not None:
                line.seconds += time.perf_counter() - start
            for row, state in zip(rows, states, strict=True):
                advance(row, state)
    return ends
