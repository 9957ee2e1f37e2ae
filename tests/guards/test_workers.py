import gc
import multiprocessing
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmcv.transforms import BaseTransform
from mmengine.hooks import Hook
from mmengine.registry import TRANSFORMS

from mmgpuaug import UsageError
from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.tuning import limits
from mmgpuaug.tuning.budget import Demand, fit, peak
from mmgpuaug.tuning.limits import Limits

from ..support import BrightNet, Watch, bright_crop, build, flower_config, log_of

MIB, GIB = 1 << 20, 1 << 30
ROOMY = Limits(cores=64, memory=500 * GIB, shared_memory=100 * GIB, descriptors=60000)
RESIZE = dict(type='Resize', scale=32)
CGROUPS = {
    'v2': {
        'proc/self/cgroup': '0::/pod/job\n',
        'sys/fs/cgroup/pod/job/cpu.max': 'max 100000',
        'sys/fs/cgroup/pod/job/memory.max': 'max',
        'sys/fs/cgroup/pod/job/memory.current': '5',
        'sys/fs/cgroup/pod/cpu.max': '400000 100000',
        'sys/fs/cgroup/pod/memory.max': str(900 * MIB),
        'sys/fs/cgroup/pod/memory.current': str(400 * MIB),
        'sys/fs/cgroup/pod/memory.stat': f'anon 1\ninactive_file {100 * MIB}\n',
    },
    'v1': {  # as a container sees it: the named folder is the top of the mount
        'proc/self/cgroup': '5:cpuset:/\n4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n',
        'sys/fs/cgroup/cpu/cpu.cfs_quota_us': '200000',
        'sys/fs/cgroup/cpu/cpu.cfs_period_us': '50000',
        'sys/fs/cgroup/memory/memory.limit_in_bytes': str(900 * MIB),
        'sys/fs/cgroup/memory/memory.usage_in_bytes': str(400 * MIB),
        'sys/fs/cgroup/memory/memory.stat': f'inactive_file 1\ntotal_inactive_file {100 * MIB}\n',
    },
}


@pytest.mark.parametrize('version', CGROUPS)
def test_a_quota_of_4_cpus_for_2_ranks_on_64_cores(tmp_path, monkeypatch, data, version):
    for name, content in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(limits, '_affinity', lambda: frozenset(range(64)))
    monkeypatch.setenv('LOCAL_WORLD_SIZE', '2')
    found = Limits.read(tmp_path)
    assert (found.cores, found.memory) == (2, 300 * MIB)
    runner = guarded(flower_config(data, tmp_path, workers=16), replace(found, memory=GIB * 9))
    assert runner.train_dataloader.num_workers == 2
    assert 'from a cgroup quota of 4 CPUs shared by 2 ranks' in log_of(runner)


def guarded(cfg, machine, *hooks, **options):
    runner = build(cfg, *hooks, **options)
    with mock.patch.object(Limits, 'read', return_value=machine):
        runner.train()
    return runner


def test_the_ring_counts_against_the_cgroups_limit(data, tmp_path):
    """1 GiB of shared memory is in use. The kernel lists it as file cache, but it never gives way."""
    for version, stat in (
        ('v2', 'file {0}\nshmem {0}\n'),
        ('v1', 'total_cache {0}\ntotal_shmem {0}\n'),
    ):
        for name, content in CGROUPS[version].items():
            if name.endswith(('memory.max', 'limit_in_bytes')) and content != 'max':
                content = str(GIB + 900 * MIB)
            elif name.endswith(('memory.current', 'usage_in_bytes')):
                content = str(GIB + 400 * MIB)
            (tmp_path / version / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / version / name).write_text(content + stat.format(GIB) * ('stat' in name))
        found = replace(Limits.read(tmp_path / version, ranks=2), cores=4)
        assert found.memory == 300 * MIB
    cfg = flower_config(data, tmp_path, [RESIZE], workers=2, samples=(128, 8))
    cfg.train_dataloader.batch_size, cfg.gpuaug = 128, dict(cache=False)
    (asked,), (allowed,) = WorkerGuardHook().guard(dict(train=build(cfg).train_dataloader), found)
    assert asked.memory() > asked.shared_memory() > 6 * 128 * 250_000  # six slots of photographs
    assert allowed.memory() < found.memory < asked.memory() and 'of RAM' in allowed.reasons[0]


def test_pinned_copies_count_against_the_ram():
    asked, machine = Demand('train', 4, 2, False, 280 * MIB), replace(ROOMY, memory=8 * GIB)
    pinned = replace(asked, pinned=True)
    assert pinned.memory() - asked.memory() == 10 * 512 * MIB
    assert fit([asked], machine) == [asked] and fit([pinned], machine)[0].prefetch == 1


