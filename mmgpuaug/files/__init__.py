"""Files: their headers, their decoding, lists of them, and the buffer that a batch is read into."""

from .decode import BadFileError, EncodedImage
from .image_list import ImageListDataset
from .loader import DEFAULT_MAX_PIXELS, LoadImageFromFile, LoadOptions
from .packing import Layout, Loaded, is_packable, pixel_of, unpackable

__all__ = [
    'DEFAULT_MAX_PIXELS',
    'BadFileError',
    'EncodedImage',
    'ImageListDataset',
    'Layout',
    'LoadImageFromFile',
    'LoadOptions',
    'Loaded',
    'is_packable',
    'pixel_of',
    'unpackable',
]
