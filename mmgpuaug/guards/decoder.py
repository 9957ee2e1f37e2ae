"""Watches the first steps of training for a wait for data, and reports on the device's decoder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from operator import length_hint
from typing import Any

from mmengine.dist import all_gather_object

from .. import log
from ..compat import openmmlab
from ..files import nvcodec
from ..loader import Loader
from ..loader.decoding import Trial, TrialBatch
from ..loader.parcel import Effort
from .advice import advise, more_workers
from .choice import (
    Choice,
    Verdict,
    agreed,
    decoder_name,
    has_network,
    has_tickets,
    judge,
    may_skip,
    why_workers,
)
from .limits import Limits
from .loaders import our_loaders
from .pace import WORTH_IT, Feed, Meter, Outlook, Pace, mean_effort
from .probe import batch_size_of
from .timing import BeforeFirstBatch

_ENDED = object()
_TRIAL_IMAGES = 32  # at least, in whole batches
_CHOICE = 'decode/choice'  # in the message hub, which checkpoints hold


def settle_explicit(loader: Loader) -> None:
    """Carry out ``decode='device'``, which needs no look at the files."""
    options = loader.options
    if options.decode == 'worker':
        loader.choices['decode'] = "the workers decode, as decode='worker' asks"
    if options.decode != 'device':
        return
    if may_skip(loader):
        reason = 'a file that is to be skipped must be found bad before its batch is made'
    elif nvcodec.library() is None:
        reason = f'it needs nvImageCodec: {nvcodec.INSTALL}'
    else:
        options.read = replace(options.read, device_kinds=True)
        loader.choices['decode'] = f"{options.device} decodes JPEGs, as decode='device' asks"
        return
    options.decode = 'worker'
    loader.choices['decode'] = f"the workers decode despite decode='device', since {reason}"
    log.warn_once(f'{loader.choices["decode"]}.')


class DecoderHook(BeforeFirstBatch, openmmlab.AfterEachEpoch):
    """Carries out ``decode='auto'``, says what would end a wait, and logs a decoder's counts."""

    _watch: _Watch | None = None

    def before_first_batch(self, runner: Any) -> None:
        self.settle(our_loaders(runner))
        loader = getattr(openmmlab.built_loop(runner, 'train'), 'dataloader', None)
        if isinstance(loader, Loader) and has_tickets(loader):
            self._watch = _Watch(runner, loader)

    def settle(self, loaders: dict[str, Loader]) -> None:
        """Say what ``'auto'`` comes to, as far as that is known before training."""
        for loader in loaders.values():
            if loader.options.decode == 'auto' and 'decode' not in loader.choices:
                reason = why_workers(loader)
                if not reason and nvcodec.library() is None:
                    reason = f'the card needs nvImageCodec for it: {nvcodec.INSTALL}'
                loader.choices['decode'] = (
                    f'the workers decode, since {reason}'
                    if reason
                    else 'the workers decode, unless training waits for them and '
                    f'{loader.options.device} proves quicker'
                )

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._watch is not None and next(self._watch.steps, _ENDED) is _ENDED:
            self._watch = None

    def after_run(self, runner: Any) -> None:
        self._watch = None
        for loader in our_loaders(runner).values():
            loader.routing.trial = None
            loader.routing.decoder.close()

    def before_val(self, runner: Any) -> None:
        self.after_any_epoch(runner)  # iteration-based training has no end of epoch before it

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        if self._watch is not None:
            self._watch.meter.interrupt()
        for name, loader in our_loaders(runner, mode).items():
            # The ranks agree on both of these, so all of them gather the counts or none does.
            if runner.options.decode == 'device' or loader.routing.device_kinds:
                _log_tally(runner, name, loader)


def _log_tally(runner: Any, name: str, loader: Loader) -> None:
    tallies = all_gather_object(loader.routing.decoder.take_tally())
    files = sum(tally.files for tally in tallies)
    failures = sum((tally.failures for tally in tallies), Counter[str]())
    if not files:
        return
    runner.message_hub.update_info(f'decoder/{name}', dict(files=files, failed=failures.total()))
    subject = f'the {loader.options.device.type} decoder in {name}'
    if not failures:
        log.info(f'{subject}: {files} JPEGs, and no failure.')
        return
    causes = '; '.join(f'for {count}, {cause}' for cause, count in failures.most_common(3))
    log.warn(
        f'{subject}: {files} JPEGs, of which it failed on {failures.total()} ({causes}). The '
        "training process decoded those. If they are many, set gpuaug = dict(decode='worker')."
    )


