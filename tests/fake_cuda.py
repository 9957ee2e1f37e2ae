"""Runs CUDA code with no GPU, and counts what it asks of the device."""

import contextlib
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CUDA = torch.device('cuda', 0)
_FREE = ('empty', 'device')


class Recorder(TorchDispatchMode):
    """Host tensors stay real. Whatever needs a device's values, such as `.item()`, raises.

    Attributes:
        launches: Device operations, uploads among them.
        uploads: Copies from the host.
        downloads: Copies to the host, which come back as ones.
        waits: Uploads that would block until the stream is idle.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.uploads, self.downloads, self.waits = [], 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        fake = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        target = getattr(kwargs.get('device'), 'type', None)
        if not fake and target != 'cuda':
            with _disable_current_modes():
                return func(*args, **kwargs)
        if func is aten._to_copy.default and target == 'cpu':
            self.downloads += 1
            with _disable_current_modes():
                return torch.ones(tuple(args[0].shape), dtype=args[0].dtype)
        if func is aten._to_copy.default and not fake:
            self.uploads += 1
            self.waits += not kwargs.get('non_blocking')
            self.launches.append(func.__name__)
            return torch.empty(
                args[0].shape, dtype=kwargs.get('dtype') or args[0].dtype, device=CUDA
            )
        if func is aten.copy_.default:
            assert all(isinstance(side, FakeTensor) for side in args[:2]), 'a copy across devices'
        if not func.is_view and not any(word in func.__name__ for word in _FREE):
            self.launches.append(func.__name__)
        return func(*args, **kwargs)


@contextlib.contextmanager
def fake_cuda():
    """Triton's launches are recorded and not run. Build modules before entering."""
    from mmgpuaug.kernels import select
    from mmgpuaug.kernels.triton import TritonKernels
    from mmgpuaug.kernels.triton.launch import LaunchQueue

    recorder = Recorder()

    def issue(_, launch):
        tensors = [one for one in launch.arguments if isinstance(one, torch.Tensor)]
        assert all(tensor.device.type == 'cuda' for tensor in tensors)
        recorder.launches.append(launch.kernel.fn.__name__)

    with (
        mock.patch.object(LaunchQueue, 'issue', issue),
        mock.patch.object(select, 'checked_triton', return_value=TritonKernels),
        mock.patch.object(select, 'checked_deep', return_value=TritonKernels),
        mock.patch.object(torch.cuda, 'is_available', return_value=False),
        FakeTensorMode(allow_non_fake_inputs=True),
        recorder,
    ):
        yield recorder
