"""Real ranks, with gloo on loopback, share one cache."""

import json
from unittest import mock

import mmcv
import pytest
from mmpretrain.registry import DATASETS

from mmgpuaug.tuning import caching

from ..support import flower_config, our_loader, python
from .ranks import IMAGES


@pytest.mark.processes
def test_the_ranks_of_a_node_hold_the_set_once_and_hit_from_the_second_epoch(data, tmp_path):
    python('-m', 'tests.cache.ranks', tmp_path, cwd=tmp_path, GLOO_SOCKET_IFNAME='lo')
    cfg = flower_config(data, tmp_path, samples=(IMAGES, 4))
    dataset = DATASETS.build(dict(cfg.train_dataloader.dataset, pipeline=[]))
    decoded = sum(mmcv.imread(dataset[i]['img_path']).nbytes for i in range(IMAGES))
    for size, cache in ((2, 'auto'), (4, '40MB'), (2, '4MB')):
        ranks = [json.loads((tmp_path / f'{size}-{n}.json').read_text())[cache] for n in range(size)]  # fmt: skip
        first, second = zip(*ranks, strict=True)
        assert len({epoch['file'] for epoch in first + second}) == 1
        assert sum(epoch['train']['images'] for epoch in second) == IMAGES
        assert sum(epoch['train']['hits'] for epoch in first) == 0
        hits, pages = sum(epoch['train']['hits'] for epoch in second), second[0]['pages']
        assert all(epoch['val']['hits'] == epoch['val']['images'] > 0 for epoch in second)
        if cache == '4MB':
            assert 0 < hits < IMAGES and 3e6 < pages + second[0]['val']['bytes'] <= 4e6 + 8192
        else:
            assert hits == IMAGES and decoded <= pages < 1.01 * decoded


def test_ranks_that_outlive_their_torchrun_are_no_part_of_the_next_job(monkeypatch):
    monkeypatch.setattr(caching, 'world_size', mock.Mock(return_value=2))
    monkeypatch.setenv('MASTER_PORT', '29500')
    loader = our_loader([0], in_config=False)

    def name(launch, rank):
        monkeypatch.setenv('TORCHELASTIC_ERROR_FILE', f'{launch}/attempt_0/{rank}/error.json')
        return caching._name_of_run(loader)

    assert name('first', 0) == name('first', 1) != name('second', 1)
