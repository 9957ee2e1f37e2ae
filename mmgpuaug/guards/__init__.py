"""A run's hooks: those that call ``tuning``, validation memory, reservation, the memory report."""

from .memory import MemoryLogHook, memory_report
from .reservation import ReserveMemoryHook
from .validation import ValidationGuardHook
from .workers import WorkerGuardHook

__all__ = [
    'MemoryLogHook',
    'ReserveMemoryHook',
    'ValidationGuardHook',
    'WorkerGuardHook',
    'memory_report',
]
