"""Does for one loader, in a loop of the user's own, what a runner's hooks do for theirs."""

from __future__ import annotations

import weakref
from typing import Any, cast

from ..loader import Loader
from ..networks.model_crop import log_counts, model_crops
from . import caching, ranks
from .choice import has_tickets
from .decoder import Loop, Watch, log_tally, settle_auto, settle_explicit
from .limits import Limits
from .workers import WorkerGuard


class Tuner:
    """It never waits for another rank, and draws from no global generator.

    Args:
        auto_workers: Whether the loader is to have as many workers as fit. A number that the user
            has given is kept, as torch keeps it, with a warning if it does not fit.
    """

    def __init__(self, loader: Loader, auto_workers: bool = False) -> None:
        # The loader holds us. A cycle would keep its workers and its ring once it is dropped.
        self._loader: Any = weakref.ref(loader)
        if auto_workers:
            loader.auto_workers = True  # type: ignore[attr-defined]
        self._batch = -1
        self._watch: Watch | None = None

    def settle(self) -> None:
        """Measure a few samples, and set the workers, the ring, the cache and the decoder. Once."""
        loader = self._loader()
        if loader.cache.settled:
            return
        settle_explicit(loader)
        WorkerGuard('warn').guard({loader.options.name: loader}, Limits.read(gather=ranks.alone))
        settle_auto(loader)
        if has_tickets(loader) and (batches := _length_of(loader)):
            tuner, watched = weakref.proxy(self), cast(Loader, weakref.proxy(loader))
            loop = Loop(lambda: tuner._batch, ranks.alone, end=batches)
            self._watch = Watch(watched, loop)

    def before_pass(self) -> None:
        """Settle, or report on the last pass."""
        self.settle()
        loader, self._batch = self._loader(), -1
        caching.log_use(loader.options.key, loader)
        log_tally(loader.options.key, loader, ranks.alone)
        _look_after_crops(loader)
        loader.routing.device_from = 0  # each pass numbers its batches anew
        if self._watch is not None:
            self._watch.meter.interrupt()

    def after_batch(self) -> None:
        """The consumer has come back for another."""
        self._batch += 1
        if self._watch is not None and not self._watch.step():
            self._watch = None


def _length_of(loader: Loader) -> int:
    """0 if its sampler has none, which torch's loader does not ask of it."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def _look_after_crops(loader: Loader) -> None:
    """Log their counts, with those of the crops that workers have made, and save their boxes."""
    crops, counts = model_crops(loader.pausing_steps()), loader.findings.tally
    for crop in crops:
        counts.update(crop.counts)
        crop.counts.clear()
        if crop.cache:
            crop.store.save()
            if ranks.world_size() > 1:  # this rank's share of the images is about to change
                crop.store.catch_up()
    if counts['seen']:
        log_counts(crops[0].name, loader.options.key, counts)
    counts.clear()
