import contextlib
import multiprocessing
import threading
import time
import weakref
from unittest import mock

import psutil
import pytest
import torch

from mmgpuaug import log
from mmgpuaug.loader import prefetch, upload

from ..conftest import DATA
from ..support import NO_VALIDATION, Watch, build, flower_config, python
from .support import Images, indices, is_exact, loader_of, sources_of


@pytest.fixture
def calls(monkeypatch):
    """Stands in for CUDA's streams and events under the real SideStream, and records their use."""
    record, local, numbers = [], threading.local(), {}

    class Stream:
        def __init__(self, device):
            record.append(('new stream',))

        def record_event(self):
            record.append(('event', local.number))
            return local.number

    @contextlib.contextmanager
    def on(stream):
        local.side = True
        yield
        local.side = False

    def stage(batch, device, real=upload.stage):
        assert local.side, 'an upload left the side stream'
        staged = real(batch, device)
        local.number = numbers[staged.data.data_ptr()] = sum(call[0] == 'upload' for call in record)
        record.append(('upload', local.number))
        return staged

    current = mock.Mock(wait_event=lambda number: record.append(('wait', number)))
    monkeypatch.setattr(torch.cuda, 'Stream', Stream)
    monkeypatch.setattr(torch.cuda, 'stream', on)
    monkeypatch.setattr(torch.cuda, 'set_device', lambda _: None)
    monkeypatch.setattr(torch.cuda, 'current_stream', lambda _: current)
    monkeypatch.setattr(
        torch.Tensor,
        'record_stream',
        lambda t, s: s is current and record.append(('keep', numbers[t.data_ptr()])),
    )
    monkeypatch.setattr(upload, 'stage', stage)
    monkeypatch.setattr(prefetch, 'side_stream', prefetch.functools.cache(prefetch.SideStream))
    monkeypatch.setattr(log, '_said', set())
    return record


def prefetch_threads():
    return [thread for thread in threading.enumerate() if 'prefetch' in thread.name]


def test_batches_that_are_kept_leave_the_device(calls, monkeypatch):
    def download(tensor):
        downloads.append(tensor.clone())
        return downloads[-1]

    dataset, downloads = Images(16), []
    monkeypatch.setattr(torch.Tensor, 'cpu', download)
    for _ in loader_of(dataset):
        assert not downloads
    kept = list(loader_of(dataset))
    on_host = [any(sources_of(batch).data is one for one in downloads) for batch in kept]
    assert on_host == [True] * 4 + [False] * 4 and all(is_exact(one, dataset) for one in kept)


def test_stream_ordering(calls):
    for number, _ in enumerate(loader_of(Images(), num_workers=1)):
        deadline = time.monotonic() + 20  # batch n + 1 goes up while batch n is in use
        while number < 5 and ('event', number + 1) not in calls and time.monotonic() < deadline:
            time.sleep(0.001)
        calls.append(('done', number))
    at = calls.index
    for n in range(6):
        assert (
            at(('upload', n))
            < at(('event', n))
            < at(('wait', n))
            < at(('keep', n))
            < at(('done', n))
        )
    for n in range(5):
        assert at(('event', n + 1)) < at(('done', n)) < at(('wait', n + 1))
    assert all(at(('done', n)) < at(('upload', n + 2)) for n in range(4))  # and no further ahead


@pytest.mark.slow
def test_forty_epochs_with_a_slow_consumer_then_a_break(calls):
    dataset, alive, memory = Images(side=300), weakref.WeakValueDictionary(), []
    loader = loader_of(dataset, num_workers=1, persistent_workers=True)
    for epoch in range(40):
        for number, batch in enumerate(loader):
            time.sleep(0.002)
            alive[epoch, number] = sources_of(batch).data
            assert is_exact(batch, dataset) and len(alive) <= 2
        memory.append(psutil.Process().memory_info().rss)
    assert number == 5 and max(memory[20:]) - max(memory[:20]) < 16 << 20  # a leak would add 65 MiB
    assert calls.count(('new stream',)) == 1
    del loader
    children = set(multiprocessing.active_children())
    for _ in loader_of(dataset, num_workers=2):
        assert prefetch_threads()
        break
    assert not prefetch_threads() and set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize('workers', [0, 1])
def test_a_workers_error_comes_after_the_batches_before_it(calls, workers):
    seen, loader = [], loader_of(Images(broken=6), num_workers=workers)
    with pytest.raises(KeyError, match='sample is broken'):
        seen.extend(indices(batch)[0] for batch in loader)
    loader.close()
    assert seen == [0, 2, 4] and not prefetch_threads()


def test_without_workers_no_batch_is_loaded_ahead(calls):
    """Stock's next batch would show what a hook has changed by then."""
    for number, _ in enumerate(loader_of(Images())):
        assert sum(call[0] == 'upload' for call in calls) == number + 1


def test_unpinned_memory_is_reported_once(calls):
    with mock.patch.object(log, 'warn') as warn:
        assert sum(len(list(loader_of(Images()))) for _ in range(2)) == 12
    assert str(warn.call_args_list).count('pin_memory=True') == 1


def test_a_batch_too_large_to_upload_is_handed_on_as_it_is(calls, monkeypatch):
    monkeypatch.setattr(upload, 'stage', mock.Mock(side_effect=torch.OutOfMemoryError))
    with mock.patch.object(log, 'warn') as warn:
        assert [sources_of(batch).staged for batch in loader_of(Images(4))] == [False, False]
    assert str(warn.call_args_list).count('reserve.headroom') == 1


def test_batches_skipped_on_resume_cost_no_device_work(data, tmp_path, calls):
    cfg = flower_config(data, tmp_path, **NO_VALIDATION)
    cfg.train_dataloader.sampler.type = 'InfiniteSampler'
    cfg.train_cfg = dict(by_epoch=False, max_iters=5)
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=5))
    build(cfg).train()
    cfg.train_cfg.max_iters, cfg.resume, watch = 7, True, Watch()
    calls.clear()
    build(cfg, watch).train()
    assert len(watch.batches) == 2 and sum(call[0] == 'upload' for call in calls) == 2
    assert not prefetch_threads()


@pytest.mark.slow
@pytest.mark.processes
def test_ragged_batches_of_128_with_256_file_descriptors(data, tmp_path):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from pathlib import Path
from tests.support import build, flower_config
cfg = flower_config(Path({str(DATA)!r}), {str(tmp_path)!r}, workers=2, samples=(400, 150))
cfg.train_dataloader.batch_size = cfg.val_dataloader.batch_size = 128
del cfg.train_dataloader['collate_fn']
runner = build(cfg)
runner.train()
print(runner.iter, runner.train_dataloader.num_workers > 0)
"""
    assert python('-c', script).stdout.splitlines()[-1] == '4 True'
