"""Chooses a kernel set, and checks Triton's against the reference before trusting it."""

from __future__ import annotations

import functools
import os
import warnings
from dataclasses import replace

import numpy as np
import torch

from ..errors import UsageError, require_choice
from ..structures import PALETTE_SIZE, ColourKind, Finish, Images, Interp, Mix, Plan
from .base import Kernels
from .execution import Execution
from .memory import is_out_of_memory, upload
from .reference import ReferenceKernels

KERNEL_SETS = ('auto', 'triton', 'cpu', 'reference')


def select_kernels(name: str, device: torch.device) -> Kernels:
    """A new instance of the kernel set ``name`` for ``device``."""
    require_choice('kernels', name, KERNEL_SETS)
    if name == 'auto':
        name = {'cuda': 'triton', 'cpu': 'cpu'}.get(device.type, 'reference')
    if name == 'reference':
        return ReferenceKernels(device)
    interpreted = name == 'triton' and os.environ.get('TRITON_INTERPRET') == '1'
    if device.type != {'cpu': 'cpu', 'triton': 'cuda'}[name] and not interpreted:
        raise UsageError(f"kernels={name!r} cannot run on {device}. Use kernels='auto'.")
    if name == 'triton':
        return checked_triton(device)(device)
    from .cpu import CpuKernels

    return CpuKernels(device)


@functools.cache
def checked_triton(device: torch.device) -> type[Kernels]:
    """The Triton set if it runs and agrees with the reference on ``device``; else the reference."""
    problem = triton_problem(device)
    if not problem:
        from .triton import TritonKernels

        return TritonKernels
    warnings.warn(
        f'mmgpuaug cannot use its Triton kernels on {device} ({problem}). They need Triton, a C '
        "compiler, Python's headers and a writable TRITON_CACHE_DIR. Until then the dataloader's "
        'workers make the pixels where they can, and the slow reference kernels make the rest.',
        stacklevel=2,
    )
    return ReferenceKernels


@functools.cache
def triton_problem(device: torch.device) -> str:
    """Compile and run the Triton kernels on ``device``. Returns what went wrong, if anything."""
    expected = _exercise(ReferenceKernels(torch.device('cpu')))
    try:
        from .triton import TritonKernels

        error = (_exercise(TritonKernels(device)) - expected).abs().mean(dim=(1, 2, 3)).max().item()
    except Exception as failure:
        if is_out_of_memory(failure):  # it may pass, so it must not be remembered
            raise
        return f'{type(failure).__name__}: {failure}'
    return '' if error <= 0.25 else f'they differ from the reference by {error:.2f} grey levels'


def _exercise(kernels: Kernels) -> torch.Tensor:
    """Run every primitive on a few small images."""
    rng = np.random.default_rng(0)
    images = Images.from_arrays(
        [rng.integers(30, 200, (31 + i, 40 - i, 3), dtype=np.uint8) for i in range(7)]
    )
    plan, one = Plan(images.sizes, 3, rng), np.arange(7)[:, None]
    # Colour comes first: a table would magnify the last bit of a filter's rounding.
    for i, kind in plan.branches(enumerate(list(ColourKind)[1:])):
        if kind == ColourKind.MATRIX:
            plan.mix_channels(one[i], rng.uniform(0, 0.5, (3, 4)))
        elif kind == ColourKind.GREY:
            plan.grey(one[i], (0.2, 0.5, 0.3))
        elif kind == ColourKind.TABLE:
            plan.table(one[i], rng.permutation(256))
        else:
            plan.adjust(one[i], kind, 20 if kind == ColourKind.HUE else 1.5)
    for interp in plan.branches(list(Interp)[: Interp.PILLOW_LANCZOS]):
        plan.scale(one[interp], (26, 30), interp)
    for row, interp in plan.branches(enumerate(2 * list(Interp)[Interp.PILLOW_LANCZOS : -1])):
        plan.scale(one[row], (18, 22), interp)
    plan.crop(one[6], (1, 2), (18, 22))
    plan.pad(one[:, 0], (1, 0), (1, 2), (1, 2, 3))
    plan.warp(one[0], [[0.9, 0.2, 1], [0.1, 1, -2]], Interp.CV2_BICUBIC)
    plan.filter(one[1], 1, centre=4, factor=1.5, reflect=True)
    plan.fill(one[6], (2, 3), (9, 9), palette=rng.integers(256, size=(3, PALETTE_SIZE), dtype='u1'))
    mix = Mix(np.roll(one[:, 0], 1), np.full(7, 0.7), np.tile([2, 3, 8, 9], (7, 1)), np.ones(7))
    images = replace(images, data=upload(images.data, kernels.device))
    finish = Finish((20, 26), np.ones(3), np.zeros(3), 5.0, mix)
    return Execution(kernels, images).run(plan.stages).finish(finish, True).cpu()
