"""However a pass ends, it ends as torch's does, and leaves no process or shared memory."""

import contextlib
import gc
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from torchvision import transforms

import mmgpuaug

from ..support import photo_paths

STEPS = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()])


class Photos(torch.utils.data.Dataset):
    def __init__(self, data, fault=None):
        self.paths, self.fault = photo_paths(data, 12), fault

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index == 6 and self.fault and torch.utils.data.get_worker_info():
            self.fault()
        return STEPS(mmgpuaug.open_image(self.paths[index])), index


def held():
    """This process's children, and the shared memory that it has open or mapped."""
    found = {child.pid for child in psutil.Process().children() if child.status() != 'zombie'}
    maps = Path('/proc/self/maps').read_text().splitlines()
    found |= {line for line in maps if 'memfd:' in line or '/dev/shm/torch' in line}
    for link in Path('/proc/self/fd').iterdir():
        with contextlib.suppress(OSError):
            if 'memfd:' in (target := os.readlink(link)) or '/dev/shm/torch' in target:
                found.add((target, link.stat().st_ino))
    return found


@contextlib.contextmanager
def leaving_nothing():
    """With no help from the cycle collector, which may not come for a long time."""
    gc.collect()
    before = held()
    gc.disable()
    try:
        yield lambda: held() - before
        assert held() - before == set()
    finally:
        gc.enable()


def workers_in(things):
    return [one for one in things if isinstance(one, int)]


def indices(batches):
    return [index for _, batch in batches for index in batch.tolist()]


@pytest.mark.parametrize('persistent', [False, True])
def test_a_break(persistent, data):
    with leaving_nothing() as left:
        loader = mmgpuaug.DataLoader(Photos(data), 2, num_workers=2, persistent_workers=persistent)
        for _ in loader:
            assert len(workers_in(left())) == 2 < len(left())
            break
        assert len(workers_in(left())) == 2 * persistent
        assert indices(loader) == list(range(12))
        del loader, _


def test_close_frees_all_and_a_pass_starts_anew(data):
    loader = mmgpuaug.DataLoader(Photos(data), 2, num_workers=1, persistent_workers=True)
    first = indices(loader)
    with leaving_nothing():
        loader.close()
        assert not (loader.ring.slots or loader.cache.cache)
        assert indices(loader) == first
        loader.close()


def fail():
    raise KeyError('no such label')


def test_a_workers_error_comes_in_its_turn_and_the_pass_goes_on(data):
    with leaving_nothing() as left:
        loader = mmgpuaug.DataLoader(Photos(data, fail), 2, num_workers=2)
        batches = iter(loader)
        assert indices([next(batches) for _ in range(3)]) == list(range(6))
        with pytest.raises(KeyError, match='no such label'):
            next(batches)
        assert indices(batches) == [8, 9, 10, 11] and not workers_in(left())
        del loader, batches
        gc.collect()  # torch's own error holds its iterator in a cycle


def test_a_killed_worker(data):
    dataset = Photos(data, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with (
        leaving_nothing(),
        pytest.raises(RuntimeError, match=r'DataLoader worker .* (killed|exited unexpectedly)'),
    ):
        list(mmgpuaug.DataLoader(dataset, 2, num_workers=2))


@pytest.mark.parametrize('options', [{}, dict(num_workers=1), dict(num_workers=1, persistent_workers=True)])  # fmt: skip
def test_two_iterators_at_once(options, data):
    expected = list(torch.utils.data.DataLoader(Photos(data), 2))
    with leaving_nothing():
        loader = mmgpuaug.DataLoader(Photos(data), 2, **options)
        first = iter(loader)
        ahead = [next(first)]
        pairs = list(zip(first, loader, strict=False))
        torch.testing.assert_close([*ahead, *(one for one, _ in pairs)], expected)
        torch.testing.assert_close([other for _, other in pairs], expected[:-1])
        del loader, first, ahead, pairs
