"""The `mmgpuaug` scope. It holds the device twins, under the names of the stock transforms.

New names go in mmengine's root registries instead, so that they resolve from any scope.
"""

from mmengine.registry import TRANSFORMS as ROOT_TRANSFORMS
from mmengine.registry import Registry

TRANSFORMS = Registry('transform', parent=ROOT_TRANSFORMS, scope='mmgpuaug')
