"""The image cache in a run."""

from __future__ import annotations

from typing import Any

from ..compat import openmmlab
from ..tuning.caching import log_use, report, settle
from ..tuning.limits import Limits
from .parts import loaders_of, our_loaders
from .timing import BeforeFirstBatch


class CacheHook(BeforeFirstBatch, openmmlab.AfterEachEpoch):
    """Settles the loaders that no worker guard has, and logs the image cache after each epoch."""

    def before_first_batch(self, runner: Any) -> None:
        # It is registered after the worker guard, and so runs after it.
        if not all(loader.cache.settled for loader in our_loaders(runner).values()):
            report(settle(loaders_of(runner), {}, Limits.read()))

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        for name, loader in our_loaders(runner, mode).items():
            if figures := log_use(name, loader):
                runner.message_hub.update_info(f'cache/{name}', figures)
