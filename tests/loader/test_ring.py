"""Whatever the consumer and the workers do, a batch holds its own pixels, and nothing hangs."""

import copy
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import simplejpeg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgpuaug import log
from mmgpuaug.files import shared
from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.loader import pinning, prefetch, ring, upload
from mmgpuaug.tuning.limits import Limits

from ..conftest import ROOT
from ..support import build, flower_config
from .support import Images, in_ring, indices, is_exact, loader_of, ring_bytes, sources_of

CUDA = torch.device('cuda', 0)


def shared_files(pid=None):
    """How many descriptors and mappings of shared memory a process has."""
    folder = Path('/proc', str(pid or os.getpid()))
    links = [os.path.realpath(link) for link in (folder / 'fd').iterdir()]
    names = links + (folder / 'maps').read_text().splitlines()
    return sum('memfd:mmgpuaug' in name for name in names)


@pytest.mark.parametrize('persistent', [False, True])
def test_a_slow_consumer(persistent):
    dataset = Images(40)
    loader = loader_of(dataset, num_workers=2, persistent_workers=persistent)
    for _ in range(2):
        for batch in loader:
            time.sleep(0.01)  # the workers fill every slot that they are lent
            assert in_ring(batch) and is_exact(batch, dataset)
    assert len(loader.ring.slots) == 2 * 2 + 2


@pytest.mark.slow
def test_shared_memory_stays_flat_for_200_epochs():
    dataset, used = Images(16), []
    loader = loader_of(dataset, num_workers=2, persistent_workers=True)
    for epoch in range(200):
        for batch in itertools.islice(loader, 3 if epoch % 7 == 6 else None):
            assert in_ring(batch) and is_exact(batch, dataset)
        used.append((ring_bytes(loader), shared_files()))
    assert len(set(used)) == 1 and used[0][0] > 0
    del batch
    loader.close()
    assert ring_bytes(loader) == 0


@pytest.mark.parametrize('keep', ['batch', 'view', 'array'])
def test_what_is_kept_of_a_batch_is_never_overwritten(keep):
    dataset, kept = Images(40), []
    loader = loader_of(dataset, num_workers=1, persistent_workers=True)
    for batch in loader:
        image = sources_of(batch).images.tensor(1)
        kept.append((indices(batch)[1], dict(batch=batch, view=image, array=image.numpy())[keep]))
    assert all(is_exact(batch, dataset) for batch in loader) and len(loader.ring.slots) == 4
    for i, one in kept:
        assert is_exact(one, dataset) if keep == 'batch' else np.array_equal(one, dataset.image(i))
    del kept, one, batch, image
    assert all(map(in_ring, loader))


def test_a_copy_of_a_batch_holds_no_slot():
    dataset = Images(40)
    copies = [(in_ring(batch), copy.deepcopy(batch)) for batch in loader_of(dataset, num_workers=1)]
    assert all(was and is_exact(batch, dataset) for was, batch in copies)


@pytest.mark.parametrize('persistent', [False, True])
def test_a_break_loses_no_slot_and_leaves_no_worker(persistent):
    dataset, others = Images(40), set(multiprocessing.active_children())
    loader = loader_of(dataset, num_workers=2, persistent_workers=persistent, shuffle=True)
    for stop in (0, 1, 3, 0):
        for number, batch in enumerate(loader):
            assert in_ring(batch) and is_exact(batch, dataset)
            if number == stop:
                break
        assert len(set(multiprocessing.active_children()) - others) == 2 * persistent
    loader._iterator = None
    assert set(multiprocessing.active_children()) <= others
    assert sum(slot.is_free() for slot in loader.ring.slots.values()) == len(loader.ring.slots) - 1


@pytest.mark.parametrize('persistent', [False, True])
def test_two_live_iterators_share_no_slot(persistent):
    dataset = Images(30)
    loader = loader_of(dataset, num_workers=1, persistent_workers=persistent, shuffle=True)
    pairs = []
    for first, second in zip(loader, loader, strict=True):
        time.sleep(0.005)
        assert is_exact(first, dataset) and is_exact(second, dataset)
        pairs.append((indices(first), indices(second)))
    assert all(sorted(itertools.chain(*one)) == list(range(30)) for one in zip(*pairs, strict=True))


