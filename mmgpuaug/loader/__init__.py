"""The way of a batch from the dataset to the device: fetch, collate, the ring, and the upload."""

from .batch import Batch, PackedBatch
from .datasets import leaf_datasets, pipelines_of
from .keys import Keys
from .loader import Loader, LoaderOptions
from .names import PHASES, key_of, phase_of
from .upload import stage

__all__ = [
    'PHASES',
    'Batch',
    'Keys',
    'Loader',
    'LoaderOptions',
    'PackedBatch',
    'key_of',
    'leaf_datasets',
    'phase_of',
    'pipelines_of',
    'stage',
]
