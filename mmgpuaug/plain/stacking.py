"""Stacking images does not read them, so any collate function can run while their pixels wait."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from ..compat import pytorch
from ..errors import UnlikeImagesError
from ..lazy import Lazy, LazyImage, current_run
from ..lazy.bases import Resident
from ..lazy.filling import keep_crops
from ..lazy.forms import stacked
from ..lazy.making import executed
from ..lazy.run import host_kernels
from ..lazy.waiting import STANDS_FOR, WaitingTensor, lazy_of, made


class Stack(Lazy):
    """Lazy images that ``torch.stack`` has joined. Made, it is the N x C x H x W tensor."""

    def __init__(self, images: list[LazyImage]) -> None:
        self.images = images

    @torch.no_grad()
    def make(self) -> torch.Tensor:
        images, run, start = self.images, current_run(), time.perf_counter()
        root = images[0].roots()[0]
        keep_crops(images, run)
        try:
            done = executed(images, root.new_kernels if type(root) is Resident else host_kernels)
        except UnlikeImagesError:
            return torch.stack([image.make() for image in images])
        batch = stacked(done, [image.tensor for image in images]).cpu()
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
    """None unless all are waiting, and one launch can finish them."""
    images: list[Any] = list(map(lazy_of, values))
    if not all(image is not None and image.tensor is not None for image in images):
        return None
    kinds = {(tuple(image.size), image.pixel, image.tensor.common) for image in images}
    return WaitingTensor(Stack(images)) if len(kinds) == 1 else None


def _collate(values: Sequence[Any], **_: Any) -> Any:
    stack = _stack(values)
    return default_collate(list(map(made, values))) if stack is None else stack


for _stand_in in STANDS_FOR:
    pytorch.teach_default_collate(_stand_in, _collate)


class StackingWaits(TorchFunctionMode):
    """For a collate function that calls ``torch.stack`` itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, stack = kwargs or {}, None
        if func is torch.stack and args and args[1:] in ((), (0,)) and kwargs in ({}, {'dim': 0}):
            stack = _stack(args[0])
        return func(*args, **kwargs) if stack is None else stack
