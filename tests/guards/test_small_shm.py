"""Docker's 64 MB of /dev/shm cost no worker."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from mmgpuaug.tuning.fork import WorkerInit

from ..loader.support import Images, in_ring, indices, is_exact, loader_of
from ..support import flower_config, hook, log_of
from .test_workers import MIB, ROOMY, guarded

DOCKER = replace(ROOMY, shared_memory=64 * MIB)


def in_shm():
    """The tensors of torch's in /dev/shm that this process has mapped."""
    maps = Path('/proc/self/maps').read_text().splitlines()
    return {line.split()[5] for line in maps if '/dev/shm/torch_' in line}


@pytest.fixture
def strategy(request):
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy('file_descriptor')


@pytest.mark.parametrize(
    'stock_runner, machine', [(False, DOCKER), (True, DOCKER), (True, ROOMY)],
    ids=['ours', 'stock', 'stock with room'],
)  # fmt: skip
def test_batches_of_128_keep_all_their_workers(data, tmp_path, stock_runner, machine):
    cfg = flower_config(
        data, tmp_path, [dict(type='RandomResizedCrop', scale=224)], samples=(128, 8)
    )
    cfg.train_dataloader.update(batch_size=128, num_workers=2)
    cfg.model.backbone, cfg.model.head.in_channels = dict(type='AnyBands'), 32
    cfg.custom_hooks, seen = [dict(type='WorkerGuardHook')], []
    note = hook(before_train=lambda _: seen.append(in_shm()), before_train_iter=lambda *_: seen.append(in_shm()))  # fmt: skip
    runner = guarded(cfg, machine, note, stock_runner=stock_runner)
    loader, (before, during) = runner.train_dataloader, seen
    assert (loader.num_workers, loader.prefetch_factor) == (2, 2)
    assert bool(during - before) == (machine is ROOMY)
    assert ('/dev/shm has only 64.0 MiB' in log_of(runner)) == (stock_runner and machine is DOCKER)


class WithExtras(Images):
    def __getitem__(self, i):
        sample = super().__getitem__(i)
        sample['extra'] = torch.full((3, 5), i)
        return sample


@pytest.mark.parametrize(
    'strategy, kind',
    [('file_descriptor', WithExtras), ('file_system', Images)],
    indirect=['strategy'],
)
def test_nor_does_a_batch_with_no_slot_need_it_or_a_key_beside_the_images(strategy, kind):
    dataset, before, slots = kind(8, large=[3]), in_shm(), []
    for batch in loader_of(dataset, num_workers=1):
        assert is_exact(batch, dataset) and in_shm() <= before
        assert kind is Images or batch['extra'][:, 0, 0].tolist() == indices(batch)
        slots.append(in_ring(batch))
    assert slots == [True, False, True, True]


def test_any_tensor_comes_out_of_such_a_worker_as_it_went_in():
    table = torch.arange(1 << 20).view(1024, -1)
    values = [
        table[5],
        table[3:9:2, 7],
        torch.rand(2, 3, 4).permute(2, 0, 1),
        torch.rand(1).expand(9),
        torch.rand(3).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 4),
        torch.eye(3).to_sparse(),
        torch.rand(3, requires_grad=True),
        torch.nn.Parameter(torch.rand(3)),
    ]
    before, init = in_shm(), WorkerInit(None, avoids_shm=True)
    (sent,) = DataLoader([values], None, num_workers=1, worker_init_fn=init)
    torch.testing.assert_close(sent, values, rtol=0, atol=0)
    assert in_shm() <= before and list(map(type, sent)) == list(map(type, values))
    assert sent[2].stride() == values[2].stride() and sent[0].untyped_storage().nbytes() == 8192


def test_no_file_of_a_batch_outlives_it():
    loader = DataLoader(torch.rand(64, 3), 2, num_workers=1, persistent_workers=True, worker_init_fn=WorkerInit(None, avoids_shm=True))  # fmt: skip
    counts = []
    for _ in range(3):
        assert sum(map(len, loader)) == 64
        pids = os.getpid(), loader._iterator._workers[0].pid
        counts.append(sum(len(os.listdir(f'/proc/{pid}/fd')) for pid in pids))
    assert counts[2] < counts[0] + 8  # a pass makes 32 files
