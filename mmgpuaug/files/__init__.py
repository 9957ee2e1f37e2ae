"""Files: their headers, their decoding, lists of them, and the buffer that a batch is read into."""

from .decode import BadFileError, EncodedImage
from .opening import DEFAULT_MAX_PIXELS, LoadOptions, Opener
from .packing import Layout, Loaded, is_packable, unpackable

__all__ = [
    'DEFAULT_MAX_PIXELS',
    'BadFileError',
    'EncodedImage',
    'Layout',
    'LoadOptions',
    'Loaded',
    'Opener',
    'is_packable',
    'unpackable',
]
