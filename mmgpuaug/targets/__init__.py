"""Masks, depth maps, boxes and keypoints, which follow the image through a Plan."""

from .kinds import KINDS, MIRROR_KEYS, MOVING_KEYS, TARGET_KEYS, Targets
from .source import to_source

__all__ = ['KINDS', 'MIRROR_KEYS', 'MOVING_KEYS', 'TARGET_KEYS', 'Targets', 'to_source']
