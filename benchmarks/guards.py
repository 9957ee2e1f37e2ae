"""What the guards add to an epoch."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from mmengine import Config
from mmengine.hooks import Hook

from mmgpuaug.bench.timing import synchronize
from mmgpuaug.engine.inspection import quiet_runner
from mmgpuaug.tuning.limits import Limits


class Epoch(NamedTuple):
    """Seconds of one training epoch with its validation: in the guards, and in all."""

    guards: float
    total: float


class _Timer(Hook):
    priority = 'LOWEST'

    def __init__(self) -> None:
        self.epochs: list[Epoch] = []
        self._spent, self._start = 0.0, time.perf_counter()

    def timed(self, method: Callable, sign: int = 1) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            self._spent += sign * (time.perf_counter() - start)
            return result

        return call

    def after_val(self, runner: Any) -> None:
        synchronize()
        now = time.perf_counter()
        self.epochs.append(Epoch(self._spent, now - self._start))
        self._spent, self._start = 0.0, now


def guard_share(cfg: Config) -> Epoch:
    """The guards' time in the first epoch, beside the length of the second.

    That is their worst case: the first bears the one measurement of samples, and the second is the
    shorter, with nothing to warm up.

    Every hook of ``mmgpuaug.guards`` counts, those that settle the cache and the decoder too. The
    loaders have a worker for each core, and building them is no part of an epoch.
    """
    cfg = cfg.copy()
    cfg.train_cfg = dict(by_epoch=True, max_epochs=2, val_interval=1)
    cfg.default_hooks.checkpoint = None
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=Limits.read().cores, persistent_workers=True)
    with quiet_runner(cfg, level='ERROR') as runner:
        _ = runner.train_loop, runner.val_loop
        timer = _Timer()
        for hook in runner.hooks:
            if not type(hook).__module__.startswith('mmgpuaug.guards.'):
                continue
            for name in hook.get_triggered_stages():
                setattr(hook, name, timer.timed(getattr(hook, name)))
            if hasattr(hook, '_step'):  # the guarded step, less the model's own
                hook._step = timer.timed(hook._step)
                runner.model.val_step = timer.timed(runner.model.val_step, -1)
        runner.register_hook(timer)
        runner.train()
    first, second = timer.epochs
    return Epoch(first.guards, second.total)
