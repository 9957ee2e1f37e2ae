"""Two real ranks, with gloo on loopback."""

import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler

from mmgpuaug.engine import uneven
from mmgpuaug.networks.box_cache import BoxCache

from ..conftest import ROOT
from ..support import flower_config, free_port, python
from . import ranks

pytestmark = pytest.mark.xdist_group('ranks')
ON_LOOPBACK = dict(GLOO_SOCKET_IFNAME='lo')


@pytest.fixture(scope='module')
def two(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp('ranks')
    launch = [
        '-m',
        'torch.distributed.run',
        '--nproc-per-node',
        2,
        '--master-addr',
        '127.0.0.1',
        '--master-port',
        free_port(),
    ]
    python(*launch, '-m', 'tests.engine.ranks', folder, cwd=folder, **ON_LOOPBACK)
    return folder, [torch.load(folder / f'{rank}.pt') for rank in range(2)]


@pytest.mark.processes
def test_unequal_shares_give_the_gradient_of_the_whole_batch(two, tmp_path):
    first, second = (seen['gradients'] for seen in two[1])
    one = ranks.gradients(tmp_path)
    assert [len(batch) for batch in first['batches'] + second['batches']] == [6, 6, 4] * 2 + [
        2,
        2,
        1,
    ] * 2
    assert [a + b for a, b in zip(first['batches'], second['batches'], strict=True)] == one[
        'batches'
    ]
    assert sorted(i for batch in one['batches'][:3] for i in batch) == list(range(21))
    for rank in (first, second):
        torch.testing.assert_close(rank['steps'], one['steps'], rtol=1e-4, atol=1e-5)


@pytest.mark.processes
def test_ranks_share_their_boxes(two):
    assert [seen['gradients']['network_runs'] for seen in two[1]] == [[16, 0], [5, 0]]
    assert len(BoxCache(two[0] / 'two' / 'boxes.npz')) == 21


@pytest.mark.processes
def test_ranks_and_epochs_differ_and_repeat(two):
    assert all(torch.equal(*seen['draws']) for seen in two[1])
    assert len(torch.cat([seen['draws'][0] for seen in two[1]]).unique(dim=0)) == 2 * 2 * 4


@pytest.mark.processes
def test_one_rank_runs_out_of_memory(two, tmp_path):
    expected = ranks.validation(tmp_path)
    assert sum(expected['single-label/support_classwise']) == 101
    assert [seen['validation'] for seen in two[1]] == [expected] * 2


@pytest.mark.processes
def test_dist_train_trains_validates_and_resumes(data, tmp_path):
    flower_config(data, tmp_path / 'work', workers=1, gpuaug=dict(batch_alloc=[6, 2])).dump(
        tmp_path / 'a b.py'
    )

    def launch(*flags):
        command = [ROOT / 'tools/dist_train.sh', tmp_path / 'a b.py', '2']
        return python(
            *flags,
            command=command,
            cwd=tmp_path,
            PYTHON=sys.executable,
            PORT=free_port(),
            **ON_LOOPBACK,
        ).stdout

    assert 'Epoch(val) [1]' in launch()
    resumed = launch('--resume', '--cfg-options', 'train_cfg.max_epochs=2')
    assert 'resumed epoch: 1, iter: 3' in resumed and 'Epoch(val) [2]' in resumed


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(4, 60))
def test_each_sample_is_seen_once_and_weighs_the_same(shares, length):
    samplers = []
    for rank in range(len(shares)):
        with mock.patch.object(uneven, 'get_dist_info', return_value=(rank, len(shares))):
            samplers.append(
                uneven.UnevenBatchSampler(DefaultSampler(range(length), seed=0), 1, shares)
            )
    steps = list(zip(*samplers, strict=True))
    assert len(steps) == len(samplers[0])
    assert sorted(i for step in steps for batch in step for i in batch) == list(range(length))
    for number, step in enumerate(steps):
        for sampler, batch, share in zip(samplers, step, shares, strict=True):
            assert 1 <= len(batch) <= share + (sum(shares) < 2 * len(shares)) * len(shares)
            assert sampler.loss_weight(number) / len(batch) / len(shares) == pytest.approx(
                1 / sum(map(len, step))
            )
