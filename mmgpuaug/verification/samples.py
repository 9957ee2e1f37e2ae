"""Judges one sample: first as the model gets it and then, if that is not stock's, step by step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import partial
from typing import Any

import numpy as np

from ..lazy import Adapter, BatchStep, adapter_for
from ..lazy.record import Outcome
from .differences import Difference, Kind, ModelInput, of_fields, of_images, of_inputs, of_samples
from .fetched import Fetched, Seen, Stock, Turn, by_turn
from .snapshots import Snapshot, flattened

_RERUNS = 32  # of stock, to see whether a step of the user's gives one result from one seed
# Our steps write these in the results only when they run one image at a time.
_WRITTEN_AT_THE_END = ('homography_matrix', 'source_shape')
_AFTER_THE_STEPS = 'the end (packing, collating or preprocessing)'
_DATASETS_DRAWS = "the dataset's own code, which gives several samples from one seed in stock too"


class Reach(IntEnum):
    """How far a sample was compared."""

    NOTHING = auto()
    SOME_STEPS = auto()
    MODEL_INPUT = auto()


@dataclass
class Verdict:
    """What is known of one sample.

    Attributes:
        departs_at: If it is not stock's, the first step that is past its bounds.
        faults: The differences there.
        gaps: What could not be compared, and why.
        left_behind: The keys of the targets that stock does not move as we do.
        inputs, steps: Ours and stock's: its worst view, and the snapshots where it departs.
    """

    name: str
    reach: Reach = Reach.NOTHING
    differences: list[Difference] = field(default_factory=list)
    departs_at: str = ''
    faults: list[str] = field(default_factory=list)
    gaps: set[str] = field(default_factory=set)
    left_behind: Collection[str] = ()
    inputs: tuple[ModelInput, ModelInput] | None = None
    steps: tuple[Snapshot, Snapshot] | None = None

    @property
    def is_within_bounds(self) -> bool:
        return self.reach is Reach.MODEL_INPUT and not _past(self.differences)

    @property
    def badness(self) -> tuple[bool, float]:
        pixels = (one.amount for one in self.differences if one.kind is Kind.PIXELS)
        return bool(self.departs_at), max(pixels, default=0.0)

    def depart(self, step: str, differences: list[Difference]) -> None:
        self.departs_at, self.faults = step, [one.text for one in _past(differences)]


def _past(differences: list[Difference]) -> list[Difference]:
    return [one for one in differences if one.is_past]


def judge_inputs(
    verdict: Verdict,
    ours: list[ModelInput],
    theirs: list[ModelInput],
    fetched: Fetched,
    preprocessor: Any,
    bound: float,
) -> None:
    """Compare the views of a sample as the model gets them."""
    verdict.reach, verdict.left_behind = Reach.MODEL_INPUT, fetched.left_behind
    if len(ours) != len(theirs):
        text = f'there are {len(ours)} views, for {len(theirs)}'
        verdict.differences = [Difference(Kind.PIXELS, float('inf'), 0, text)]
        return
    last = next(reversed(fetched.seen.values()), None) if len(theirs) == 1 else None
    image = last.snapshot.image if last else None
    noisy = last and _last_noise(fetched)
    noise = noisy.noise if noisy else None
    pairs = list(zip(ours, theirs, strict=True))
    pixels = [of_inputs(*pair, preprocessor, bound, image, noise) for pair in pairs]
    verdict.inputs = pairs[max(range(len(pairs)), key=lambda view: pixels[view].amount)]
    verdict.differences = pixels + [
        difference
        for mine, stock in pairs
        if not stock.view
        for difference in of_samples(mine.sample, stock.sample, fetched.left_behind)
    ]
    verdict.gaps.update([_noise(noisy)] if noisy else ())
    verdict.gaps.update(
        f'{key}, which follows the image through {step} here, and not so in stock'
        for key, step in fetched.left_behind.items()
    )


def said(error: Exception) -> str:
    """An error in one line. A DataLoader puts a worker's traceback before its message."""
    last = (str(error).strip().splitlines() or [''])[-1]
    return f'{type(error).__name__}: {last.rpartition(f"{type(error).__name__}: ")[2]:.300}'