@pytest.mark.parametrize('workers', [0, 2])
def test_a_workers_error_comes_in_its_turn_and_the_pass_can_go_on(workers):
    dataset, seen = Images(30, broken=6), []
    loader = loader_of(dataset, num_workers=workers)
    batches = iter(loader)
    for _ in range(15):
        try:
            batch = next(batches)
            seen.append(is_exact(batch, dataset) and indices(batch)[0])
        except KeyError as error:
            seen.append('sample is broken' in str(error) and 'error')
    assert seen == [0, 2, 4, 'error', *range(8, 30, 2)] and next(batches, None) is None
    del batch
    assert all(slot.is_free() for slot in loader.ring.slots.values())


@pytest.mark.parametrize('persistent', [False, True])
def test_a_killed_worker_is_an_error_and_new_workers_get_its_slots(persistent):
    dataset = Images(30, fatal=14)
    loader = loader_of(dataset, num_workers=2, persistent_workers=persistent)
    with pytest.raises(RuntimeError, match='DataLoader worker'):
        for batch in loader:
            assert is_exact(batch, dataset)
    dataset.fatal = batch = None
    loader.close()
    assert [in_ring(batch) and is_exact(batch, dataset) for batch in loader] == [True] * 15


def test_an_oversized_batch_takes_a_buffer_of_its_own():
    dataset = Images(30, large=[9])
    loader = loader_of(dataset, num_workers=2)
    size = loader.ring.slot_bytes
    seen = [(is_exact(batch, dataset), in_ring(batch)) for batch in loader]
    assert seen == [(True, number != 4) for number in range(15)] and loader.ring.slot_bytes == size


@pytest.mark.parametrize('slot_bytes', [0, 5000])
def test_a_ring_that_is_unsized_or_too_small_grows_and_frees_its_old_slots(slot_bytes):
    dataset = Images(60)
    loader = loader_of(dataset, num_workers=2, persistent_workers=True)
    loader.ring.slot_bytes = slot_bytes
    seen = [(is_exact(batch, dataset), in_ring(batch)) for batch in loader]
    assert seen[0] == (True, False) and all(exact for exact, _ in seen)
    assert seen[12:] == [(True, True)] * 18
    assert ring_bytes(loader) == sum(place.size for place in loader.ring.slots) <= 6 * 16384


@pytest.mark.parametrize('lack', ['room', 'pages', 'files'])
def test_without_shared_memory_for_a_ring_the_batches_still_come(lack, monkeypatch):
    if lack == 'room':
        monkeypatch.setattr(shared, 'available_memory', lambda: 20_000)
    elif lack == 'pages':
        monkeypatch.setattr(os, 'posix_fallocate', mock.Mock(side_effect=OSError(28, 'No space')))
    else:
        monkeypatch.setattr(shared.SharedFile, 'create', lambda: None)
    dataset = Images()
    seen = [(is_exact(one, dataset), in_ring(one)) for one in loader_of(dataset, num_workers=1)]
    assert seen == [(True, False)] * 6


@pytest.mark.processes
def test_nothing_is_left_after_sigkill():
    """The batches are larger than a pipe, so workers are stuck in sending them when it comes."""
    script = """
import time, numpy as np
from tests.loader.support import Images, in_ring, loader_of
from mmgpuaug import log
log.write_with(lambda level, line: None)
class Heavy(Images):
    def __getitem__(self, i):
        return super().__getitem__(i) | {'note': 'x' * 200_000}
loader = loader_of(Heavy(40), num_workers=2)
batches = iter(loader)
print(in_ring(next(batches)), flush=True)
time.sleep(100)
"""
    names = set(os.listdir('/dev/shm'))
    run = subprocess.Popen([sys.executable, '-c', script], cwd=ROOT, stdout=subprocess.PIPE)
    try:
        assert run.stdout.readline() == b'True\n'
        workers = psutil.Process(run.pid).children()
        assert len(workers) == 2 and all(shared_files(worker.pid) for worker in workers)
        time.sleep(0.3)
    finally:
        run.send_signal(signal.SIGKILL)
        run.wait()
        run.stdout.close()
    deadline = time.monotonic() + 30

    def holders():
        return [one for one in workers if one.is_running() and one.status() != 'zombie']

    while holders() and time.monotonic() < deadline:
        time.sleep(0.1)
    left = [worker.kill() for worker in holders()]
    # The ring's file has no name. Other tests may be running, so their names do not count.
    new = set(os.listdir('/dev/shm')) - names
    assert not left and not [name for name in new if str(run.pid) in name or 'tmp' in name]


