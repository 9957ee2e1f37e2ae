"""Watches the first steps of training for a wait for data, and reports on the device's decoder."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from operator import length_hint

from .. import log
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
    judge,
    may_skip,
    why_workers,
)
from .limits import Limits
from .pace import WORTH_IT, Feed, Meter, Outlook, Pace, mean_effort
from .probe import batch_size_of
from .ranks import Gather, world_size

_ENDED = object()
_TRIAL_IMAGES = 32  # at least, in whole batches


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


def settle_auto(loader: Loader) -> None:
    """Say what ``'auto'`` comes to, as far as that is known before training."""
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


def log_tally(name: str, loader: Loader, gather: Gather) -> dict[str, int] | None:
    """Log what the device's decoder has done since the last call, and return those counts."""
    tallies = gather(loader.routing.decoder.take_tally())
    files = sum(tally.files for tally in tallies)
    failures = sum((tally.failures for tally in tallies), Counter[str]())
    if not files:
        return None
    counts = dict(files=files, failed=failures.total())
    subject = f'the {loader.options.device.type} decoder in {name}'
    if not failures:
        log.info(f'{subject}: {files} JPEGs, and no failure.')
        return counts
    causes = '; '.join(f'for {count}, {cause}' for cause, count in failures.most_common(3))
    setting = loader.options.setting("decode='worker'")
    log.warn(
        f'{subject}: {files} JPEGs, of which it failed on {failures.total()} ({causes}). The '
        f'training process decoded those. If they are many, set {setting}.'
    )
    return counts


@dataclass
class Loop:
    """The training loop that is watched.

    Attributes:
        iteration: Gives the number of the batch that has just been used.
        end: The number at which the numbering starts again, if it does.
        earlier: What the run that this one resumes has chosen.
        keep: Is given a new choice.
    """

    iteration: Callable[[], int]
    gather: Gather
    end: float = math.inf
    earlier: Choice | None = None
    keep: Callable[[Choice], None] = lambda choice: None

    def on_all_ranks(self, holds: object) -> bool:
        return all(self.gather(bool(holds)))


class Watch:
    """What happens over the first steps of one run. Every rank takes each turn at the same step."""

    def __init__(self, loader: Loader, loop: Loop) -> None:
        self._loop, self._loader, self.meter = loop, loader, Meter(loader, loop.gather)
        decode = loader.options.decode
        # It is open while the card could decode and no choice is made, whatever `decode` allows.
        self._is_open = loop.on_all_ranks(decode != 'device' and not why_workers(loader))
        self._can_switch = self._is_open and loop.on_all_ranks(
            decode == 'auto' and nvcodec.library()
        )
        if self._can_switch:
            self._resume(loop.earlier)
        self._turns = self._steps()

    def step(self) -> bool:
        """Call it after each training step, until it returns False."""
        return next(self._turns, _ENDED) is not _ENDED

    def _resume(self, choice: Choice | None) -> None:
        device = self._loader.options.device
        if choice is not None and self._loop.on_all_ranks(
            decoder_name(device) in choice['decoders']
        ):
            self._adopt(choice)
            if choice['kinds']:
                log.info(f'{self._loader.options.key}: as before, {choice["why"]}.')

    def _steps(self) -> Iterator[None]:
        loader = self._loader
        # An epoch that fills the image cache, or the box cache, is not like those that follow.
        epoch = length_hint(loader.dataset) // (batch_size_of(loader) * world_size()) + 1
        fills = loader.cache.holds_all or has_network(loader)
        yield from [None] * max(self._loop.gather(epoch if fills else 0))
        pace = yield from self.meter.while_waiting()
        if pace is None:
            if self._is_open and self._can_switch:
                why = 'the workers decode, since training does not wait for them'
                self._choose(Verdict(kinds=[], why=why, is_faulty=False))
            return
        limits, on_card = Limits.read(gather=self._loop.gather), None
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
        loader = self._loader
        count = max(self._loop.gather(-(-_TRIAL_IMAGES // batch_size_of(loader))))
        while (first := self._first_not_ordered()) + count >= self._loop.end:
            yield
        loader.routing.trial = trial = Trial(range(first, first + count))
        while self._loop.iteration() < trial.numbers[-1]:
            yield
        loader.routing.trial = None
        efforts = [effort for key, effort in loader.findings.efforts if trial.takes(key)]
        return trial.batches, mean_effort(efforts)

    def _try_the_card(
        self, outlook: Outlook, limits: Limits, batches: list[TrialBatch], encoded: Effort
    ) -> bool:
        """Choose, and say why. Returns whether the card takes over."""
        loader = self._loader
        verdict = agreed(self._loop.gather(judge(loader, outlook, batches, encoded)))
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
        decoders = sorted(set(self._loop.gather(decoder_name(self._loader.options.device))))
        since = self._first_not_ordered()
        choice = Choice(kinds=verdict['kinds'], since=since, why=verdict['why'], decoders=decoders)
        self._loop.keep(choice)
        self._adopt(choice)
        return choice

    def _adopt(self, choice: Choice) -> None:
        routing, self._is_open = self._loader.routing, False
        routing.device_kinds, routing.device_from = frozenset(choice['kinds']), choice['since']
        self._loader.choices['decode'] = choice['why']

    def _first_not_ordered(self) -> int:
        """The first iteration whose batch no worker of any rank has been asked for."""
        return self._loop.iteration() + 1 + self.meter.ahead
