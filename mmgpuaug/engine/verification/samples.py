"""Judges one sample: first as the model gets it and then, if that is not stock's, step by step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from mmpretrain.datasets.transforms import Lighting, SolarizeAdd

from ...lazy import BatchStep, adapter_for
from ...lazy.record import Outcome
from ...loader.datasets import is_trusted
from ..snapshots import Snapshot
from .differences import Difference, Kind, ModelInput, of_fields, of_images, of_inputs, of_samples
from .stock import Fetched, Seen, Stock, Turn

_RERUNS = 32  # of stock, to see whether a step of the user's gives one result from one seed
# Our steps write these in the results only when they run one image at a time.
_WRITTEN_AT_THE_END = ('homography_matrix', 'source_shape')
AFTER_THE_STEPS = 'the pack step, the collate function or the preprocessor'


class Reach(Enum):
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
        inputs, steps: Ours and stock's: its worst view, and the snapshots where it departs.
    """

    name: str
    reach: Reach = Reach.NOTHING
    differences: list[Difference] = field(default_factory=list)
    departs_at: str = ''
    faults: list[str] = field(default_factory=list)
    gaps: set[str] = field(default_factory=set)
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
    verdict.reach = Reach.MODEL_INPUT
    if len(ours) != len(theirs):
        text = f'there are {len(ours)} views, for {len(theirs)}'
        verdict.differences = [Difference(Kind.PIXELS, float('inf'), 0, text)]
        return
    last = next(reversed(fetched.seen.values()), None) if len(theirs) == 1 else None
    image = last and last.snapshot.image
    same = [one for one in fetched.seen.values() if last and one.snapshot.image is image]
    noise = next((one.noise for one in same if one.noise is not None), None)
    pairs = list(zip(ours, theirs, strict=True))
    pixels = [of_inputs(*pair, preprocessor, bound, image, noise) for pair in pairs]
    verdict.inputs = pairs[max(range(len(pairs)), key=lambda view: pixels[view].amount)]
    verdict.differences = pixels + [
        difference
        for mine, stock in pairs
        if not stock.view
        for difference in of_samples(mine.sample, stock.sample, fetched.left_behind)
    ]
    verdict.gaps.update(_noise(one) for one in same if one.noise is not None)
    verdict.gaps.update(
        f'{key}, which follows the image through {step} here, and not so in stock'
        for key, step in fetched.left_behind.items()
    )


def _noise(seen: Seen) -> str:
    return f'the noise of {seen.label}, which the device draws; the pixels round it were compared'


