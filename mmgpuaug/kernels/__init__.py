"""The only pixel code. Needs NumPy and torch; `triton` needs Triton and `cpu` needs OpenCV."""

from .base import Kernels
from .execution import Execution
from .memory import host_buffer, upload
from .select import KERNEL_SETS, select_kernels

__all__ = [
    'KERNEL_SETS',
    'Execution',
    'Kernels',
    'host_buffer',
    'select_kernels',
    'upload',
]
