"""Queues launches, so that all the parameters of a batch go up in one copy."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

import numpy as np
import torch

from .layouts import CHECKSUM

# The interpreter pays by the program, so it gets few, large ones.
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
        tiles = -(-int(items.max(initial=1)) // BLOCK)
        self.add(kernel, tiles * len(items), (*arguments, tiles), BLOCK=BLOCK, **options)

    def flush(self) -> None:
        launches, self.launches = self.launches, []
        if not launches:
            return
        arrays = {id(a): a for one in launches for a in one.arguments if isinstance(a, np.ndarray)}
        uploaded = dict(zip(arrays, self._upload(list(arrays.values())), strict=True))
        real = self.device.type == 'cuda' and torch.cuda.is_available()
        with torch.cuda.device(self.device) if real else contextlib.nullcontext():
            for one in launches:
                arguments = tuple(uploaded.get(id(a), a) for a in one.arguments)
                self.issue(one._replace(arguments=arguments))

    def issue(self, launch: Launch) -> None:
        launch.kernel[(launch.programs,)](*launch.arguments, **launch.options)

    def _upload(self, arrays: list[np.ndarray]) -> list[torch.Tensor]:
        lengths = [(array.nbytes // _ALIGNMENT + 1) * _ALIGNMENT for array in arrays]
        pin = self.device.type == 'cuda' and torch.cuda.is_available()
        host = torch.empty(sum(lengths), dtype=torch.uint8, pin_memory=pin)
        staging, start = host.numpy(), 0
        for array, length in zip(arrays, lengths, strict=True):
            staging[start : start + array.nbytes] = array.ravel().view(np.uint8)
            start += length
        parts = host.to(self.device, non_blocking=True).split(lengths)
        return [
            part.view(getattr(torch, array.dtype.name))
            for part, array in zip(parts, arrays, strict=True)
        ]
