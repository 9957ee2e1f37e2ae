"""The image cache: decoded images in shared memory, which outlive the workers that made them."""

from .store import CacheRoom, ImageCache, cached_bytes

__all__ = ['CacheRoom', 'ImageCache', 'cached_bytes']
