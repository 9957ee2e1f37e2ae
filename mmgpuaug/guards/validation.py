"""The validation guard."""

from __future__ import annotations

import gc
import itertools
import re
import sys
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop
from mmengine.structures import BaseDataElement

from .. import log
from ..cache import cached_bytes
from ..compat import openmmlab
from ..files.cgroups import available_memory
from ..kernels.memory import is_out_of_memory, may_be_out_of_memory, release_host_buffers
from ..lazy.values import unguarded
from . import batches
from .forecast import forecast, holdings
from .memory import memory_report
from .parts import device_of, our_loaders
from .reservation import ReserveMemoryHook

_SHARDING = re.compile(r'\.fsdp\.|deepspeed|colossalai|\.DTensor$')
# The references to a batch that no hook has kept: the loop's, ours, and the one that counts them.
_HOLDERS = 3


@HOOKS.register_module()
class ValidationGuardHook(openmmlab.AfterEachIter):
    """Keeps validation and test from dying of memory, with any loop that calls the model's step.

    Args:
        split: On out-of-memory, split the batch, retry, and remember the size that fits.
        clean: First free what training left behind.
        to_host: Bring each batch's results to the host in one copy.
        forecast: Warn early if the evaluator will outgrow the memory.

    Example:
        >>> custom_hooks = [dict(type='ValidationGuardHook')]
    """

    priority = 'LOW'

    def __init__(
        self, split: bool = True, clean: bool = True, to_host: bool = True, forecast: bool = True
    ) -> None:
        self.split, self.clean, self.to_host, self.forecast = split, clean, to_host, forecast
        self.sizes: dict[str, int] = {}  # by phase, the most samples known to fit
        self._last_batch: Any = None
        self._held: dict[int, tuple[float, float]] = {}
        self._splits = split

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        # Stock's loop keeps this batch in a variable while it validates, and never reads it again.
        if self.clean and type(runner.train_loop).run is IterBasedTrainLoop.run:
            self._last_batch = data_batch

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._last_batch = None

    def before_val(self, runner: Any) -> None:
        self._enter(runner, 'val')

    def before_test(self, runner: Any) -> None:
        self._enter(runner, 'test')

    def after_val(self, runner: Any) -> None:
        self._leave(runner, 'val')

    def after_test(self, runner: Any) -> None:
        self._leave(runner, 'test')

    def after_any_iter(self, runner: Any, batch_idx: int, outputs: Any, mode: str) -> None:
        if not self.forecast or batch_idx > 1 or mode == 'train':
            return
        loop = getattr(runner, f'{mode}_loop')  # a user's may hold several loaders, in turn or not
        evaluator = getattr(loop, 'evaluator', None)
        dataset = getattr(getattr(loop, 'dataloader', None), 'dataset', None)
        if batch_idx == 0:  # what a metric allocates once is there by now, and does not count
            self._held = holdings(evaluator)
        elif isinstance(outputs, list | tuple) and isinstance(dataset, Sized):
            expected = forecast(evaluator, self._held, len(outputs), len(dataset))
            host_room = available_memory() - cached_bytes()[1]
            problem = expected.problem(host_room, _device_room(device_of(runner)))
            if problem and runner.rank == 0:
                log.warn(f'{problem} gpuaug.validation.forecast=False turns this warning off.')

    def _enter(self, runner: Any, phase: str) -> None:
        self._splits = self.split and not (get_world_size() > 1 and _is_collective(runner.model))
        if self.split and not self._splits:
            log.warn_once(
                'the model is sharded over the ranks, so a batch that runs out of memory in '
                'validation or test is not split: the other ranks would wait for ever. Lower '
                'batch_size if that happens.'
            )
        if self.clean:
            if isinstance(self._last_batch, dict) and sys.getrefcount(self._last_batch) <= _HOLDERS:
                self._last_batch.clear()
            self._last_batch = None
            self._free(runner, collect=device_of(runner).type == 'cuda')
        self._leave(runner, phase)  # a validation that raised has left its step in place
        model, name = runner.model, f'{phase}_step'
        guard = partial(self._step, runner, phase)
        setattr(model, name, _GuardedStep(guard, getattr(model, name), name in vars(model)))

    def _leave(self, runner: Any, phase: str) -> None:
        guarded = vars(runner.model).get(f'{phase}_step')
        if isinstance(guarded, _GuardedStep):
            delattr(runner.model, f'{phase}_step')
            if guarded.was_on_the_instance:
                setattr(runner.model, f'{phase}_step', guarded.step)

    def _free(self, runner: Any, collect: bool) -> None:
        if collect:  # tensors in reference cycles; a collection takes a noticeable time
            gc.collect()
        release_host_buffers()
        holding = any(isinstance(hook, ReserveMemoryHook) and hook.held for hook in runner.hooks)
        if device_of(runner).type == 'cuda' and not holding:
            torch.cuda.empty_cache()
        if torch.cuda.is_initialized() and hasattr(torch.accelerator, 'empty_host_cache'):
            torch.accelerator.empty_host_cache()  # the pinned blocks of the training's batches

    def _step(self, runner: Any, phase: str, step: Callable, batch: Any) -> Any:
        """The model's step on the whole batch, or on parts. Ranks never wait on each other."""
        total, start, results = batches.length_of(batch), 0, []
        if not (total and self._splits):
            return self._outputs(step, batch)
        most = self.sizes.get(phase, total)
        while start < total:
            size = min(most, total - start)
            try:
                results.append((size, self._attempt(step, batch, start, size, total)))
                start += size
                continue
            except Exception as error:
                surely = is_out_of_memory(error)
                if not (surely or (size > 1 and may_be_out_of_memory(error))):
                    raise
                cause = str(error).strip().partition('\n')[0][:300]
            # Only outside the handler are the failed attempt's tensors free.
            freed_batches = self._stop_prefetching(runner, phase)
            self._free(runner, collect=True)
            if size == 1 and not freed_batches:
                name = batches.name_of(batch, start)
                raise torch.OutOfMemoryError(
                    f'In {phase}, {name} does not fit in memory even alone. Resize it in the '
                    f'workers, or free memory. The allocator said: {cause}\n'
                    f'{memory_report(device_of(runner))}'
                )
            failed, most = size, (size + 1) // 2
        if most < self.sizes.get(phase, total):
            self.sizes[phase] = most
            log.warn(
                f'{phase} ran out of memory on {failed} samples at a time, and now takes {most}. '
                'gpuaug.validation.split=False turns this off.'
            )
        return results[0][1] if len(results) == 1 else _joined(results)

    def _attempt(self, step: Callable, batch: Any, start: int, size: int, total: int) -> Any:
        if size < total:
            return self._outputs(step, batches.part(batch, start, start + size))
        paused = batches.still_paused(batch)
        if paused is None:
            return self._outputs(step, batch)
        # Samples that have gone on hold their images on the device. After a failure those must be
        # free, so a copy goes on, and the batch takes its place only if all went well.
        copy = batches.paused_copy(batch, paused.part(0, total))
        outputs = self._outputs(step, copy)
        batch.update(unguarded(copy))
        return outputs

    def _outputs(self, step: Callable, batch: Any) -> Any:
        outputs = step(batch)
        if self.to_host and isinstance(outputs, list | tuple):
            batches.to_host(list(outputs))
        return outputs

    def _stop_prefetching(self, runner: Any, phase: str) -> bool:
        """Take whole batches off the device, the training's too. False if that was done before."""
        for loader in our_loaders(runner).values():
            loader.unstage()
        ahead = [one for one in our_loaders(runner, phase).values() if one.options.prefetch]
        for loader in ahead:
            loader.options.prefetch = False
        return bool(ahead)


