"""A loader of ours on images that can be told apart by their index."""

import os

import numpy as np
import torch
from mmcv.transforms import RandomFlip
from mmengine.dataset import Compose, default_collate
from mmpretrain.datasets import PackInputs
from torch.utils.data import DataLoader

from mmgpuaug.feed import FeedLoader, FeedOptions

from ..support import noise

CPU = torch.device('cpu')


class Images(torch.utils.data.Dataset):
    """`large` samples are 16 times the size, a `broken` one raises, and a `fatal` one kills."""

    def __init__(self, length=12, side=40, large=(), broken=None, fatal=None):
        self.length, self.side, self.large = length, side, large
        self.broken, self.fatal = broken, fatal
        self.pipeline = Compose([RandomFlip(prob=1.0), PackInputs()])

    def __len__(self):
        return self.length

    def image(self, i):
        side = self.side * (4 if i in self.large else 1)
        return noise(side + i % 5, side, 3, seed=i)

    def __getitem__(self, i):
        if i == self.broken:
            raise KeyError('sample is broken')
        if i == self.fatal:
            os.kill(os.getpid(), 9)
        return self.pipeline(dict(img=self.image(i), sample_idx=i, gt_label=i))


def loader_of(dataset, device=CPU, **options):
    """Batches of two, with slots that hold two images of the usual size."""
    stock = DataLoader(dataset, 2, collate_fn=default_collate, **options)
    loader = FeedLoader(stock, FeedOptions(device=device))
    loader.ring.slot_bytes = 2 * 3 * (dataset.side + 4) * dataset.side
    return loader


def indices(batch):
    return [sample.sample_idx for sample in batch['data_samples']]


def is_exact(batch, dataset):
    """Whether the batch's buffer holds its own images now."""
    images = batch['inputs'].sources.images
    return all(
        np.array_equal(images.tensor(row).cpu(), dataset.image(i))
        for row, i in enumerate(indices(batch))
    )


def in_ring(batch):
    return batch['inputs'].sources.slot is not None


def ring_bytes(loader):
    """The shared memory that the system has given to the loader's ring."""
    return os.fstat(loader.ring.file.file.fileno()).st_blocks * 512