class _Watch:
    """What happens over the first steps of one run. Every rank takes each turn at the same step.

    Attributes:
        steps: Is to be advanced after each training step, until it ends.
    """

    def __init__(self, runner: Any, loader: Loader) -> None:
        self._runner, self._loader, self.meter = runner, loader, Meter(loader)
        decode = loader.options.decode
        # It is open while the card could decode and no choice is made, whatever `decode` allows.
        self._is_open = _on_all_ranks(decode != 'device' and not why_workers(loader))
        self._can_switch = self._is_open and _on_all_ranks(decode == 'auto' and nvcodec.library())
        if self._can_switch:
            self._resume(runner.message_hub.get_info(_CHOICE))
        self.steps = self._steps()

    def _resume(self, choice: Choice | None) -> None:
        device = self._loader.options.device
        if choice is not None and _on_all_ranks(decoder_name(device) in choice['decoders']):
            self._adopt(choice)
            if choice['kinds']:
                log.info(f'{self._loader.options.key}: as before, {choice["why"]}.')

    def _steps(self) -> Iterator[None]:
        loader = self._loader
        # An epoch that fills the image cache, or the box cache, is not like those that follow.
        epoch = length_hint(loader.dataset) // (batch_size_of(loader) * self._runner.world_size) + 1
        fills = loader.cache.holds_all or has_network(loader)
        yield from [None] * max(all_gather_object(epoch if fills else 0))
        pace = yield from self.meter.while_waiting()
        if pace is None:
            if self._is_open and self._can_switch:
                why = 'the workers decode, since training does not wait for them'
                self._choose(Verdict(kinds=[], why=why, is_faulty=False))
            return
        limits, on_card = Limits.read(), None
        outlook = self._outlook(pace, limits)
        if self._is_open:
            batches, encoded = yield from self._trial()
            if not self._can_switch:
                on_card = Feed(loader.num_workers, encoded) if batches else None
            elif self._try_the_card(outlook, limits, batches, encoded):
                del batches
                yield from [None] * self.meter.ahead
                if (pace := (yield from self.meter.while_waiting())) is None:
                    return
                outlook = self._outlook(pace, limits)
        advise(loader, outlook, limits, on_card)

    def _outlook(self, pace: Pace, limits: Limits) -> Outlook:
        efforts = [effort for _, effort in self._loader.findings.efforts][-self.meter.steps :]
        return Outlook(pace, Feed(self._loader.num_workers, mean_effort(efforts)), limits.cores)

    def _trial(self) -> Generator[None, None, tuple[list[TrialBatch], Effort]]:
        """Have the workers leave the JPEGs of a few batches encoded, and see what that saves."""
        loader, first = self._loader, self._first_not_ordered()
        count = max(all_gather_object(-(-_TRIAL_IMAGES // batch_size_of(loader))))
        loader.routing.trial = trial = Trial(range(first, first + count))
        while self._runner.iter < trial.numbers[-1]:
            yield
        loader.routing.trial = None
        efforts = [effort for key, effort in loader.findings.efforts if trial.takes(key)]
        return trial.batches, mean_effort(efforts)

    def _try_the_card(
        self, outlook: Outlook, limits: Limits, batches: list[TrialBatch], encoded: Effort
    ) -> bool:
        """Choose, and say why. Returns whether the card takes over."""
        loader = self._loader
        verdict = agreed(all_gather_object(judge(loader, outlook, batches, encoded)))
        choice = self._choose(verdict)
        line = f'{loader.options.key}: {choice["why"]}.'
        if choice['kinds']:
            line += f" That holds after iteration {choice['since']}; decode='worker' forbids it."
            gain, setting = more_workers(loader, outlook, limits)
            if gain >= WORTH_IT:
                after = 1000 * outlook.step / gain
                line += f' Without the card, {setting} would cut a step to {after:.0f} ms at best.'
        (log.warn if verdict['is_faulty'] else log.info)(line)
        return bool(choice['kinds'])

    def _choose(self, verdict: Verdict) -> Choice:
        decoders = sorted(set(all_gather_object(decoder_name(self._loader.options.device))))
        since = self._first_not_ordered()
        choice = Choice(kinds=verdict['kinds'], since=since, why=verdict['why'], decoders=decoders)
        self._runner.message_hub.update_info(_CHOICE, choice)
        self._adopt(choice)
        return choice

    def _adopt(self, choice: Choice) -> None:
        routing, self._is_open = self._loader.routing, False
        routing.device_kinds, routing.device_from = frozenset(choice['kinds']), choice['since']
        self._loader.choices['decode'] = choice['why']

    def _first_not_ordered(self) -> int:
        """The first iteration whose batch no worker of any rank has been asked for."""
        return self._runner.iter + 1 + self.meter.ahead


def _on_all_ranks(holds: object) -> bool:
    return all(all_gather_object(bool(holds)))
