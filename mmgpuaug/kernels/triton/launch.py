"""Queues launches, so that all the parameters of a batch go up in one copy."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, NamedTuple

import numpy as np
import torch

from .layouts import CHECKSUM

# The interpreter pays by the program, so it gets few, large ones, though no larger than the work.
_INTERPRETED = os.environ.get('TRITON_INTERPRET') == '1'
BLOCK = 16384 if _INTERPRETED else 256
CHUNKS = 2 if _INTERPRETED else 16  # programs that share one histogram
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned differently


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple
    options: dict[str, Any]


class LaunchQueue:
    """NumPy arguments are uploaded at :meth:`flush`; one array in two launches is one buffer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.launches: list[Launch] = []

    def add(self, kernel: Any, programs: int, arguments: tuple, **options: Any) -> None:
        """Queue a kernel. Its last argument is the count of programs that have work.

        A launch with no work still happens, so that every kernel of a recipe is compiled in the
        first step and the sequence of launches never varies.
        """
        options['LAYOUTS'] = CHECKSUM
        self.launches.append(Launch(kernel, max(programs, 1), (*arguments, programs), options))

    def add_tiled(self, kernel: Any, items: np.ndarray, arguments: tuple, **options: Any) -> None:
        """Queue a kernel that covers ``items[row]`` items of each row in tiles of BLOCK."""
        most = int(items.max(initial=1))
        block = min(BLOCK, 1 << most.bit_length()) if _INTERPRETED else BLOCK
        tiles = -(-most // block)
        self.add(kernel, tiles * len(items), (*arguments, tiles), BLOCK=block, **options)

    def flush(self) -> None:
        launches, self.launches = self.launches, []
        if not launches:
            return
        arrays = {id(a): a for one in launches for a in one.arguments if isinstance(a, np.ndarray)}
        real = self.device.type == 'cuda' and torch.cuda.is_available()
        uploaded = dict(zip(arrays, self._upload(list(arrays.values()), pin=real), strict=True))
        with torch.cuda.device(self.device) if real else contextlib.nullcontext():
            for kernel, programs, arguments, options in launches:
                on_device = tuple([uploaded.get(id(a), a) for a in arguments])
                self.issue(Launch(kernel, programs, on_device, options))

    def issue(self, launch: Launch) -> None:
        launch.kernel[(launch.programs,)](*launch.arguments, **launch.options)

    def _upload(self, arrays: list[np.ndarray], pin: bool) -> list[torch.Tensor]:
        lengths = [(array.nbytes // _ALIGNMENT + 1) * _ALIGNMENT for array in arrays]
        host = torch.empty(sum(lengths), dtype=torch.uint8, pin_memory=pin)
        staging, start = host.numpy(), 0
        for array, length in zip(arrays, lengths, strict=True):
            staging[start : start + array.nbytes] = array.ravel().view(np.uint8)
            start += length
        parts = host.to(self.device, non_blocking=True).split_with_sizes(lengths)
        return [
            part.view(_torch_dtype(array.dtype)) for part, array in zip(parts, arrays, strict=True)
        ]


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)  # NumPy works the name out anew each time
