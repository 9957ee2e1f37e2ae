"""How a Plan merges steps, and the steps of alternatives, into few stages."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from .geometry import Resample, Warp
from .pixel import Pixel
from .stage import Stage

S = TypeVar('S', bound=Stage)
T = TypeVar('T')


class _Cursor(NamedTuple):
    """The last stage that the current branch used, and what it holds there if it resamples."""

    position: int = -1
    scaled: bool = False
    padded: bool = False


class Staging:
    """The stages of a Plan, and the images as those leave them. See ``Plan`` for the attributes."""

    def __init__(self, sizes: np.ndarray, pixel: Pixel) -> None:
        self.sizes, self.pixel = sizes.copy(), pixel
        self.stages = []
        self.sealed = 0  # stages before this one take no more steps
        self._cursor = _Cursor()

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def channels(self) -> int:
        return self.pixel.channels

    @cached_property
    def stages(self) -> list[Stage]:
        """What will happen to the images, in order."""
        return pickle.loads(zlib.decompress(self._folded))

    def fold(self) -> None:
        """Keep the stages as a few bytes until they are next read, which they may never be."""
        self._folded = zlib.compress(pickle.dumps(self.stages), level=1)
        del self.stages

    def branches(self, alternatives: Iterable[T]) -> Iterator[T]:
        """Iterate over alternatives that plan disjoint sets of images, so they share stages."""
        start = self._cursor
        ends = [start]
        for alternative in alternatives:
            self._cursor = start
            yield alternative
            ends.append(self._cursor)
        last = max(ends).position
        ends = [end for end in ends if end.position == last]
        self._cursor = _Cursor(last, any(e.scaled for e in ends), any(e.padded for e in ends))

    def geometry(self) -> list[Resample | Warp]:
        """The stages that move pixels."""
        return [op for op in self.stages if isinstance(op, Resample | Warp)]

    def leading_resamples(self) -> list[Resample]:
        """The stages before the first that does anything else."""
        return list(itertools.takewhile(lambda op: isinstance(op, Resample), self.stages))  # type: ignore[arg-type]

    def matrices(self) -> np.ndarray:
        """(N, 3, 3) maps from source to output (x, y, 1), where pixel i spans [i, i + 1)."""
        steps = [op.matrices() for op in self.geometry()]
        total = steps[0] if steps else np.tile(np.eye(3), (len(self), 1, 1))
        for step in steps[1:]:
            total = step @ total
        return total

    def _resample(self, fresh: bool = False) -> Resample:
        position = self._cursor.position
        if not fresh and position >= self.sealed:
            op = self.stages[position]
            if isinstance(op, Resample):
                return op
        return self._stage(Resample, self.sizes, self.pixel)

    def _resized(self, op: Resample | Warp, rows: np.ndarray | slice) -> None:
        self.sizes[rows] = op.size[rows]
        for later in self.stages[self._cursor.position + 1 :]:  # made by an earlier branch
            if isinstance(later, Resample):
                later.reset(rows, op.size[rows])

    def _stage(self, kind: type[S], *arguments: object) -> S:
        """The first stage of this kind that this branch has not passed, or a new one."""
        for position in range(max(self._cursor.position + 1, self.sealed), len(self.stages)):
            op = self.stages[position]
            if isinstance(op, kind):
                self._cursor = _Cursor(position)
                return op
        return self.add(kind(*arguments))

    def add(self, op: S) -> S:
        """Append a stage, which the current branch has then passed."""
        self._cursor = _Cursor(len(self.stages))
        self.stages.append(op)
        return op
