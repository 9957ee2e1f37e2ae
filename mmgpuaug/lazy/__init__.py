"""Steps run as written, and only the pixels wait: the lazy image, and its way to a Plan."""

from .adapters import ADAPTERS, Adapter, Declined, EightBit, adapter_for, register
from .alone import run_alone
from .forms import Patch, TensorForm, stacked
from .image import LazyImage, LazyTensor
from .pausing import BatchStep, PausingStep
from .reading import ReadOptions
from .run import Run, current_run
from .steps import Walker, steps_in, unpaused_in
from .values import Lazy, LazyDict, LazyList, peek
from .waiting import WaitingImage, WaitingTensor, lazy_of, lifted, made, waiting

__all__ = [
    'ADAPTERS',
    'Adapter',
    'BatchStep',
    'Declined',
    'EightBit',
    'Lazy',
    'LazyDict',
    'LazyImage',
    'LazyList',
    'LazyTensor',
    'Patch',
    'PausingStep',
    'ReadOptions',
    'Run',
    'TensorForm',
    'WaitingImage',
    'WaitingTensor',
    'Walker',
    'adapter_for',
    'current_run',
    'lazy_of',
    'lifted',
    'made',
    'peek',
    'register',
    'run_alone',
    'stacked',
    'steps_in',
    'unpaused_in',
    'waiting',
]
