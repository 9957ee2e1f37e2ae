"""The image cache: one store for the ranks and loaders of a node, in memory or on disk."""

from .folder import Folder
from .meter import Meter
from .room import CacheRoom, NodeCache, cached_bytes
from .store import ImageCache

__all__ = ['CacheRoom', 'Folder', 'ImageCache', 'Meter', 'NodeCache', 'cached_bytes']
