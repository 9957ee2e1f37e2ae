"""Random numbers that depend on what they are for, and not on where or when they are drawn."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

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

    def sample_seed(self, row: int) -> int:
        """The seed of the sample at this place of the batch."""
        return _first_seed(self) + (row << 32)

    def generator(self, *use: str | int) -> np.random.Generator:
        """A new generator for one ``use``. Each use has its own sequence."""
        return np.random.default_rng(self.number(*use))


@functools.lru_cache(8)
def _first_seed(key: Key) -> int:
    return key.number('sample')


def library_seeds(seed: int) -> tuple[int, ...]:
    """Unrelated seeds for Python, NumPy and torch, and two for a library with its own generators.

    From one seed, NumPy and torch would draw the same numbers.
    """
    return struct.unpack('<5I', hashlib.blake2b(str(seed).encode(), digest_size=20).digest())


class RandomState(NamedTuple):
    """The states of Python's, NumPy's and torch's global generators."""

    python: tuple
    numpy: Any
    torch: bytes

    @classmethod
    def now(cls) -> RandomState:
        return cls(
            random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()
        )

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(self.torch), dtype=torch.uint8))


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch on the host."""
    for_python, for_numpy, for_torch, *_ = library_seeds(seed)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


def device_generator(device: torch.device) -> torch.Generator | None:
    """The global generator of a card that is in use."""
    if device.type != 'cuda' or not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


@contextlib.contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed Python, NumPy and torch for the block, and leave them as they were after it."""
    before, card = RandomState.now(), device_generator(device)
    seed_globals(seed)
    if card is not None:
        card_before = card.get_state()
        card.manual_seed(library_seeds(seed)[2])
    try:
        yield
    finally:
        before.restore()
        if card is not None:
            card.set_state(card_before)
