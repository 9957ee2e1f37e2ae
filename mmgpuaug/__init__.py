"""Moves crops, augmentation, batch mixing and targets from dataloader workers to the device.

Where OpenMMLab is installed, importing the package fills its registries. It replaces no stock entry
and does not start CUDA. ``DataLoader`` and ``open_image`` serve plain PyTorch, without OpenMMLab.
"""

import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .errors import UsageError
from .plan import Border, ColourKind, Interp, Plan

if TYPE_CHECKING:
    from .networks import CropBySeg
    from .plain import DataLoader, open_image

__version__ = '0.3.0'

__all__ = [
    'Border',
    'ColourKind',
    'CropBySeg',
    'DataLoader',
    'DeviceTransform',
    'GpuAugRunner',
    'GpuDataPreprocessor',
    'Interp',
    'PackRawInputs',
    'Plan',
    'UsageError',
    'memory_report',
    'offload',
    'open_image',
    'to_source',
]

# These are imported on first use, so that the kernels also run where there is only torch.
_ROOMS = {'CropBySeg': 'networks', 'DataLoader': 'plain', 'open_image': 'plain'}

if all(map(find_spec, ('mmengine', 'mmcv', 'mmpretrain'))):
    # Two warnings that the stock stack gives on import, and that nobody can act on.
    warnings.filterwarnings('ignore', 'Fail to import ``MultiScaleDeformableAttention')
    warnings.filterwarnings('ignore', 'pkg_resources is deprecated')

    from . import cropnet  # noqa: F401
    from .compat.openmmlab import allow_mmengine_checkpoints
    from .engine import GpuAugRunner, offload
    from .guards import memory_report
    from .preprocessor import GpuDataPreprocessor
    from .targets import to_source
    from .transforms import DeviceTransform
    from .zoos.pretrain import PackRawInputs

    allow_mmengine_checkpoints()


def __getattr__(name: str) -> Any:
    if name in _ROOMS:
        globals()[name] = getattr(import_module(f'.{_ROOMS[name]}', __name__), name)
        return globals()[name]
    if name in __all__:
        raise ImportError(f'mmgpuaug.{name} needs mmpretrain: pip install mmpretrain mmcv-lite')
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