def _is_collective(model: torch.nn.Module) -> bool:
    """Whether a step gathers weights from the other ranks, so that all must take as many steps."""
    parts = itertools.chain(
        [model], *(getattr(model, n, list)() for n in ('modules', 'parameters'))
    )
    kinds = (cls for part in parts for cls in type(part).__mro__)
    return any(_SHARDING.search(f'{cls.__module__}.{cls.__name__}') for cls in kinds)


@dataclass(eq=False)
class _GuardedStep:
    """Stands on a model in the place of its ``step`` while the guard is on.

    Attributes:
        guard: Is called with that step and a batch.
        was_on_the_instance: Whether the step was no method of the model's class: a compiled one,
            for example.
    """

    guard: Callable
    step: Callable
    was_on_the_instance: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:  # we cannot tell which of a loop's own arguments to split
            return self.step(*args, **kwargs)
        return self.guard(self.step, *args)

    def __reduce__(self) -> tuple:
        """A hook may copy or pickle the model meanwhile. The copy has its own step, unguarded."""
        return partial, (self.step,)


def _device_room(device: torch.device) -> int | None:
    if device.type != 'cuda':
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _joined(results: list[tuple[int, Any]]) -> list:
    """The parts' outputs as one batch's. A model may end its list with its mean losses."""
    joined, total = [], sum(size for size, _ in results)
    losses: dict[str, Any] = {}
    for size, outputs in results:
        if not isinstance(outputs, list | torch.Tensor):
            raise torch.OutOfMemoryError(
                f"A batch of {total} samples does not fit in memory, and the model's step gives a "
                f'{type(outputs).__name__}, whose parts cannot be joined. Set batch_size to '
                f'{results[-2][0]} or less.'
            )
        outputs = list(outputs)
        if outputs and isinstance(outputs[-1], BaseDataElement) and outputs[-1].keys() == ['loss']:
            for name, value in outputs.pop().loss.items():
                value = value if isinstance(value, torch.Tensor) else torch.stack(value).mean()
                losses[name] = losses.get(name, 0) + value * (size / total)
        joined += outputs
    return [*joined, BaseDataElement(loss=losses)] if losses else joined
