"""Steps run as written, and only the pixels wait: the lazy image, and its way to a Plan."""

from .adapters import ADAPTERS, Adapter, EightBit, adapter_for, register
from .image import LazyImage, LazyTensor
from .reading import ReadOptions
from .run import Run, current_run
from .steps import BatchStep, PausingStep, Walker, run_alone, steps_in, unpaused_in
from .values import Lazy, LazyDict, LazyList, peek

__all__ = [
    'ADAPTERS',
    'Adapter',
    'BatchStep',
    'EightBit',
    'Lazy',
    'LazyDict',
    'LazyImage',
    'LazyList',
    'LazyTensor',
    'PausingStep',
    'ReadOptions',
    'Run',
    'Walker',
    'adapter_for',
    'current_run',
    'peek',
    'register',
    'run_alone',
    'steps_in',
    'unpaused_in',
]
