"""A resume under mmdet's AspectRatioBatchSampler."""

import itertools
from unittest import mock

import pytest
from mmdet.datasets import AspectRatioBatchSampler
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.runner import loops
from torch.utils.data import DataLoader

from mmgpuaug.engine.resuming import place_after

from .support import Records

SIZES = [dict(width=20 + 20 * (number % 3 > 0), height=30) for number in range(20)]


@pytest.mark.parametrize('drop_last', [False, True])
@pytest.mark.parametrize('sampler', [InfiniteSampler, DefaultSampler])
def test_it_goes_on_as_the_unstopped_run_and_reads_no_record_twice(monkeypatch, sampler, drop_last):
    def loader():
        batches = AspectRatioBatchSampler(sampler(Records(SIZES, []), seed=1), 4, drop_last)
        return DataLoader(range(len(SIZES)), batch_sampler=batches, collate_fn=list)

    monkeypatch.setattr(loops, 'time', mock.Mock())
    unstopped, resumed = loops._InfiniteDataloaderIterator(loader()), loader()
    expected = list(itertools.islice(unstopped, 101, 103))
    dataset = resumed.batch_sampler.sampler.dataset
    dataset.get_data_info = mock.Mock(wraps=dataset.get_data_info)
    passes, rest = place_after(resumed, 101)
    assert dataset.get_data_info.call_count <= len(SIZES)
    assert list(itertools.islice(rest, 2)) == expected and passes == unstopped._epoch
