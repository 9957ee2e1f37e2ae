"""A folder of adapters for each library.

``seg`` and ``det`` import their libraries, so they are imported only when a config needs them.
"""

from . import mmcv, pretrain  # noqa: F401

# For each optional library, the module that has its adapters. Only that imports the library.
MODULES = {'mmseg': f'{__name__}.seg', 'mmdet': f'{__name__}.det'}
