"""Compares our loader's samples with those that stock makes from the same seeds."""

from unittest import mock

import mmcv
import numpy as np
import torch

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.compat import openmmlab
from mmgpuaug.lazy import ReadOptions
from mmgpuaug.loader import Loader

from ..fake_cuda import CUDA, fake_cuda
from ..support import CPU, PACK, InMemory, error, images_of, our_loader, stock_images, with_stock

OUR_METAINFO = {'homography_matrix', 'source_shape', 'output_shape'}


def mend_stocks_hue(monkeypatch):
    """For one test, stock takes a negative hue, as it does on NumPy 1 and under our runner."""
    monkeypatch.setattr(mmcv, 'adjust_hue', mmcv.image.adjust_hue)
    openmmlab.mend_hue()


def recorded(steps, samples, backend=CPU, **options):
    """What `with_stock` gives, and the loader's table."""
    with mock.patch.object(Loader, 'announce', autospec=True) as announce:
        ours, theirs = with_stock(steps, samples, backend, **options)
    return ours, theirs, announce.call_args.args[0].rows()


def waited(steps, samples, backend=CPU, **options):
    """What `with_stock` gives, for steps that must all leave their pixels to the device."""
    ours, theirs, rows = recorded(steps, samples, backend, **options)
    assert [row.runs for row in rows] == ['device'] * len(steps), rows
    return ours, theirs


def through_loader(steps, samples, backend=CPU, seed=0, pack=PACK, **options):
    """The preprocessor's output alone, for steps or images that stock does not have or take."""
    preprocessor = GpuDataPreprocessor(kernels=backend[0], **options).to(backend[1])
    dataset = InMemory(samples, [*steps, pack])
    (batch,) = our_loader(dataset, preprocessor, seed, ignore=preprocessor.seg_pad_val)
    return preprocessor(batch, True)


def launches_of(steps, samples, seed=0, preprocessor=None):
    """What one batch of our loader asks of a CUDA device. It must never wait for that."""
    preprocessor = preprocessor or GpuDataPreprocessor()
    (batch,) = our_loader(InMemory(samples, [*steps, PACK]), seed=seed, read=ReadOptions())
    preprocessor._device = CUDA
    with fake_cuda() as device:
        preprocessor(batch, True)
    assert not (device.waits or device.downloads)
    return device.launches


def assert_same_fields(ours, theirs):
    """Two data samples have equal labels and metainfo, but for the keys that are ours alone."""
    assert set(ours.keys()) == set(theirs.keys())
    assert set(ours.metainfo_keys()) - OUR_METAINFO == set(theirs.metainfo_keys()) - OUR_METAINFO
    for key, value in theirs.all_items():
        own = ours.get(key)
        assert np.array_equal(own.cpu() if torch.is_tensor(own) else own, value), key


def assert_as_stock(ours, theirs, bound):
    """The two results of `with_stock` agree, with pixels within a mean of `bound` levels."""
    errors = np.array(list(map(error, images_of(ours), stock_images(theirs))))
    assert len(errors) == len(theirs) and errors.max() <= bound, errors.round(2).tolist()
    for own, sample in zip(ours['data_samples'], theirs, strict=True):
        assert_same_fields(own, sample['data_samples'])


def labelled(images):
    return [dict(img=image, gt_label=number % 5) for number, image in enumerate(images)]
