"""Host buffers, uploads, and running out of either kind of memory."""

from __future__ import annotations

import contextlib
import errno
import weakref

import numpy as np
import torch

_SMALLEST_KEPT = 1 << 20
_LARGEST_KEPT = 1 << 28
_MOST_KEPT = 6
_OUT_OF_MEMORY = (
    'out of memory',  # CUDA's runtime and driver, HIP, MPS, Triton
    'out_of_memory',
    'defaultcpuallocator',
    'std::bad_alloc',
    'insufficient memory',  # OpenCV
    'cudaerrormemoryallocation',
    '_status_alloc_failed',  # cuBLAS, and cuDNN 8
    '_allocation_failed',  # cuDNN 9, on the device and on the host
    '_allocator_failure',  # nvJPEG
    'could not create a primitive',  # oneDNN, when it cannot get its scratch memory
)
# cuDNN says the first when it has room for no engine's workspace, but also when it has no engine.
# Extensions that use torch's stable interface say the others, with no cause.
_PERHAPS_OUT_OF_MEMORY = (
    'unable to find an engine',
    'unable to find a valid cudnn algorithm',
    'aoti_torch_empty',
    '"aten::empty',
    '"aten::new_empty',
)
_idle: list[np.ndarray] = []


def host_buffer(size: int) -> torch.Tensor:
    """Uninitialised bytes on the host.

    A fresh page costs more to fault in than to fill, so a few blocks are kept for reuse, as
    torch's CUDA allocator does. A block comes back only when the last view of it has died.
    """
    if not _SMALLEST_KEPT <= size <= _LARGEST_KEPT:
        # NumPy asks for huge pages, and torch does not.
        return torch.from_numpy(np.empty(max(size, 1), dtype=np.uint8))[:size]
    block = _reuse(size)
    if block is None:
        block = np.empty(size + size // 4 + 64, dtype=np.uint8)
    skip = -block.ctypes.data % 64
    lease = block[skip : skip + size]
    weakref.finalize(lease, _keep, block).atexit = False
    return torch.from_numpy(lease)


def _reuse(size: int) -> np.ndarray | None:
    """The smallest idle block that fits, so that a larger one is left for what needs it."""
    # Single list operations only: a finalizer may run on any thread, between any two of them.
    blocks = []
    with contextlib.suppress(IndexError):
        for _ in range(len(_idle)):
            blocks.append(_idle.pop(0))
    fitting = (block for block in blocks if size + 64 <= block.size <= 2 * size)
    best = min(fitting, key=len, default=None)
    _idle.extend([block for block in blocks if block is not best])
    return best


def _keep(block: np.ndarray) -> None:
    _idle.append(block)
    del _idle[:-_MOST_KEPT]


def release_host_buffers() -> None:
    """Give the idle blocks back to the system."""
    _idle.clear()


def upload(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a small array to ``device`` without making the host wait for queued work."""
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values.copy())
    if device.type == 'cuda' and tensor.device.type == 'cpu' and torch.cuda.is_available():
        tensor = tensor.pin_memory()  # torch keeps the block until the copy has run
    return tensor.to(device, non_blocking=device.type == 'cuda')


def float64_device(device: torch.device) -> torch.device:
    """Where to work in float64 for ``device``. Apple's GPUs do not have that type."""
    return torch.device('cpu') if device.type == 'mps' else device


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements as flat uint8. With under two of them, contiguous() keeps any stride."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether it comes from torch, a CUDA library, NumPy or OpenCV failing to allocate."""
    if error is None or isinstance(error, torch.OutOfMemoryError | MemoryError):
        return error is not None
    native = isinstance(error, RuntimeError) or type(error).__module__ == 'cv2'
    message = str(error).lower()
    if native and 'descriptor' not in message and any(s in message for s in _OUT_OF_MEMORY):
        return True
    return getattr(error, 'errno', None) == errno.ENOMEM or is_out_of_memory(error.__cause__)


def may_be_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch is worth a try. If that fails too, the cause was another."""
    message = str(error).lower() if isinstance(error, RuntimeError) else ''
    return is_out_of_memory(error) or any(words in message for words in _PERHAPS_OUT_OF_MEMORY)
