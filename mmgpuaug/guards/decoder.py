"""The choice of a decoder in a run."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..compat import openmmlab
from ..loader import Loader
from ..tuning import ranks
from ..tuning.choice import has_tickets
from ..tuning.decoder import Loop, Watch, log_tally, settle_auto
from .parts import our_loaders
from .timing import BeforeFirstBatch

_CHOICE = 'decode/choice'  # in the message hub, which checkpoints hold


class DecoderHook(BeforeFirstBatch, openmmlab.AfterEachEpoch):
    """Carries out ``decode='auto'``, says what would end a wait, and logs a decoder's counts."""

    _watch: Watch | None = None

    def before_first_batch(self, runner: Any) -> None:
        for one in our_loaders(runner).values():
            settle_auto(one)
        loader = getattr(openmmlab.built_loop(runner, 'train'), 'dataloader', None)
        if isinstance(loader, Loader) and has_tickets(loader):
            hub = runner.message_hub
            loop = Loop(lambda: runner.iter, ranks.together, earlier=hub.get_info(_CHOICE))
            loop.keep = partial(hub.update_info, _CHOICE)
            self._watch = Watch(loader, loop)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._watch is not None and not self._watch.step():
            self._watch = None

    def after_run(self, runner: Any) -> None:
        self._watch = None
        for loader in our_loaders(runner).values():
            loader.routing.trial = None
            loader.routing.decoder.close()

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        if self._watch is not None:
            self._watch.meter.interrupt()
        for name, loader in our_loaders(runner, mode).items():
            # The ranks agree on both of these, so all of them gather the counts or none does.
            decodes = runner.options.decode == 'device' or loader.routing.device_kinds
            if decodes and (counts := log_tally(name, loader, ranks.together)):
                runner.message_hub.update_info(f'decoder/{name}', counts)
