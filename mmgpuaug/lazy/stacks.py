"""Images that ``torch.stack`` has joined. That does not read them, so they go on waiting."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np
import torch

from ..errors import UnlikeImagesError
from ..kernels import upload
from .bases import Resident
from .filling import keep_crops
from .forms import stacked
from .image import LazyImage
from .making import executed
from .run import current_run, host_kernels
from .values import Lazy


class Joining(NamedTuple):
    """How the images that wait become a stack.

    Attributes:
        member: The shape of one member, which is an image or itself a stack.
        places, finished: The members that somebody has read already, if there are any.
    """

    member: torch.Size
    places: list[int]
    finished: torch.Tensor | None

    def of(self, images: torch.Tensor) -> torch.Tensor:
        """The whole stack, on the device of its N x C x H x W ``images``."""
        others = images if len(self.member) == 3 else images.view(-1, *self.member)
        if self.finished is None:
            return others
        count, own = len(self.places) + len(others), set(self.places)
        order = np.argsort([*(row for row in range(count) if row not in own), *self.places])
        joined = torch.cat([others, self.finished.to(others.device, non_blocking=others.is_cuda)])
        return joined.index_select(0, upload(order, others.device))


class Stack(Lazy):
    """Made, it is the library's tensor. Its images share one plan, so a file is decoded once."""

    def __init__(self, images: list[LazyImage], joining: Joining) -> None:
        self.images, self.joining = images, joining

    @torch.no_grad()
    def make(self) -> torch.Tensor:
        return self.joining.of(self._rendered())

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
