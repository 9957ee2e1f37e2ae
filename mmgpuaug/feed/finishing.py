"""Runs a batch's whole plan in its worker, for a device that has no quick kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ..files import BadFileError
from ..files.packing import starts_of
from ..kernels import Execution, host_buffer, select_kernels
from ..structures import Images, Plan, Plane, Shortcut, Sources
from .reading import Reading

_HOST = torch.device('cpu')


class Finishing:
    """A Reading whose buffer holds the images as ``plan`` leaves them, each with its masks.

    The device then only normalises and mixes, as in stock.
    """

    def __init__(self, reading: Reading, plan: Plan) -> None:
        self._reading, self._plan = reading, plan
        self._lengths = plan.sizes.prod(axis=1) * plan.pixel.nbytes
        masks = np.diff(reading.starts) - reading.image_lengths
        self.starts = starts_of(self._lengths + masks, plan.pixel)
        self.nbytes = int(self.starts[-1])

    def __getattr__(self, name: str) -> object:
        return getattr(self._reading, name)

    def write(
        self, data: torch.Tensor, on_bad_file: Callable[[int, BadFileError], None] | None = None
    ) -> Sources:
        reading, plan = self._reading, self._plan
        read = reading.write(host_buffer(reading.nbytes), on_bad_file)
        execution = Execution(select_kernels('cpu', _HOST), read.images, 0, read.shortcut)
        images = Images.contiguous(data, self.starts[:-1], plan.sizes, plan.pixel)
        pairs = zip(execution.follow(plan).result().arrays(), images.arrays(), strict=True)
        for row, (image, place) in enumerate(pairs):
            place[...] = image
            if extras := read.extras[row]:
                before, now = int(reading.image_lengths[row]), int(self._lengths[row])
                masks = read.data[read.starts[row] + before : read.starts[row + 1]]
                data[self.starts[row] + now :][: len(masks)] = masks
                planes = {key: one for key, one in extras.items() if isinstance(one, Plane)}
                extras.update(
                    {k: p._replace(offset=p.offset + now - before) for k, p in planes.items()}
                )
        done = Shortcut(np.full(len(plan), len(plan.stages)), np.zeros_like(plan.sizes), plan.sizes)
        return replace(read, images=images, starts=self.starts, shortcut=done, to_float=False)
