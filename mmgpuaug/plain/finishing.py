"""A collated batch on its way from a worker, and what turns it into the user's, on their device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torchvision import tv_tensors

from ..files import BadFileError
from ..kernels import Execution
from ..lazy import WaitingTensor, peek
from ..lazy.forms import stacked
from ..lazy.run import NewKernels
from ..lazy.stacks import Stack
from ..lazy.waiting import waiting_in
from ..loader import LoaderOptions
from ..loader.batch import SuspendedPart
from .structure import mapped

COLLATED = 'collated'  # the key of the Collated in a Batch, whose 'inputs' are the images


class Rows:
    """Stands in a batch for a waiting tensor, whose images are the plan's rows from ``first`` on.

    Attributes:
        joining: That of a stack. None if it is the one image.
    """

    def __init__(self, first: int, tensor: WaitingTensor) -> None:
        self.forms: list[Any] = [image.tensor for image in waiting_in(tensor)]
        self.rows = slice(first, first + len(self.forms))
        self.joining = tensor.lazy.joining if type(tensor.lazy) is Stack else None

    def tensor(self, done: Execution) -> torch.Tensor:
        batch = stacked(Execution(done.kernels, done.images.take(self.rows)), self.forms)
        if self.joining is not None:
            return self.joining.of(batch)
        return tv_tensors.Image(batch[0]) if self.forms[0].is_tv_image else batch[0]

    def pin_memory(self) -> Rows:
        self.joining = mapped(_pinned, self.joining)
        return self


@dataclass
class Collated:
    """What the collate function has returned, with Rows where pixels wait."""

    value: Any

    def pin_memory(self) -> Collated:
        """torch's own would also turn tuples into lists."""
        return Collated(mapped(_pinned, self.value))


def finished(batch: Any, options: LoaderOptions) -> Any:
    """The user's batch, from what the loader has received. All its images have new memory."""
    try:
        return _finished(batch, options.new_kernels)
    except BadFileError:  # the device's decoder has found it, and its dataset must see it too
        if getattr(batch, 'fetch_again', None) is None:
            raise
    return _finished(batch.fetch_again(), options.new_kernels)


def _finished(batch: dict, new_kernels: NewKernels) -> Any:
    images = peek(batch, 'inputs')
    if isinstance(images, SuspendedPart):
        return _finished(images.suspended.batch(), new_kernels)
    value = batch[COLLATED].value
    if images is None:
        return value
    done = images.execute(new_kernels)
    tensor_for = cache(lambda rows: rows.tensor(done))  # a tensor may stand in two places
    return mapped(lambda leaf: tensor_for(leaf) if type(leaf) is Rows else leaf, value)


def placed(value: Any, device: torch.device, pinned: bool) -> Any:
    """The same structure with its tensors on ``device`` or, if that is the host, pinned there."""
    if device.type == 'cpu':
        return mapped(_pinned, value) if pinned and torch.cuda.is_available() else value

    def moved(leaf: Any) -> Any:
        moves = isinstance(leaf, torch.Tensor | PackedSequence)
        return leaf.to(device, non_blocking=device.type == 'cuda') if moves else leaf

    return mapped(moved, value)


def _pinned(leaf: Any) -> Any:
    """A sparse tensor cannot be pinned in every release, and one on a card needs no pinning."""
    if isinstance(leaf, torch.Tensor) and not (leaf.is_cpu and leaf.layout == torch.strided):
        return leaf
    return leaf.pin_memory() if hasattr(leaf, 'pin_memory') else leaf
