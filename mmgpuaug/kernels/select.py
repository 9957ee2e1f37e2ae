"""Chooses a kernel set, and checks Triton's against the reference before trusting it."""

from __future__ import annotations

import functools
import os
import warnings
from importlib.util import find_spec

import torch

from .. import log
from ..errors import UsageError, require_choice
from .base import Kernels
from .exercises import deep_exercise, plain_exercise
from .memory import is_out_of_memory
from .reference import ReferenceKernels

KERNEL_SETS = ('auto', 'triton', 'cpu', 'reference')
COMPILING = (
    'checking the Triton kernels. The first run on a machine also compiles them, which can take '
    'half a minute.'
)


def select_kernels(name: str, device: torch.device, deep: bool = False) -> Kernels:
    """A new instance of the kernel set ``name`` for ``device``.

    Args:
        deep: See ``Plan.is_deep``. Those kernels are compiled and checked only if they are needed.
    """
    require_choice('kernels', name, KERNEL_SETS)
    if name == 'auto':
        name = {'cuda': 'triton', 'cpu': 'cpu'}.get(device.type, 'reference')
    if name == 'reference':
        return ReferenceKernels(device)
    interpreted = name == 'triton' and os.environ.get('TRITON_INTERPRET') == '1'
    if device.type != {'cpu': 'cpu', 'triton': 'cuda'}[name] and not interpreted:
        raise UsageError(f"kernels={name!r} cannot run on {device}. Use kernels='auto'.")
    if name == 'triton':
        chosen = checked_triton(device)
        return (checked_deep(device) if deep and chosen is not ReferenceKernels else chosen)(device)
    from .cpu import CpuKernels

    return CpuKernels(device)


def may_compile(device: torch.device) -> bool:
    """Only Triton knows whether its cache on the disk has the kernels already."""
    interpreted = os.environ.get('TRITON_INTERPRET') == '1'
    return device.type == 'cuda' and not interpreted and find_spec('triton') is not None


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
def checked_deep(device: torch.device) -> type[Kernels]:
    """Likewise, for what only a deep Plan needs of them."""
    if problem := triton_problem(device, deep=True):
        warnings.warn(
            f'mmgpuaug cannot use its Triton kernels on {device} for images that are not 8-bit '
            f"grey or colour, nor for CLAHE, ScaleIntensity and mmseg's and mmdet's own steps "
            f'({problem}). The slow reference kernels make such batches.',
            stacklevel=2,
        )
    return ReferenceKernels if problem else checked_triton(device)


@functools.cache
def triton_problem(device: torch.device, deep: bool = False) -> str:
    """Compile and run the Triton kernels on ``device``. Returns what went wrong, if anything."""
    if may_compile(device):
        log.info('this recipe needs more kernels, so it is ' * deep + COMPILING)
    exercise = deep_exercise if deep else plain_exercise
    expected = exercise(ReferenceKernels(torch.device('cpu')))
    try:
        from .triton import TritonKernels

        error = (exercise(TritonKernels(device)) - expected).abs().mean(dim=(1, 2, 3)).max().item()
    except Exception as failure:
        if is_out_of_memory(failure):  # it may pass, so it must not be remembered
            raise
        return f'{type(failure).__name__}: {failure}'
    return '' if error <= 0.25 else f'they differ from the reference by {error:.2f} grey levels'
