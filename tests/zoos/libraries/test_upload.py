"""The targets of mmseg and mmdet come with the pixels, in one upload."""

import copy

import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, MODELS

from mmgpuaug.tuning.probe import leaves
from tests.support import our_loader

from .support import LOAD, MASKS, PACKS, assert_same, build, dataset_config, with_stocks

NAMES = dict(mmseg='SegDataPreProcessor', mmdet='DetDataPreprocessor')


def first_batches(library, collages):
    """Ours from a worker, stock's, and our preprocessor."""
    labels = MASKS if library == 'mmdet' else dict(type='LoadAnnotations')
    steps = [LOAD, labels, dict(type='Resize', scale=(96, 64)), PACKS[library]]
    dataset = build(DATASETS, dataset_config(library, collages, steps), library)
    options = dict(size_divisor=8) if library == 'mmseg' else {}
    ours = build(MODELS, dict(type=f'Gpu{NAMES[library]}', **options), library)
    loader = our_loader(copy.deepcopy(dataset), ours, size=8, workers=1, collate=pseudo_collate, has_head=True)  # fmt: skip
    return *next(with_stocks(loader, dataset)), ours


@pytest.mark.parametrize('library', NAMES)
def test_the_pixels_upload_leaves_no_target_to_copy(collages, library):
    batch, stock, _ = first_batches(library, collages)
    samples = batch.on_device(torch.device('meta'))['data_samples']
    tensors = [one for one in leaves([s.values() for s in samples]) if hasattr(one, 'device')]
    tensors = [getattr(one, 'tensor', one) for one in tensors]
    assert len(tensors) >= 8 and all(one.is_meta for one in tensors)
    assert torch.int64 in {one.dtype for one in tensors}
    if library == 'mmseg':
        head = batch.unmade()['inputs'].sources.starts[0]
        assert head == sum(one.gt_sem_seg.data.numel() for one in stock['data_samples'])


@pytest.mark.parametrize('library', NAMES)
def test_the_model_and_a_hook_get_stocks_samples_and_the_hooks_edit_counts(collages, library):
    batch, stock, preprocessor = first_batches(library, collages)
    assert_same(batch.on_device(preprocessor.device)['data_samples'], stock['data_samples'])
    assert_same(batch['data_samples'], stock['data_samples'])
    batch['data_samples'][0].weight = torch.tensor(3)
    assert preprocessor(batch, True)['data_samples'][0].weight == 3