def test_the_decoder_writes_to_the_memory_that_is_uploaded(data, tmp_path, monkeypatch):
    """A decoder that leaves a mark after its work shows that nothing was copied since."""
    decode = simplejpeg.decode_jpeg

    def marking(file, order, buffer, **options):
        decode(file, order, buffer=buffer, **options)
        maps = Path('/proc/self/maps').read_text().splitlines()
        spans = [
            [int(end, 16) for end in line.split()[0].split('-')]
            for line in maps
            if 'memfd:mmgpuaug' in line
        ]
        buffer[0, 0, 0] = any(start <= buffer.ctypes.data < end for start, end in spans)
        return buffer

    monkeypatch.setattr(simplejpeg, 'decode_jpeg', marking)
    for options in ({}, dict(on_bad_file='skip')):
        whole, options = [dict(type='Resize', scale=32)], dict(options, cache=False)
        runner = build(flower_config(data, tmp_path, whole, workers=1, gpuaug=options))
        loader = runner.train_dataloader
        loader.options.shares_plans = False
        WorkerGuardHook().guard(dict(train=loader), Limits.read())
        for batch in loader:
            sources = sources_of(batch)
            assert sources.data.data_ptr() == sources.slot.memory.ctypes.data
            assert sources.data[sources.starts[:-1]].tolist() == [1] * 8


class LateCard:
    """Stands in for CUDA. A copy reads the host's memory only `lag` copies later, or when used."""

    def __init__(self, monkeypatch, lag, pins=True):
        self.lag, self.pending, self.pinned, self.copied_first = lag, [], set(), 0
        stream = SimpleNamespace(record_event=self.record_event, wait_event=lambda event: None)
        cudart = SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: self.register(address) if pins else 1,
            cudaHostUnregister=self.pinned.remove,
        )
        monkeypatch.setattr(torch.cuda, 'cudart', lambda: cudart)
        monkeypatch.setattr(torch.cuda, 'set_device', lambda _: None)
        monkeypatch.setattr(torch.cuda, 'current_stream', lambda _: stream)
        monkeypatch.setattr(torch.Tensor, 'pin_memory', lambda data: self.pinned_copy(data))
        monkeypatch.setattr(pinning, '_round_trip', lambda *_: True)
        monkeypatch.setattr(upload, 'start_copy', self.start_copy)
        side = SimpleNamespace(run=lambda work: (work(), None))
        monkeypatch.setattr(prefetch, 'side_stream', lambda _: side)

    def register(self, address):
        assert address not in self.pinned
        self.pinned.add(address)
        return 0

    def pinned_copy(self, data):
        self.copied_first += 1
        return data.clone()

    def start_copy(self, data, device):
        if data.data_ptr() not in self.pinned:  # CUDA reads pageable memory before it returns
            return data.clone()
        # Like a real copy, it holds an address and no reference to the tensor.
        source = np.ctypeslib.as_array(
            (np.ctypeslib.ctypes.c_uint8 * len(data)).from_address(data.data_ptr())
        )
        self.pending.append((source, torch.zeros_like(data)))
        self.finish(keep=self.lag)
        return self.pending[-1][1]

    def finish(self, keep=0):
        while len(self.pending) > keep:
            source, target = self.pending.pop(0)
            target.numpy()[:] = source

    def record_event(self):
        last = self.pending[-1:]
        return SimpleNamespace(
            query=lambda: not any(one is last[0] for one in self.pending if last),
            synchronize=self.finish,
        )


