"""Datasets of the collages, and the comparison of our batches with stock's."""

import copy

import numpy as np
import torch
from mmengine.dataset import BaseDataset, pseudo_collate
from mmengine.registry import DATASETS, MODELS, DefaultScope
from mmengine.structures import BaseDataElement
from torch.utils.data import ConcatDataset

from benchmarks.zoo_recipes import CLASSES
from mmgpuaug.lazy.record import Outcome
from mmgpuaug.loader import PackedBatch
from mmgpuaug.zoos import det, seg  # noqa: F401
from tests.support import our_loader, stock_samples

LOAD = dict(type='LoadImageFromFile')
MASKS, BOXES = dict(type='LoadAnnotations', with_mask=True), dict(type='LoadAnnotations')
META = ('img_path', 'ori_shape', 'img_shape', 'scale', 'scale_factor', 'keep_ratio', 'pad_shape', 'flip', 'flip_direction', 'homography_matrix')  # fmt: skip
PACKS = dict(mmseg=dict(type='PackSegInputs', meta_keys=META), mmdet=dict(type='PackDetInputs', meta_keys=META))  # fmt: skip


def dataset_config(library, folder, steps):
    if library == 'mmseg':
        prefixes = dict(img_path='images', seg_map_path='maps')
        return dict(
            type='ADE20KDataset', data_root=str(folder), data_prefix=prefixes, pipeline=steps
        )
    files = dict(
        ann_file='instances.json', data_prefix=dict(img='images'), metainfo=dict(classes=CLASSES)
    )
    return dict(type='CocoDataset', data_root=str(folder), **files, pipeline=steps)


class Records(BaseDataset):
    def __init__(self, records, pipeline):
        self.records = records
        super().__init__(pipeline=pipeline, serialize_data=False)

    def load_data_list(self):
        return copy.deepcopy(self.records)

    def get_data_info(self, index):
        return copy.deepcopy(self.records[index])


def clips_of(records, as_videos):
    """Each three records in a row: as a video to draw frames from, or as a list for each key."""
    frames = copy.deepcopy(records)
    for frame in frames:
        frame.setdefault('gt_label', frame['img_id'])
        for number, instance in enumerate(frame['instances']):
            instance['instance_id'] = number
    clips = [frames[start : start + 3] for start in range(len(frames) - 2)]
    if as_videos:
        return [dict(video_id=n, video_length=3, images=clip) for n, clip in enumerate(clips)]
    return [{key: [frame[key] for frame in clip] for key in clip[0]} for clip in clips]


def build(registry, config, library):
    with DefaultScope.overwrite_default_scope(library):
        return registry.build(copy.deepcopy(config))


def assert_same(ours, theirs, path='sample'):
    """Boxes within 0.01 of a pixel, and all else exactly, with the same classes."""
    assert type(ours) is type(theirs), path
    if isinstance(theirs, BaseDataElement):
        assert (set(ours.keys()), set(ours.metainfo_keys())) == (set(theirs.keys()), set(theirs.metainfo_keys())), path  # fmt: skip
        for key, value in theirs.all_items():
            assert_same(ours.get(key), value, f'{path}.{key}')
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0, check_device=False, msg=lambda text: f'{path}: {text}')  # fmt: skip
    elif hasattr(theirs, 'masks'):
        assert (ours.height, ours.width) == (theirs.height, theirs.width), path
        assert_same(ours.masks, theirs.masks, path)
    elif hasattr(theirs, 'tensor'):
        assert_same(ours.tensor, theirs.tensor, path)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs:
            assert_same(ours[key], theirs[key], f'{path}.{key}')
    elif isinstance(theirs, list):
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f'{path}[{number}]')
    else:
        assert np.array_equal(ours, theirs) and getattr(ours, 'dtype', 0) == getattr(
            theirs, 'dtype', 0
        ), path


def readers(loader):
    """The steps that have made pixels in its first batches."""
    lines = loader.findings.record.lines.values()
    return {line.name for line in lines if Outcome.MADE in line.outcomes}


def with_stocks(loader, plain):
    """Each batch of an in-order loader, and stock's batch from the same seeds."""
    for number, batch in enumerate(loader):
        start = number * loader.batch_size
        indices = range(start, min(start + loader.batch_size, len(plain)))
        yield batch, pseudo_collate(stock_samples(plain, indices, batch.key))


def by_both_routes(
    library, dataset, backend=('cpu', 'cpu'), training=True, passes=1, workers=0, reading=(),
    oracle=None, **options,
):  # fmt: skip
    """Each batch as the two preprocessors give it, from the same seeds.

    Args:
        dataset: Its config, or a function that builds it.
        reading: The steps that are to make pixels, and no other may. None if that is left open.
        oracle: The config of stock's dataset, if that is another.
    """
    name = options.pop('type', dict(mmseg='SegDataPreProcessor', mmdet='DetDataPreprocessor')[library])  # fmt: skip
    options = {**({'size_divisor': 8} if library == 'mmseg' else {}), **options}
    stock = build(MODELS, dict(type=name, **options), library)
    ours = build(MODELS, dict(type=f'Gpu{name}', kernels=backend[0], **options), library)
    plain, own = (
        ConcatDataset([one() if callable(one) else build(DATASETS, one, library)] * passes)
        for one in (oracle or dataset, dataset)
    )
    loader = our_loader(own, ours.to(backend[1]), size=4, workers=workers, collate=pseudo_collate)
    for batch, theirs in with_stocks(loader, plain):
        assert reading is None or isinstance(batch.unmade()['inputs'], PackedBatch)
        yield ours(batch, training), stock(theirs, training)
    assert reading is None or readers(loader) == set(reading)


def assert_same_batches(pairs, bound):
    """`bound` is the most mean error on an image, in grey levels."""
    for ours, theirs in pairs:
        assert ours.keys() == theirs.keys()
        assert (ours['inputs'].shape, ours['inputs'].dtype) == (
            theirs['inputs'].shape,
            theirs['inputs'].dtype,
        )
        assert_same(list(ours['data_samples']), list(theirs['data_samples']))
        errors = (ours['inputs'].cpu() - theirs['inputs']).abs()
        for error, sample in zip(errors, theirs['data_samples'], strict=True):
            assert error.sum() / len(error) / np.prod(sample.img_shape[:2]) <= bound
