"""From files to one packed buffer per batch: read, decode, pack, and bring to the device."""

from .image_list import ImageListDataset
from .loader import DEFAULT_MAX_PIXELS, LoadOptions, RawLoader, leaf_datasets, upgrade_loaders
from .pack import PackRawInputs, RawImage, pack_images
from .staging import stage

__all__ = [
    'DEFAULT_MAX_PIXELS',
    'ImageListDataset',
    'LoadOptions',
    'PackRawInputs',
    'RawImage',
    'RawLoader',
    'leaf_datasets',
    'pack_images',
    'stage',
    'upgrade_loaders',
]