class SecondLook:
    """Finds the step at which a sample departs, or the reason why it had to.

    Each of stock's steps is given our image from the step before, so that it answers for its own
    error alone: Equalize, for one, magnifies what a resize before it has rounded another way.
    """

    def __init__(self, stock: Stock) -> None:
        adapters = map(adapter_for, stock.steps)
        self._can_repeat = not any(adapter and adapter.keeps_state for adapter in adapters)
        self._is_trusted = is_trusted(stock.dataset)
        self._unsteady: set[str] = set()

    def judge_steps(
        self,
        verdict: Verdict,
        ours: Mapping[Turn, Snapshot],
        fetched: Fetched,
        fetch: Callable[..., Fetched],
    ) -> Fetched | None:
        """Returns stock's sample if the model's inputs are still to be compared.

        Args:
            fetch: Fetches stock's sample anew; see ``Stock.fetch``.
        """
        fetched = fetch(given=ours) if self._can_repeat else fetched
        found: list[Difference] = []
        noisy, reach = None, Reach.NOTHING

        def stop(gap: str) -> None:
            verdict.reach, verdict.differences, verdict.inputs = reach, found, None
            verdict.gaps.add(gap)

        for number, (turn, seen) in enumerate(fetched.seen.items()):
            if turn not in ours:
                continue
            own = self._differences(verdict, ours[turn], seen)
            if not _past(own):
                found, noisy = found + own, noisy or (seen if seen.noise is not None else None)
                waited = getattr(adapter_for(seen.snapshot.step), 'outcome', 0) is Outcome.WAITED
                reach = Reach.SOME_STEPS if waited else reach
                continue
            if noisy is not None:
                return stop(f'what follows the noise of {noisy.label}, whose draws then differ')
            is_users = adapter_for(seen.snapshot.step) is None
            if not (is_users or (number == 0 and not self._is_trusted)) or not self._varies(
                seen.label, turn, fetched, fetch
            ):
                verdict.steps, verdict.differences = (
                    (ours[turn], seen.snapshot),
                    [*verdict.differences, *own],
                )
                return verdict.depart(seen.label, own)
            reason = _own_draws(seen) if is_users else _DATASETS_DRAWS
            only_values = all(one.kind is Kind.PIXELS and one.amount < 1e30 for one in _past(own))
            if not (only_values and is_users and self._can_repeat):
                return stop(f'{reason}, and all that follows it')
            verdict.gaps.add(f'{reason}; the steps after it were compared, from our image')
        if fetched.error is not None:
            said = f'{type(fetched.error).__name__}: {str(fetched.error).strip():.200}'
            return stop(
                f'{fetched.running} and all that follows it, which stock cannot run ({said})'
            )
        verdict.differences = found
        return fetched

    def explain_the_end(
        self, verdict: Verdict, fetched: Fetched, varies: Callable[[], bool]
    ) -> str:
        """Why the model's input may differ though each step agrees; nothing if it may not."""
        seen = list(fetched.seen.values())
        noisy = next((one for one in seen if one.noise is not None), None)
        if noisy is not None and noisy.snapshot.image is not seen[-1].snapshot.image:
            return f'what follows the noise of {noisy.label}, whose draws then differ'
        if not self._is_trusted and self._can_repeat and varies():
            return _DATASETS_DRAWS
        return ''

    def _differences(self, verdict: Verdict, ours: Snapshot, seen: Seen) -> list[Difference]:
        theirs, ignored = seen.snapshot, seen.noise
        found = list(of_fields(ours.fields, theirs.fields, (*seen.unknown, *_WRITTEN_AT_THE_END)))
        if ours.image is None or theirs.image is None:
            return found
        if ignored is not None:
            verdict.gaps.add(_noise(seen))
        if (
            isinstance(theirs.step, Lighting | SolarizeAdd)
            and ours.image.shape == theirs.image.shape
        ):
            ignored = ((ours.image == 0) | (ours.image == 255)) & (ours.image != theirs.image)
            if ignored.any():
                verdict.gaps.add(f"the pixels that stock's {seen.label} wraps round, and we clip")
        return [of_images(ours.image, theirs.image, seen.bound, ignored), *found]

    def _varies(
        self, label: str, turn: Turn, fetched: Fetched, fetch: Callable[..., Fetched]
    ) -> bool:
        """Whether stock departs from itself by this step, from one seed."""
        first = fetched.seen[turn].snapshot
        for _ in range(0 if label in self._unsteady else _RERUNS):
            seen = fetch(given=fetched.given).seen.get(turn)
            if seen is None or _differ(first, seen.snapshot):
                self._unsteady.add(label)
                break
        return label in self._unsteady


_DATASETS_DRAWS = "the dataset's own code, which gives several samples from one seed in stock too"


def _own_draws(seen: Seen) -> str:
    if isinstance(seen.snapshot.step, BatchStep):
        return f'{seen.label}, which draws for a whole batch'
    return f'{seen.label}, which has a generator or a state of its own'


def _differ(first: Snapshot, second: Snapshot) -> bool:
    found = list(of_fields(first.fields, second.fields, ()))
    if first.image is not None and second.image is not None:
        found.append(of_images(first.image, second.image, 0))
    return bool(_past(found))
