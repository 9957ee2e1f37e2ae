import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mmgpuaug import log, memory_report
from mmgpuaug.guards import ReserveMemoryHook, ValidationGuardHook, memory, reservation

from ..support import build, flower_config, log_of

MIB = 1 << 20


@pytest.fixture
def card(monkeypatch):
    """A model of a 10,000 MiB card and torch's allocator. Sizes are in MiB."""
    state = SimpleNamespace(
        tensors=1000,
        reserved=1200,
        outside=2800,
        stats=dict(max_split_size=-1, num_alloc_retries=0),
    )

    def empty(size, **_):
        state.reserved = max(state.reserved, state.tensors + size // MIB)

    patches = dict(
        memory_allocated=lambda _: state.tensors * MIB,
        memory_reserved=lambda _: state.reserved * MIB,
        mem_get_info=lambda _: ((10_000 - state.reserved - state.outside) * MIB, 10_000 * MIB),
        memory_stats=lambda _: state.stats,
        reset_peak_memory_stats=lambda _: None,
        empty_cache=lambda: setattr(state, 'reserved', state.tensors),
        get_device_properties=lambda _: SimpleNamespace(uuid='1234'),
    )
    for name, value in patches.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, 'empty', empty)
    return state


def runner_with(*hooks):
    model = SimpleNamespace(data_preprocessor=SimpleNamespace(device='cuda:0'), val_step=None)
    return SimpleNamespace(model=model, hooks=hooks)


def test_a_reservation_outlasts_the_clean_up_and_is_taken_again(card):
    reserve, guard = ReserveMemoryHook(fraction=0.5), ValidationGuardHook()
    runner = runner_with(reserve, guard)
    reserve.before_run(runner)
    assert card.reserved == 1200 + 6000 // 2 - 700
    guard.before_val(runner)
    assert card.reserved == 3500
    card.reserved = 1100  # the allocator gave its cache up
    reserve.after_val_epoch(runner)
    assert card.reserved == 3500
    guard.before_val(runner_with(guard))
    assert card.reserved == 1000


@pytest.mark.parametrize(
    'outside, limit, message',
    [(8750, -1, 'only 50.0 MiB is free'), (0, 128 * MIB, 'max_split_size_mb')],
)
def test_memory_that_would_be_of_no_use_is_not_reserved(card, outside, limit, message):
    card.outside, card.stats['max_split_size'] = outside, limit
    with mock.patch.object(log, 'warn') as warn:
        ReserveMemoryHook().before_run(runner_with())
    assert card.reserved == 1200 and warn.call_count == 1 and message in warn.call_args[0][0]


@pytest.mark.parametrize(
    'retries, left', [(1, [5800, 4400]), (0, [1000, 1000])], ids=['a failed request', 'empty_cache']
)
def test_a_lost_reservation_is_noticed_once(card, monkeypatch, retries, left):
    reserve, after = ReserveMemoryHook(), []
    monkeypatch.setattr(reservation, '_CHECK_INTERVAL', 0)
    reserve.before_run(runner_with())
    with mock.patch.object(log, 'warn') as warn:
        reserve.after_train_iter(runner_with(), 0)
        assert card.reserved == 6500 and not warn.called
        for _ in range(2):
            card.reserved = card.tensors
            card.stats['num_alloc_retries'] += retries
            reserve.after_train_iter(runner_with(), 0)
            after.append(card.reserved)
    assert after == left and warn.call_count == 1 and '5.4 GiB' in warn.call_args[0][0]


def test_the_report_says_who_holds_the_device(card, monkeypatch):
    worker = mock.Mock(pid=-1, **{'memory_full_info.return_value.uss': 0})
    usage = {os.getpid(): 1700, worker.pid: 300, -2: 2000}
    nvml = mock.Mock(NVMLError=OSError)
    nvml.nvmlDeviceGetComputeRunningProcesses.return_value = [
        SimpleNamespace(pid=pid, usedGpuMemory=size * MIB) for pid, size in usage.items()
    ]
    monkeypatch.setattr(memory.psutil.Process, 'children', lambda *_, **__: [worker])
    monkeypatch.setitem(sys.modules, 'pynvml', nvml)
    report = memory_report('cuda:0')
    expected = {
        'tensors': '1000.0 MiB',
        'cache': '200.0 MiB',
        r'libraries\)': '500.0 MiB',
        'its workers': '300.0 MiB',
        'other processes': '2.0 GiB',
    }
    assert all(re.search(f'{name} +{size}', report) for name, size in expected.items())
    assert 'Worker(s) [-1] each hold a CUDA context' in report
    nvml.nvmlDeviceGetHandleByUUID.assert_called_with('GPU-1234')

    nvml.nvmlDeviceGetComputeRunningProcesses.return_value.pop()  # it is in another container
    assert re.search(r'other containers\) +2\.0 GiB', memory_report('cuda:0'))

    monkeypatch.setitem(sys.modules, 'pynvml', None)
    assert re.search(
        r'(?s)in this process or others +2\.7 GiB.*install nvidia-ml-py', memory_report('cuda:0')
    )


def test_peaks_are_logged_by_phase(data, tmp_path):
    runner = build(flower_config(data, tmp_path))
    runner.train()
    runner.test()
    assert re.findall(r'peak memory in (\w+): [\d.]+ [MG]iB on the host', log_of(runner)) == [
        'train',
        'val',
        'test',
    ]


@pytest.mark.gpu
def test_on_a_gpu_the_reservation_holds(data, tmp_path):
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    build(flower_config(data, tmp_path, gpuaug=dict(reserve=dict(fraction=0.5)))).train()
    assert torch.cuda.memory_reserved() > 0.45 * free - 1400 * MIB
    assert "torch's cache" in memory_report()
    torch.cuda.empty_cache()
