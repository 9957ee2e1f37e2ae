"""Random numbers that depend on what they are for, and not on where or when they are drawn."""

from __future__ import annotations

import contextlib
import hashlib
import random
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch


class Key(NamedTuple):
    """Names one batch of a run. Every draw for that batch follows from it.

    Attributes:
        sweep: Which pass over the loader this is. The training loop's own passes are 0.
        batch: The batch's number. In the training loop that is the iteration.

    Example:
        >>> key = Key(seed=1, batch=7)
        >>> key.generator('flip').random() == key.generator('flip').random()
        True
        >>> key.generator('flip').random() == key.generator('crop').random()
        False
    """

    seed: int = 0
    rank: int = 0
    loader: str = ''
    epoch: int = 0
    sweep: int = 0
    batch: int = 0

    def number(self, *use: str | int) -> int:
        """128 random bits for one ``use``."""
        text = '/'.join(map(str, (*self, *use)))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), 'little')

    def generator(self, *use: str | int) -> np.random.Generator:
        """A new generator for one ``use``. Each use has its own sequence."""
        return np.random.default_rng(self.number(*use))


class Stream:
    """The random numbers of one use of a step. The steps inside it get streams of their own.

    Args:
        source: A key; or a generator, which all the streams then share.
        path: The place of this use: a pipeline's name, then a position at each depth.
        inner: How many inner streams count as given out already.
    """

    def __init__(
        self, source: Key | np.random.Generator, path: tuple[str | int, ...] = (), inner: int = 0
    ) -> None:
        self._source, self._path, self._inner = source, path, inner
        self._rng = None if isinstance(source, Key) else source

    @property
    def rng(self) -> np.random.Generator:
        if self._rng is None:
            assert isinstance(self._source, Key)
            self._rng = self._source.generator(*self._path)
        return self._rng

    def next_inner(self) -> Stream:
        self._inner += 1
        return Stream(self._source, (*self._path, self._inner))


def library_seeds(seed: int) -> tuple[int, ...]:
    """Five unrelated seeds. From one seed, NumPy and torch would draw the same numbers."""
    return struct.unpack('<5I', hashlib.blake2b(str(seed).encode(), digest_size=20).digest())


@contextlib.contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed Python, NumPy and torch for the block, and leave them as they were after it."""
    generators, seeds = [torch.default_generator], library_seeds(seed)
    if device.type == 'cuda' and torch.cuda.is_initialized():
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    python, numpy = random.getstate(), np.random.get_state()
    states = [generator.get_state() for generator in generators]
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    for generator in generators:
        generator.manual_seed(seeds[2])
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
