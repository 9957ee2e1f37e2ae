"""Parts and copies of a batch whose samples have paused."""

import copy

import numpy as np
import pytest
import torch

from mmgpuaug.bindings.ordinary import RunInPreprocessor
from mmgpuaug.errors import UsageError
from mmgpuaug.guards import batches

from ..support import PACK, InMemory, noise, our_loader


class Redrawing(InMemory):
    def __getitem__(self, index):
        return super().__getitem__(index) or self[np.random.randint(len(self))]


def drop_the_fifth(results):
    return None if results['sample_idx'] == 4 else results


def paused_batch():
    steps = [RunInPreprocessor([drop_the_fifth]), dict(type='RandomCrop', crop_size=8), PACK]
    (batch,) = our_loader(Redrawing([noise(20, 20 + i, 3, seed=i) for i in range(6)], steps))
    return batch


def test_the_parts_are_the_whole_even_if_a_sample_is_fetched_again():
    batch, whole = paused_batch(), paused_batch()
    batch['weights'] = torch.arange(6)
    parts = [batches.part(batch, start, start + 3) for start in (0, 3)]
    assert list(map(batches.length_of, (batch, *parts))) == [6, 3, 3]
    assert all(map(batches.still_paused, parts)) and parts[1]['weights'].tolist() == [3, 4, 5]
    assert torch.equal(torch.cat([one['inputs'] for one in parts]), whole['inputs'])
    found = [sample.sample_idx for one in parts for sample in one['data_samples']]
    assert found == [sample.sample_idx for sample in whole['data_samples']] and 4 not in found
    assert batches.still_paused(batch)


def test_an_edit_of_a_deep_copy_leaves_the_batch_alone():
    batch = paused_batch()
    copied = copy.deepcopy(batch)
    assert torch.equal(copied['inputs'], batch['inputs'])
    copied['inputs'].zero_()
    copied['data_samples'][0].set_gt_label(7)
    assert batch['inputs'].any() and 'gt_label' not in batch['data_samples'][0]


def test_a_batch_of_any_form_is_cut_by_its_samples_or_not_at_all():
    rows = torch.arange(6)
    kinds = dict(inputs=dict(rgb=rows, depth=rows), label=rows, scale=torch.tensor(2))
    assert batches.length_of(kinds) == 6
    assert batches.part(kinds, 2, 5)['inputs']['depth'].tolist() == [2, 3, 4]
    views = dict(inputs=[rows, rows + 10], data_samples=list('abcdef'))
    assert [one.tolist() for one in batches.part(views, 0, 2)['inputs']] == [[0, 1], [10, 11]]
    for odd in ([[rows, rows], rows], dict(views, boxes=torch.zeros(9, 5)), dict(views, ids=[1])):
        with pytest.raises(UsageError, match='cannot be split'):
            batches.part(odd, 0, 1)