class Census(Hook):
    def before_run(self, runner):
        self.others, self.most = set(multiprocessing.active_children()), 0

    def _after_iter(self, runner, *args, **kwargs):
        self.most = max(self.most, len(set(multiprocessing.active_children()) - self.others))


@pytest.mark.parametrize('stock_runner', [False, True])
def test_asking_for_too_many_workers_starts_no_more_than_the_cores(data, tmp_path, stock_runner):
    cores = len(os.sched_getaffinity(0))
    cfg, census = (
        flower_config(data, tmp_path, workers=12 * cores, **{'train_cfg.max_epochs': 2}),
        Census(),
    )
    cfg.train_dataloader.persistent_workers = cfg.val_dataloader.persistent_workers = True
    cfg.train_dataloader.sampler.shuffle, watch = False, Watch()
    cfg.custom_hooks = [dict(type='WorkerGuardHook')] if stock_runner else []
    runner = build(cfg, census, watch, stock_runner=stock_runner)
    runner.train()
    assert 0 < census.most <= cores
    assert f'num_workers {12 * cores} -> ' in log_of(runner) and 'core(s), from' in log_of(runner)
    assert not torch.equal(
        watch.inputs(True)[0], watch.inputs(True)[3]
    )  # restarted workers draw anew


def test_the_policies_and_auto(data, tmp_path):
    cfg, small = flower_config(data, tmp_path, workers=3), replace(ROOMY, cores=2)
    cfg.gpuaug = dict(workers=dict(policy='warn'))
    runner = guarded(cfg, small)
    assert runner.train_dataloader.num_workers == 3 and 'train_dataloader does not fit' in log_of(
        runner
    )
    cfg.gpuaug.workers.policy = 'error'
    with pytest.raises(UsageError, match='Set num_workers 3 -> 2'):
        guarded(cfg, small)
    cfg.train_dataloader.num_workers, cfg.val_dataloader.num_workers = 'auto', 0
    cfg.val_dataloader.update(persistent_workers=True, prefetch_factor=4)
    assert guarded(cfg, replace(ROOMY, cores=3)).train_dataloader.num_workers == 3


def test_an_iteration_based_loop_under_the_stock_runner_is_cut_to_no_workers(data, tmp_path):
    cfg = flower_config(data, tmp_path, workers=2, custom_hooks=[dict(type='WorkerGuardHook')])
    cfg.train_cfg, census = dict(by_epoch=False, max_iters=2), Census()
    cfg.train_dataloader.persistent_workers = True
    runner = guarded(cfg, replace(ROOMY, memory=0), census, stock_runner=True)
    assert runner.iter == 2 and census.most == 0


@pytest.mark.parametrize('prefetch', [True, False])
def test_an_iteration_based_loop_starts_no_worker_before_the_guard(data, tmp_path, prefetch):
    cfg = flower_config(data, tmp_path, workers=6, gpuaug=dict(prefetch=prefetch))
    cfg.train_cfg = dict(by_epoch=False, max_iters=2)
    children, runner = set(multiprocessing.active_children()), build(cfg)
    assert runner.train_loop.max_iters == 2 and set(multiprocessing.active_children()) <= children


def test_ragged_stock_batches_are_counted_in_file_descriptors(data, tmp_path):
    cfg = flower_config(data, tmp_path, workers=2, gpuaug=dict(offload=False))
    cfg.train_dataloader.update(batch_size=24, collate_fn=dict(type='pseudo_collate'))
    runner = guarded(cfg, replace(ROOMY, descriptors=150))
    assert (runner.train_dataloader.prefetch_factor, runner.val_dataloader.prefetch_factor) == (
        1,
        2,
    )
    assert 'file descriptors' in log_of(runner)


def test_descriptors_cost_no_worker_where_stock_holds_few():
    asked = Demand('train', 8, 2, False, MIB, batch_descriptors=256)
    machine = replace(ROOMY, descriptors=1000)
    assert fit([asked], machine)[0].workers == 1
    for frugal in (replace(asked, pinned=True), replace(asked, by_name=True)):
        assert fit([frugal], machine) == [frugal]


def test_the_loaders_of_training_count_together_and_those_of_validation_in_turn():
    one = Demand('train', 2, 2, False, 100 * MIB)
    machine = replace(ROOMY, memory=int(1.5 * one.memory()))
    turns = [replace(one, name=name) for name in ('train', 'val.day', 'val.night', 'test.0')]
    assert fit(turns, machine) == turns
    together = fit([replace(one, name=name) for name in ('train.0', 'train.1')], machine)
    assert sum(demand.memory() for demand in together) < machine.memory