class SecondLook:
    """Finds the step at which a sample departs, or the reason why it had to.

    Each of stock's steps is given our image from the step before, so that it answers for its own
    error alone: Equalize, for one, magnifies what a resize before it has rounded another way.

    Args:
        fetched: Stock's sample. It is fetched anew, unless a step remembers earlier samples.
        fetch: Does that; see ``Stock.fetch``.
        watched: Our snapshots.
    """

    def __init__(
        self,
        stock: Stock,
        verdict: Verdict,
        fetched: Fetched,
        fetch: Callable[..., Fetched],
        watched: Sequence[Snapshot],
    ) -> None:
        self._stock, self._verdict, self._ours = stock, verdict, by_turn(watched)
        self._fetch = partial(fetch, given=self._ours if stock.repeats else None)
        self.fetched = self._fetch() if stock.repeats else fetched
        self._found: list[Difference] = []
        self._reach, self._noisy = Reach.NOTHING, ''

    def steps_agree(self) -> bool:
        """If they do not, the verdict says why."""
        verdict, seen_steps = self._verdict, self.fetched.seen
        for number, turn in enumerate(turn for turn in seen_steps if turn in self._ours):
            ours, seen = self._ours[turn], seen_steps[turn]
            found, adapter = _of_step(ours, seen), self._adapter(seen)
            if not _past(found):
                self._take(seen, found, adapter is not None and adapter.outcome is Outcome.WAITED)
            elif self._noisy:
                return self._stop(self._noisy)
            elif adapter is None and self._varies([turn]):
                only_values = all(d.kind is Kind.PIXELS and d.amount < np.inf for d in _past(found))
                if not (only_values and self._stock.repeats):
                    return self._stop(f'{_own_draws(seen)}, and all that follows it')
                verdict.gaps.add(_own_draws(seen))
            elif number == 0 and not self._stock.is_trusted and self._varies([turn]):
                return self._stop(_DATASETS_DRAWS)
            else:
                verdict.steps, verdict.differences = (
                    (ours, seen.snapshot),
                    verdict.differences + found,
                )
                verdict.depart(seen.label, found)
                return False
        if (error := self.fetched.error) is not None:
            step = self.fetched.running
            return self._stop(
                f'{step} and all that follows it, which stock cannot run ({said(error)})'
            )
        verdict.reach, verdict.differences = self._reach, self._found
        return True

    def has_own_draws(self) -> bool:
        """Whether a step of the user's draws from a generator that the seed does not reach."""
        seen = self.fetched.seen
        users = [turn for turn, one in seen.items() if self._adapter(one) is None]
        turn = self._varies([t for t in users if not isinstance(seen[t].snapshot.step, BatchStep)])
        if turn is not None:
            self._verdict.gaps.add(_own_draws(seen[turn]))
        return turn is not None

    def conclude(self, others_differ: bool) -> None:
        """Once the steps agree, and the model's inputs have been compared again.

        Args:
            others_differ: Whether another sample of its batch is not stock's.
        """
        verdict = self._verdict
        if verdict.is_within_bounds:
            verdict.differences = verdict.differences + self._found
        elif verdict.reach is not Reach.MODEL_INPUT:
            return
        elif self._noisy and not _last_noise(self.fetched):
            self._stop(self._noisy)
        elif others_differ and len({one.pixels.shape for one in verdict.inputs or ()}) > 1:
            self._stop("the model's input, since another sample has changed the batch's padding")
        elif not self._stock.is_trusted and self._stock.repeats and self._sample_varies():
            self._stop(_DATASETS_DRAWS)
        else:
            verdict.depart(_AFTER_THE_STEPS, verdict.differences)

    def _adapter(self, seen: Seen) -> Adapter | None:
        return adapter_for(seen.snapshot.step, self._stock.adapters)

    def _take(self, seen: Seen, found: list[Difference], has_waited: bool) -> None:
        self._found = self._found + found
        self._reach = Reach.SOME_STEPS if has_waited else self._reach
        if seen.noise is not None:
            self._verdict.gaps.add(_noise(seen))
            self._noisy = f'what follows the noise of {seen.label}, whose draws then differ'

    def _stop(self, gap: str) -> bool:
        verdict = self._verdict
        verdict.reach, verdict.differences, verdict.inputs = self._reach, self._found, None
        verdict.gaps.add(gap)
        return False

    def _varies(self, turns: Sequence[Turn]) -> Turn | None:
        """One of these steps at which stock departs from itself, from one seed."""
        first, unsteady = self.fetched.seen, self._stock.unsteady
        for turn in turns:
            if isinstance(step := first[turn].snapshot.step, BatchStep):
                return turn if step.random else None
            if first[turn].label in unsteady:
                return turn
        for _ in range(_RERUNS if turns else 0):
            again = self._fetch().seen
            for turn in turns:
                exact = replace(first[turn], bound=0)
                if turn not in again or _past(_of_step(again[turn].snapshot, exact)):
                    unsteady.add(first[turn].label)
                    return turn
        return None

    def _sample_varies(self) -> bool:
        """Whether the dataset makes something else of what its pipeline gives, each time."""
        first = flattened(self.fetched.sample)
        found = (flattened(self._fetch().sample) for _ in range(_RERUNS))
        return any(_past(list(of_fields(one, first, ()))) for one in found)


def _of_step(ours: Snapshot, seen: Seen) -> list[Difference]:
    theirs = seen.snapshot
    found = list(of_fields(ours.fields, theirs.fields, (*seen.unknown, *_WRITTEN_AT_THE_END)))
    if ours.image is None or theirs.image is None:
        return found
    return [of_images(ours.image, theirs.image, seen.bound, seen.noise), *found]


def _last_noise(fetched: Fetched) -> Seen | None:
    """The step that has drawn noise, if none after it has changed the image."""
    seen = list(fetched.seen.values())
    noisy = (one for one in seen if one.noise is not None)
    return next((one for one in noisy if one.snapshot.image is seen[-1].snapshot.image), None)


def _noise(seen: Seen) -> str:
    return f'the noise of {seen.label}, which the device draws; the pixels round it were compared'


def _own_draws(seen: Seen) -> str:
    if isinstance(seen.snapshot.step, BatchStep):
        return f'{seen.label}, which draws for a whole batch'
    return f'{seen.label}, which has a generator or a state of its own'
