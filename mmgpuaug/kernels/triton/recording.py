"""A plan's launches, prepared in a worker so that the training process has only to issue them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...plan import Images
from . import clahe, colour, geometry, intensity, local
from .launch import Launch

_KERNELS = {
    kernel.fn.__name__: kernel
    for kernel in (
        geometry.resample_kernel, geometry.warp_kernel, local.filter_kernel, local.fill_kernel,
        colour.histogram_kernel, colour.table_kernel, colour.colour_kernel,
        geometry.paste_kernel, colour.tint_kernel,
        intensity.count_kernel, intensity.pick_kernel, intensity.rescale_kernel,
        clahe.clear_kernel, clahe.tally_kernel, clahe.equalise_kernel, clahe.blend_kernel,
    )
}  # fmt: skip


class Buffer(NamedTuple):
    """Stands for bytes on the device. Number 0 is the source images."""

    number: int
    dtype: torch.dtype = torch.uint8

    def view(self, dtype: torch.dtype) -> Buffer:
        return self._replace(dtype=dtype)


@dataclass
class Recording:
    """Launches with a name for each kernel and a Buffer for each tensor.

    Attributes:
        sizes: The bytes of each Buffer from number 1 on.
        result: The images after the launches.
    """

    launches: list[Launch]
    sizes: list[int]
    result: Images

    @classmethod
    def of(cls, launches: list[Launch], sizes: list[int], result: Images) -> Recording:
        return cls([one._replace(kernel=one.kernel.fn.__name__) for one in launches], sizes, result)

    def bind(
        self, source: torch.Tensor, empty: Callable[[int], torch.Tensor]
    ) -> tuple[list[Launch], Images]:
        """The real launches on ``source`` and on new buffers, and the images that they make."""
        buffers = [source, *map(empty, self.sizes)]

        def tensor(buffer: Buffer) -> torch.Tensor:
            data = buffers[buffer.number]
            return data if buffer.dtype is torch.uint8 else data.view(buffer.dtype)

        launches = [
            Launch(
                _KERNELS[name],
                programs,
                tuple([tensor(one) if type(one) is Buffer else one for one in arguments]),
                options,
            )
            for name, programs, arguments, options in self.launches
        ]
        return launches, replace(self.result, data=tensor(self.result.data))  # type: ignore[arg-type]