ASKS = st.tuples(
    st.sampled_from(['train', 'val', 'test']),
    st.integers(0, 32),
    st.integers(1, 4),
    st.booleans(),
    st.integers(1, 200),
    st.booleans(),
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(ASKS, min_size=1, max_size=5), st.integers(1, 32), st.integers(0, 20), st.booleans()
)
def test_a_budget_fits_and_changes_nothing_that_fitted(asks, cores, memory, small_shm):
    asked = [
        Demand(f'{phase}.{k}', n, ahead, stay and n > 0, size * MIB, slot_bytes=size * MIB * ring)
        for k, (phase, n, ahead, stay, size, ring) in enumerate(asks)
    ]
    machine = replace(ROOMY, cores=cores, memory=memory * GIB)
    allowed = fit(asked, replace(machine, shared_memory=64 * MIB) if small_shm else machine)
    assert peak(allowed, Demand.memory) <= memory * GIB
    assert peak(allowed, Demand.shm) <= 64 * MIB or not small_shm
    allowed = [replace(one, avoids_shm=False) for one in allowed]
    assert allowed == fit(asked, replace(machine, shared_memory=limits.UNLIMITED))
    for before, after in zip(asked, allowed, strict=True):
        assert after.workers <= min(before.workers, cores)
        assert 1 <= after.prefetch <= before.prefetch and (after.workers or not after.persistent)
        assert bool(after.reasons) == (replace(after, reasons=[], keeps_ring=True) != before)
    if peak(asked, Demand.memory) < 0.8 * memory * GIB and all(a.workers <= cores for a in asked):
        assert allowed == asked


@TRANSFORMS.register_module()
class UsesCuda(BaseTransform):
    def transform(self, results):
        torch.from_numpy(results['img']).cuda()
        return results


@TRANSFORMS.register_module()
class HoldsNetwork(BaseTransform):
    def __init__(self):
        self.parts = dict(networks=[BrightNet()])

    def transform(self, results):
        assert gc.get_freeze_count() > 10_000, "the worker may copy its parent's heap"
        return results


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason='needs a CUDA build of torch')
def test_under_the_stock_runner_cuda_in_a_worker_is_an_early_error_with_the_mend(data, tmp_path):
    inside = dict(type='RandomApply', transforms=[dict(type='UsesCuda')], prob=1.0)
    cfg = flower_config(data, tmp_path, test=[inside, RESIZE], workers=1)
    cfg.custom_hooks = [dict(type='WorkerGuardHook')]
    runner = build(cfg, stock_runner=True)
    with pytest.raises(
        UsageError,
        match=r"(?s)The transform UsesCuda, or the dataset, uses CUDA.*GpuAugRunner.*type='RunInPreprocessor'",
    ):
        runner.train()
    assert runner.iter == 0


@pytest.mark.slow
def test_a_held_network_is_reported_before_workers_start(data, tmp_path, request):
    gc.unfreeze()  # so that only the guard can have frozen the worker's heap
    request.addfinalizer(gc.freeze)
    steps = [
        dict(type='HoldsNetwork'),
        dict(type='NumpyToPIL'),
        dict(type='torchvision/RandomHorizontalFlip'),
        dict(type='PILToNumpy'),
        RESIZE,
    ]
    cfg = flower_config(data, tmp_path, steps, workers=1)
    runner = guarded(cfg, ROOMY)
    assert log_of(runner).count('holds a network') == 1
    assert 'HoldsNetwork in train_dataloader holds a network (BrightNet' in log_of(runner)
    cfg.gpuaug = dict(workers=dict(policy='error'))
    with pytest.raises(UsageError, match='holds a network'):
        guarded(cfg, ROOMY)


def test_under_the_stock_runner_a_crop_refuses_to_run_in_a_worker(data, tmp_path):
    runner = build(
        flower_config(data, tmp_path, [bright_crop(), RESIZE], workers=1), stock_runner=True
    )
    with pytest.raises(UsageError, match="Add runner_type = 'GpuAugRunner'"):
        runner.train()


@pytest.mark.parametrize('serialised', [True, False])
def test_records_that_each_worker_copies_are_counted(data, tmp_path, serialised):
    """Each record holds 50,000 floats, which are 1.2 MB of objects."""
    cfg = flower_config(data, tmp_path, workers=1, samples=(32, 2))
    cfg.train_dataloader.dataset.serialize_data = serialised
    runner = build(cfg)
    for record in runner.train_dataloader.dataset.data_list:
        record['points'] = np.arange(50_000.0).tolist()
    (asked,), _ = WorkerGuardHook().guard(dict(train=runner.train_dataloader), ROOMY)
    assert ('each worker will grow by up to 36.' in log_of(runner)) != serialised
    assert serialised or asked.worker_bytes > 36 * MIB
