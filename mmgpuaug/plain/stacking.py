"""Stacking images does not read them, so any collate function can run while their pixels wait."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate
from torchvision import tv_tensors

from ..compat import pytorch
from ..errors import UnlikeImagesError
from ..kernels import upload
from ..lazy import Lazy, LazyImage, current_run
from ..lazy.bases import Resident
from ..lazy.filling import keep_crops
from ..lazy.forms import stacked
from ..lazy.making import executed
from ..lazy.run import host_kernels
from ..lazy.waiting import WaitingImage, WaitingTensor, all_made, lazy_of, made


class Finished(NamedTuple):
    """The images of a stack that somebody has read already, and their places in it."""

    places: list[int]
    tensors: torch.Tensor

    def among(self, others: torch.Tensor) -> torch.Tensor:
        """The whole stack, on the device of the rest of its images."""
        count, own = len(self.places) + len(others), set(self.places)
        order = np.argsort([*(row for row in range(count) if row not in own), *self.places])
        joined = torch.cat([others, self.tensors.to(others.device, non_blocking=others.is_cuda)])
        return joined.index_select(0, upload(order, others.device))


class Stack(Lazy):
    """Lazy images that ``torch.stack`` has joined. Made, it is the N x C x H x W tensor."""

    def __init__(self, images: list[LazyImage], finished: Finished | None) -> None:
        self.images, self.finished = images, finished

    @torch.no_grad()
    def make(self) -> torch.Tensor:
        batch = self._rendered()
        return batch if self.finished is None else self.finished.among(batch)

    def _rendered(self) -> torch.Tensor:
        images, run, start = self.images, current_run(), time.perf_counter()
        root = images[0].roots()[0]
        keep_crops(images, run)
        try:
            done = executed(images, root.new_kernels if type(root) is Resident else host_kernels)
        except UnlikeImagesError:
            return torch.stack([image.make() for image in images])
        batch = stacked(done, [image.tensor for image in images]).cpu()  # type: ignore[misc]
        each = (time.perf_counter() - start) / len(images)
        for _ in images:
            run.note_made(each)
        return batch


def waiting_in(leaf: Any) -> list[LazyImage]:
    """The images of a tensor or a stack that nobody has read. Any other value has none."""
    if not isinstance(leaf, WaitingTensor) or leaf.lazy.made is not None:
        return []
    if type(leaf.lazy) is Stack:
        return leaf.lazy.images
    return [leaf.lazy] if type(leaf.lazy) is LazyImage else []


def _stack(values: Sequence[Any]) -> WaitingTensor | None:
    """None unless some are waiting, one launch can finish those, and the others are like them."""
    lazy: list[Any] = [lazy_of(one) if isinstance(one, WaitingTensor) else None for one in values]
    images = [image for image in lazy if image is not None]
    if len({(tuple(image.size), image.pixel, image.tensor.common) for image in images}) != 1:
        return None
    others = {row: made(values[row]) for row, image in enumerate(lazy) if image is None}
    kind = (images[0].pixel.channels, *images[0].size), images[0].tensor.dtype
    if not all(_is_ordinary(one) and (one.shape, one.dtype) == kind for one in others.values()):
        return None
    finished = Finished(list(others), torch.stack(list(others.values()))) if others else None
    return WaitingTensor(Stack(images, finished), (len(values), *kind[0]), kind[1])


def _is_ordinary(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, tv_tensors.Image)
    return is_tensor and value.is_cpu and not value.requires_grad


def _collate(values: Sequence[Any], **options: Any) -> Any:
    stack = _stack(values)
    return pytorch.collate_tensors(list(map(made, values)), **options) if stack is None else stack


class _StackingWaits(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, stack = kwargs or {}, None
        if func is torch.stack and args and args[1:] in ((), (0,)) and kwargs in ({}, {'dim': 0}):
            stack = _stack(args[0])
        return func(*args, **kwargs) if stack is None else stack


def collated(collate: Callable[[list], Any], samples: list) -> Any:
    """``collate(samples)``, in which ``default_collate`` and ``torch.stack`` make no pixels."""
    with pytorch.collating_tensors_by(_collate):
        if collate is default_collate:  # a mode slows every call of torch's
            return collate(samples)
        with _StackingWaits():
            return collate(samples)


# torch refuses a PIL image, and its error is to name that class.
pytorch.teach_default_collate(WaitingImage, lambda values, **_: default_collate(all_made(values)))
