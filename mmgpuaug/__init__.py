"""Moves crops, augmentation, batch mixing and targets from dataloader workers to the device.

Where OpenMMLab is installed, importing the package fills its registries. It replaces no stock entry
and does not start CUDA. ``DataLoader`` and ``open_image`` serve plain PyTorch, without OpenMMLab.
"""

import warnings
from importlib.util import find_spec
from typing import Any

from .errors import UsageError
from .plain import DataLoader
from .plan import Border, ColourKind, Interp, Plan

__version__ = '0.3.0'

__all__ = [
    'Border',
    'ColourKind',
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
    'to_source',
]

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
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            raise ImportError(f'mmgpuaug.{name} needs mmpretrain: pip install mmpretrain mmcv-lite')
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
