"""Masks, depth maps, boxes and keypoints, which follow the image through a Plan."""

from .kinds import KINDS, TARGET_KEYS, collect_extras, mask_census, moving_keys
from .metainfo import metainfo
from .move import move_targets
from .source import to_source

__all__ = [
    'KINDS',
    'TARGET_KEYS',
    'collect_extras',
    'mask_census',
    'metainfo',
    'move_targets',
    'moving_keys',
    'to_source',
]
