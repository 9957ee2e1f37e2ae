"""Gives each batch of a run its random key."""

from __future__ import annotations

from collections.abc import Callable

from ..plan import Key


class Keys:
    """Makes keys from the run's seed, rank, epoch and iteration.

    The training loop's batches are keyed by their iteration, so a resumed run repeats them. Any
    other use is keyed by when it begins, and by the number of such uses at that moment.

    Args:
        now: Gives the key of this moment: the run's seed, the rank, the epoch and the iteration.
        repeats: Whether every pass draws the same, as those of validation and test do.

    Attributes:
        endless: Whether the loop follows each pass with another, as an iteration-based one does.
    """

    endless = False

    def __init__(self, now: Callable[[], Key], repeats: bool = False) -> None:
        self._now, self._repeats = now, repeats
        self._loop_at: int | None = None
        self._moment, self._uses = Key(), 0

    def expect_loop(self, iteration: int) -> None:
        """The next pass is the training loop's own, and begins with this iteration's batch."""
        self._loop_at = iteration

    def for_pass(self) -> Key:
        """The key of the first batch of a pass over a loader."""
        if self._repeats:
            return self._now()._replace(epoch=0, batch=0)
        start, self._loop_at = self._loop_at, None
        return self._extra(self._count()) if start is None else self._now()._replace(batch=start)

    def for_batch(self, training: bool) -> Key:
        """A key for a batch that came with none. In training it is the one that it would have."""
        uses = self._count()
        return self._moment if training and uses == 1 else self._extra(uses)

    def _count(self) -> int:
        now = self._now()
        self._moment, self._uses = now, self._uses + 1 if now == self._moment else 1
        return self._uses

    def _extra(self, uses: int) -> Key:
        return self._moment._replace(sweep=self._moment.batch << 32 | uses, batch=0)
