"""The store by itself, in memory and on disk."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import random
import signal
import socket
import stat
import threading
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import xxhash

from mmgpuaug.cache import Folder, disk, ranks, store, versions
from mmgpuaug.cache.disk import DiskCache
from mmgpuaug.cache.memory import Memory, MemoryCache

FORK = multiprocessing.get_context('fork')
MB = 10**6
NOISE = np.random.default_rng(0).integers(256, size=50_000, dtype=np.uint8)


def key(number):
    return xxhash.xxh3_128_digest(str(number).encode())


def picture(number):
    height, channels = 60 + number % 7, 1 + 2 * (number % 2)
    return NOISE[number : number + height * 60 * channels].reshape(height, 60, channels)


def in_memory(limit):
    return MemoryCache(Memory.create(limit), limit)


def on_disk(path, limit=100 * MB):
    """As a new run opens it."""
    return DiskCache(Folder(path), limit, time.time_ns(), in_memory(MB))


def epoch(cache, numbers):
    """Use it as a worker does. Returns the hits, each of which must be the right picture."""
    hits = []
    for number in numbers:
        found = cache.get(key(number))
        if found is None:
            cache.put(key(number), picture(number))
        else:
            assert np.array_equal(found, picture(number))
            hits.append(number)
    return hits


def shuffled(numbers):
    return random.sample(numbers, len(numbers))


@pytest.fixture(params=['memory', 'disk'])
def new_cache(request, tmp_path):
    return in_memory if request.param == 'memory' else lambda limit: on_disk(tmp_path, limit)


def test_it_behaves_as_a_dict_of_arrays(new_cache):
    cache, expected, rng = new_cache(100 * MB), {}, np.random.default_rng(0)
    for _ in range(1500):
        shape = rng.integers(0, 6, size=rng.integers(1, 4))
        dtype = rng.choice(['uint8', 'uint16', 'int32', 'int64', 'float32', 'bool'])
        name, array = key(rng.integers(700)), rng.integers(99, size=shape).astype(dtype).T
        expected[name] = array
        cache.put(name, array)
    for name, array in expected.items():
        found = cache.get(name)
        assert name in cache and found.dtype == array.dtype and np.array_equal(found, array)
    assert key(-1) not in cache and cache.get(key(-1)) is None
    for unfit in (np.array([{}]), np.zeros(2, '>u2'), np.zeros((1, 1, 1, 1))):
        cache.put(key(-1), unfit)
        assert key(-1) not in cache


def test_a_full_cache_takes_notes_for_a_while_and_never_keeps_a_replaced_value(new_cache):
    cache = new_cache(MB)
    cache.put_bytes(key('note'), b'old')
    epoch(cache, range(200))
    assert not cache.has_room(picture(1).nbytes) and 0.95 * MB < cache.used <= MB
    used = cache.used
    cache.put_bytes(key('note'), b'old')
    assert cache.used == used
    cache.put_bytes(key('note'), b'new')
    assert cache.get_bytes(key('note')) == b'new'
    cache.put_bytes(key('note'), bytes(50_000))
    assert cache.get_bytes(key('note')) is None


@pytest.mark.parametrize('limit', [MB, 100 * MB])
def test_processes_and_threads_that_fill_it_at_once_never_mix_two_images(new_cache, limit):
    cache = new_cache(limit)

    def fill(first):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda start: epoch(cache, range(start, 300, 2)), (first, first + 1)))

    writers = [FORK.Process(target=fill, args=[first]) for first in (0, 0, 150)]
    [writer.start() for writer in writers]
    [writer.join() for writer in writers]
    assert [writer.exitcode for writer in writers] == [0, 0, 0] and cache.used <= limit
    found = [number for number in range(300) if key(number) in cache]
    assert epoch(cache, found) == found
    assert len(found) == 300 if limit > MB else 40 < len(found) < 300


def test_writers_that_are_killed_at_random_moments_leave_no_wrong_entry(new_cache):
    cache, hits = new_cache(100 * MB), 0

    def write(first):
        epoch(cache, range(first, first + 1000))
        time.sleep(60)  # on a busy machine the kill may come this late

    for first in range(0, 12_000, 1000):
        writer = FORK.Process(target=write, args=[first])
        writer.start()
        while key(first) not in cache and writer.is_alive():
            time.sleep(0.001)
        time.sleep(random.random() / 300)
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        hits += len(epoch(cache, range(first, first + 40)))
        assert len(epoch(cache, range(first, first + 40))) == 40, 'it still takes entries'
    assert hits > 12


def test_a_suspended_holder_of_the_lock_stops_only_the_writing(new_cache, monkeypatch):
    cache, holds = new_cache(MB), FORK.Event()
    monkeypatch.setattr(store, '_LOCK_SECONDS', 0.02)
    epoch(cache, [1])

    def hold():
        with cache._locked():
            holds.set()
            time.sleep(60)

    holder = FORK.Process(target=hold)
    holder.start()
    assert holds.wait(30)
    try:
        assert epoch(cache, [1, 2, 2]) == [1] and not cache.has_room(1)
    finally:
        holder.kill()
        holder.join()


def test_neither_opening_it_nor_a_process_grows_with_its_entries(tmp_path):
    def peak_of_opening_and_reading(count):
        writer = on_disk(tmp_path / str(count))
        for number in range(count):
            writer.put_bytes(key(number), key(-number))
        tracemalloc.start()
        with mock.patch.object(os, 'pread', wraps=os.pread) as read:
            reader = on_disk(tmp_path / str(count))
        assert sum(call.args[1] for call in read.call_args_list) < 100
        tracemalloc.clear_traces()
        assert all(reader.get_bytes(key(number)) == key(-number) for number in range(count))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_of_opening_and_reading(2000) < peak_of_opening_and_reading(50) + 5000


def test_only_a_worker_gets_it_by_pickle(new_cache):
    cache = new_cache(MB)
    assert pickle.loads(pickle.dumps(cache)) is None and copy.deepcopy(cache) is cache


@pytest.mark.parametrize('name', ['records', 'index'])
@pytest.mark.parametrize('harm', ['bytes', 'start', 'zeros', 'all', 'cut', 'deleted', 'foreign'])
def test_damage_is_a_miss_and_heals(tmp_path, name, harm):
    numbers, path = range(150), Folder(tmp_path).path / name
    running = on_disk(tmp_path)
    epoch(running, numbers)
    size = path.stat().st_size
    with path.open('r+b') as file:
        if harm == 'cut':
            file.truncate(size // 3)
        elif harm == 'deleted':
            path.unlink()
        elif harm == 'foreign':
            epoch(on_disk(tmp_path / 'other'), range(1000, 1150))
            file.write((Folder(tmp_path / 'other').path / name).read_bytes())
        elif harm == 'bytes':
            for _ in range(200):
                os.pwrite(file.fileno(), random.randbytes(3), random.randrange(size - 3))
        else:
            length = size if harm == 'all' else size // 2
            file.write(bytes(length) if harm == 'zeros' else random.randbytes(length))
    later = on_disk(tmp_path)
    assert len(epoch(later, numbers)) < 150
    assert len(epoch(later, numbers)) == 150 == len(epoch(running, numbers))


def test_a_record_that_is_right_for_another_key_is_a_miss(tmp_path):
    cache, path = on_disk(tmp_path), Folder(tmp_path).path / 'records'
    epoch(cache, [0])
    size = path.stat().st_size
    epoch(cache, [14])  # of the same shape
    content = path.read_bytes()
    length = len(content) - size
    path.write_bytes(content[: size - length] + content[size:] + content[size - length : size])
    assert epoch(cache, [0, 14]) == []


@pytest.mark.parametrize('name', ['records', 'index'])
def test_a_write_that_the_disk_cuts_short_only_ends_the_writing(tmp_path, monkeypatch, name):
    cache, write, write_parts = on_disk(tmp_path), os.pwrite, os.pwritev
    epoch(cache, range(40))
    if name == 'index':
        monkeypatch.setattr(os, 'pwrite', lambda file, data, at: write(file, data[:500], at))
    else:
        monkeypatch.setattr(os, 'pwritev', lambda file, data, at: write_parts(file, data[:1], at))
    epoch(cache, range(40, 100))
    assert 'No space' in cache.problem and not cache.has_room(1)
    assert 40 <= len(epoch(cache, range(100))) <= 64


def test_other_versions_of_the_pixel_code_find_nothing(tmp_path, monkeypatch):
    epoch(on_disk(tmp_path), [1])
    assert epoch(on_disk(tmp_path), [1]) == [1]
    real, read = versions.metadata.version, versions.Path.read_bytes
    changes = [
        (versions.cv2, 'getBuildInformation', lambda: 'another'),
        (versions.metadata, 'version', lambda name: '0' if name == 'simplejpeg' else real(name)),
        (versions.Path, 'read_bytes', lambda path: read(path) * (1 + (path.name == 'geometry.py'))),
    ]
    monkeypatch.setattr(disk, 'pixel_versions', versions.pixel_versions.__wrapped__)
    for change in changes:
        with mock.patch.object(*change):
            assert epoch(on_disk(tmp_path), [1]) == []


def test_a_full_folder_gives_way_to_a_new_set_and_drops_the_longest_unused_first(tmp_path):
    old, recent, new = range(120), range(1000, 1120), range(2000, 2080)
    for numbers in (recent, old, recent):
        epoch(on_disk(tmp_path, 2 * MB), numbers)
    cache = on_disk(tmp_path, 2 * MB)
    epoch(cache, new)
    assert len(epoch(cache, new)) == len(new) and Folder(tmp_path).held <= 2 * MB
    assert sum(key(n) in cache for n in recent) > 110 > 60 > sum(key(n) in cache for n in old)


def test_a_set_that_is_too_large_does_not_push_out_its_own_entries(tmp_path):
    numbers = range(500)
    for _ in range(2):
        cache = on_disk(tmp_path, MB)
        first, *later = [set(epoch(cache, shuffled(numbers))) for _ in range(3)]
        assert later[0] == later[1] and len(later[0]) > 100 and Folder(tmp_path).held <= MB
    assert len(first) > 30, 'the second run finds some of them before it overwrites them'


def test_two_runs_in_too_small_a_folder_do_not_keep_evicting_each_other(tmp_path):
    sets, first = (range(200), range(1000, 1200)), on_disk(tmp_path, MB)
    epoch(first, sets[0])
    runs = first, on_disk(tmp_path, MB)

    def side_by_side():
        pairs = zip(*map(shuffled, sets), strict=True)
        return {n for pair in pairs for run, one in zip(runs, pair, strict=True) for n in epoch(run, [one])}  # fmt: skip

    side_by_side()
    assert len(hits := side_by_side()) > 90 and hits == side_by_side()


def test_the_folder_is_private_and_we_delete_only_what_we_wrote(tmp_path):
    folder = Folder(tmp_path / 'new' / 'cache')
    running = on_disk(folder.cache_dir)
    epoch(running, [1])
    ours = [folder.cache_dir, folder.path, *folder.path.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in ours] == [0o700] * 2 + [0o600] * 2
    theirs = [folder.cache_dir / 'records', folder.path / 'notes.txt']
    [path.write_text('mine') for path in theirs]
    folder.clear()
    assert sorted(path for path in folder.cache_dir.rglob('*') if path.is_file()) == sorted(theirs)
    assert epoch(running, [1]) == [1] and epoch(on_disk(folder.cache_dir), [1]) == []
    theirs[1].unlink()
    folder.clear()
    folder.clear()
    assert list(folder.cache_dir.iterdir()) == theirs[:1]


@pytest.mark.parametrize('fault', ['open to others', 'linked folder', 'linked file', 'pipe'])
def test_a_folder_that_is_not_as_we_made_it_is_refused_and_left_alone(tmp_path, fault):
    folder, precious = Folder(tmp_path), tmp_path / 'elsewhere' / 'records'
    precious.parent.mkdir(mode=0o700)
    precious.write_text('mine')
    if fault == 'linked folder':
        folder.path.symlink_to(precious.parent)
    else:
        folder.path.mkdir(mode=0o700)
    if fault == 'open to others':
        folder.path.chmod(0o777)
    elif fault == 'linked file':
        (folder.path / 'records').symlink_to(precious)
    elif fault == 'pipe':
        os.mkfifo(folder.path / 'records')
    with pytest.raises(OSError):
        on_disk(tmp_path)
    with contextlib.suppress(OSError):
        folder.clear()
    assert precious.read_text() == 'mine'


def test_ranks_meet_by_name_and_the_name_ends_with_its_memory():
    name, before = uuid.uuid4().hex, set(threading.enumerate())
    first, second, other = (MemoryCache(ranks._meet(n, MB), MB) for n in (name, name, name + '2'))  # fmt: skip
    epoch(first, [1])
    assert epoch(second, [1]) == [1] and epoch(other, [1]) == []
    worker = FORK.Process(target=time.sleep, args=[60])
    worker.start()
    try:
        del first, second, other
        [thread.join(10) for thread in set(threading.enumerate()) - before]
        assert set(threading.enumerate()) <= before
        with mock.patch.object(ranks.log, 'warn_once') as warn:
            assert epoch(MemoryCache(ranks._meet(name, MB), MB), [1]) == []
        assert not warn.called
    finally:
        worker.kill()
        worker.join()


@pytest.mark.parametrize('stranger', ['asks', 'offers'])
def test_no_memory_passes_between_two_users(monkeypatch, stranger):
    name, real = uuid.uuid4().hex, socket.socket.getsockopt
    first = MemoryCache(ranks._meet(name, MB), MB)
    epoch(first, [1])

    def credentials(self, *arguments):
        sees_the_stranger = (threading.current_thread() is threading.main_thread()) == (stranger == 'offers')  # fmt: skip
        return ranks._PEER.pack(1, os.geteuid() + 1, 0) if sees_the_stranger else real(self, *arguments)  # fmt: skip

    monkeypatch.setattr(socket.socket, 'getsockopt', credentials)
    monkeypatch.setattr(ranks, '_TRIES', 2)
    with mock.patch.object(ranks.log, 'warn_once') as warn:
        assert epoch(MemoryCache(ranks._meet(name, MB), MB), [1]) == []
    assert 'keeps its own' in warn.call_args.args[0]