@pytest.mark.filterwarnings('ignore:.*pin_memory')
@pytest.mark.parametrize('lag', [1, 3, 9])
def test_a_slot_is_not_reused_before_its_upload_has_run(monkeypatch, lag):
    card, dataset = LateCard(monkeypatch, lag), Images(60)
    loader = loader_of(dataset, CUDA, num_workers=2, pin_memory=True, persistent_workers=True)
    batches = []
    for batch in itertools.chain(loader, loader):
        time.sleep(0.003)
        batches.append(batch)
    assert len(card.pending) == min(lag, 6) and len(card.pinned) == 6 and not card.copied_first
    card.finish()
    assert len(batches) == 60 and all(is_exact(batch, dataset) for batch in batches)
    loader.close()
    assert not card.pinned


@pytest.mark.filterwarnings('ignore:.*pin_memory')
@pytest.mark.parametrize('fault', ['refused', 'wrong bytes'])
def test_a_ring_that_cannot_be_pinned_falls_back_with_one_warning(monkeypatch, fault):
    card, dataset = LateCard(monkeypatch, 1, pins=fault != 'refused'), Images(30)
    monkeypatch.setattr(pinning, '_round_trip', lambda *_: False)
    with mock.patch.object(log, 'warn') as warn:
        batches = list(loader_of(dataset, CUDA, num_workers=2, pin_memory=True))
    assert all(is_exact(batch, dataset) for batch in batches) and not card.pinned
    assert card.copied_first >= 6
    assert str(warn.call_args_list).count('cannot be pinned') == 1


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from('lllrrdec'), st.integers(0, 9)), max_size=60))
def test_a_slot_that_anything_uses_is_never_lent(actions):
    """Any order of lending, receiving, dropping a batch, an event passing and workers ending."""
    made, lent, held, events = ring.Ring(), [], [], []
    made.slot_bytes = 100
    for action, n in actions:
        if action == 'l':
            place = made.lend(n % 2 == 0, most=4)
            in_use = {entry[0] for entry in lent + held + events}
            assert place not in in_use and (place is None) == (len(in_use) == 4)
            lent += [(place, n % 2 == 0)] if place else []
        elif action == 'r' and lent:
            slot = made.receive(lent.pop(n % len(lent))[0], 100)
            held.append((slot.place, slot.view(100)[5:].numpy()))
            events.append((slot.place, SimpleNamespace(query=lambda: False)))
            slot.uploads.append(events[-1][1])
        elif action == 'd' and held:
            del held[n % len(held)]
        elif action == 'e' and events:
            events.pop(0)[1].query = lambda: True
        elif action == 'c':
            made.reclaim(n % 2 == 0)
            lent = [entry for entry in lent if entry[1] != (n % 2 == 0)]


@pytest.mark.gpu
@pytest.mark.parametrize('persistent', [False, True])
@pytest.mark.parametrize('slow', ['consumer', 'upload'])
def test_on_a_gpu_the_ring_is_pinned_and_batches_are_exact_whichever_stream_lags(slow, persistent):
    dataset, side = Images(60, side=700), prefetch.side_stream(CUDA).stream
    loader = loader_of(dataset, CUDA, num_workers=2, pin_memory=True, persistent_workers=persistent)
    expected = [sum(int(dataset.image(i + k).sum()) for k in (0, 1)) for i in range(0, 60, 2)]
    for _ in range(2):  # the second workers are forked from a process that has pinned the ring
        sums = []
        for batch in loader:
            with torch.cuda.stream(side if slow == 'upload' else torch.cuda.current_stream()):
                torch.cuda._sleep(30_000_000)
            sums.append(sources_of(batch).data.sum())
        assert torch.stack(sums).tolist() == expected
    slots = list(loader.ring.slots.values())
    assert slots and all(torch.from_numpy(slot.memory).is_pinned() for slot in slots)


@pytest.mark.gpu
def test_on_a_gpu_a_refused_registration_leaves_no_error_behind():
    memory = np.zeros(1 << 20, np.uint8)
    assert pinning.register(memory, CUDA, check=True) == ''
    assert 'cudaHostRegister' in pinning.register(memory, CUDA, check=True)  # it is pinned already
    assert torch.ones(3, device=CUDA).sum().item() == 3
    pinning.unregister(memory.ctypes.data)
