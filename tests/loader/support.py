"""Loaders of ours: on images that can be told apart by their index, and on files."""

import io
import os

import mmcv
import numpy as np
import torch
from mmcv.transforms import RandomFlip
from mmengine.dataset import BaseDataset, Compose, default_collate
from mmpretrain.datasets import PackInputs
from PIL import Image
from torch.utils.data import DataLoader

from mmgpuaug.lazy import ReadOptions, peek
from mmgpuaug.loader import Keys, Loader, LoaderOptions
from mmgpuaug.loader.batch import SuspendedPart
from mmgpuaug.plan import Key

from ..support import noise, preprocessor_for, stock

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
    plain = DataLoader(dataset, 2, collate_fn=default_collate, **options)
    loader = Loader(plain, LoaderOptions(device=device))
    loader.ring.slot_bytes = 2 * 3 * (dataset.side + 4) * dataset.side
    return loader


def indices(batch):
    return [sample.sample_idx for sample in batch['data_samples']]


def sources_of(batch):
    """Its images as they have travelled. This makes no pixels, and lets no paused sample go on."""
    inputs = peek(batch, 'inputs')
    return (inputs.suspended.images if isinstance(inputs, SuspendedPart) else inputs).sources


def is_exact(batch, dataset):
    """Whether the batch's buffer holds its own images now."""
    images = sources_of(batch).images
    return all(
        np.array_equal(images.tensor(row).cpu(), dataset.image(i))
        for row, i in enumerate(indices(batch))
    )


def in_ring(batch):
    return sources_of(batch).slot is not None


def ring_bytes(loader):
    """The shared memory that the system has given to the loader's ring."""
    return os.fstat(loader.ring.file.descriptor).st_blocks * 512


class Files(BaseDataset):
    """`fields` gives the other keys of a file's sample."""

    def __init__(self, paths, pipeline, fields=lambda path: {}):
        super().__init__(pipeline=pipeline, serialize_data=False, lazy_init=True)
        self.data_list = [dict(img_path=str(path), **fields(path)) for path in paths]
        self._fully_initialized = True


def jpeg(image, sampling='4:2:0', turn=1, **options):
    """The bytes of a file that stores this BGR image, with an EXIF orientation."""
    picture, exif, file = Image.fromarray(image[..., ::-1]), Image.Exif(), io.BytesIO()
    exif[0x0112] = turn
    if sampling == 'grey':
        picture.convert('L').save(file, 'JPEG', exif=exif, **options)
    else:
        picture.save(file, 'JPEG', exif=exif, subsampling=sampling, **options)
    return file.getvalue()


def file_loader(paths, steps, cache=None, fields=lambda path: {}, workers=0, **read):
    """One batch of all the files. `cache` is a CacheRoom, which loaders may share."""
    pack = PackInputs(algorithm_keys=list(fields(paths[0])))
    dataset = Files(paths, [mmcv.LoadImageFromFile(), *map(stock, steps), pack], fields)
    plain = DataLoader(dataset, len(paths), collate_fn=default_collate, num_workers=workers)
    loader = Loader(plain, LoaderOptions(read=ReadOptions(**read)))
    if cache is not None:
        loader.cache, loader.findings.cache_use = cache, cache.use
    return loader


def model_input(loader, seed=0):
    """The first batch as it travelled, and what the `cpu` kernels make of it."""
    loader.keys = Keys(lambda: Key(seed), repeats=True)
    batch = next(iter(loader))
    return sources_of(batch), preprocessor_for([])(batch, True)
