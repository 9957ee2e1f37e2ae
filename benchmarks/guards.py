"""The guards' share of a short run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from mmengine import Config

from mmgpuaug.bench.timing import synchronize
from mmgpuaug.engine.inspection import quiet_runner


def guard_share(cfg: Config) -> tuple[float, float]:
    """Seconds in the guards' hooks, and in the whole of a two-epoch run with validation."""
    cfg = cfg.copy()
    cfg.train_cfg = dict(by_epoch=True, max_epochs=2, val_interval=1)
    spent = [0.0]

    def timed(method: Callable, sign: int = 1) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            spent[0] += sign * (time.perf_counter() - start)
            return result

        return call

    with quiet_runner(cfg, level='ERROR') as runner:
        guards = tuple(type(hook) for hook in runner.options.guards())
        for hook in (hook for hook in runner.hooks if isinstance(hook, guards)):
            for name in hook.get_triggered_stages():
                setattr(hook, name, timed(getattr(hook, name)))
            if hasattr(hook, '_step'):  # the guarded step, less the model's own
                hook._step = timed(hook._step)
                runner.model.val_step = timed(runner.model.val_step, -1)
        start = time.perf_counter()
        runner.train()
        synchronize()
        return spent[0], time.perf_counter() - start
