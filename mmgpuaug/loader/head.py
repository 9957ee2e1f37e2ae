"""The tensors of mmseg's and mmdet's data samples travel in the head of the batch's buffer.

So the one upload of the pixels brings them too, each in the smallest type that holds it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..lazy import Lazy
from ..plan import Sources
from . import sending

_ALIGNMENT = 64


class _Entry(NamedTuple):
    """Where a tensor lies in the head, how it is stored there, and its own type."""

    start: int
    stop: int
    stored: torch.dtype
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, head: torch.Tensor) -> torch.Tensor:
        """A copy, since a metric may keep it for longer than the batch lives."""
        stored = head[self.start : self.stop].view(self.stored).view(self.shape)
        return stored.to(self.dtype, copy=True)


@dataclass(eq=False)
class PackedSamples(Lazy):
    """Data samples whose tensors are in a head. Made, they are stock's samples on the host.

    Attributes:
        content: The samples as bytes, less those tensors.
        head: In the training process, a copy of the head, so that they hold no slot.
    """

    content: bytes
    entries: list[_Entry]
    count: int
    head: torch.Tensor | None = None

    def __len__(self) -> int:
        return self.count

    def received(self, sources: Sources) -> PackedSamples:
        return replace(self, head=sources.data[: sources.starts[0]].clone())

    def make(self) -> list:
        assert self.head is not None
        return self.over(self.head)

    def over(self, buffer: torch.Tensor) -> list:
        """New samples, with their tensors on the device of the batch's ``buffer``."""
        return sending.loads(self.content, [entry.read(buffer) for entry in self.entries])


class Head:
    """Lays out the tensors that moving these data samples to a device would move.

    Attributes:
        nbytes: What they take.
    """

    def __init__(self, samples: list) -> None:
        tensors = list({id(one): one for s in samples for one in _moved(s)}.values())
        self._stored, entries, self.nbytes = list(map(sending.narrowed, tensors)), [], 0
        for tensor, stored in zip(tensors, self._stored, strict=True):
            start, shape = self.nbytes, tuple(tensor.shape)
            entries.append(_Entry(start, start + stored.nbytes, stored.dtype, shape, tensor.dtype))
            self.nbytes += -(-stored.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.samples = PackedSamples(sending.dumps_without(samples, tensors), entries, len(samples))

    def write(self, buffer: torch.Tensor, sources: Sources) -> Sources:
        """Fill the start of ``buffer``, whose rest holds ``sources``. Gives them over all of it."""
        for entry, stored in zip(self.samples.entries, self._stored, strict=True):
            buffer[entry.start : entry.stop].view(entry.stored).view(entry.shape).copy_(stored)
        images = replace(sources.images, data=buffer, offsets=sources.images.offsets + self.nbytes)
        return replace(sources, images=images, starts=sources.starts + self.nbytes)


def _moved(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in data fields, and those of mmdet's boxes. Metainfo stays on the host."""
    if hasattr(value, 'metainfo_keys'):
        for field in value.values():
            yield from _moved(field)
    elif hasattr(value, 'to') and sending.is_plain(tensor := getattr(value, 'tensor', value)):
        yield tensor
