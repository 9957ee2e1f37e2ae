"""The way of a batch from the dataset to the device: collate and plan, the ring, and the upload."""

from .batch import PackedBatch
from .keys import Keys
from .loader import FeedLoader, FeedOptions
from .pack import PackRawInputs
from .pipeline import leaf_datasets, pipelines_of
from .upload import stage

__all__ = [
    'FeedLoader',
    'FeedOptions',
    'Keys',
    'PackRawInputs',
    'PackedBatch',
    'leaf_datasets',
    'pipelines_of',
    'stage',
]
