import multiprocessing
import os
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from mmgpuaug import UsageError
from mmgpuaug.networks import CropBySeg, box_cache
from mmgpuaug.networks.box_cache import BoxCache

from ..support import BrightNet
from .test_model_crops import scene

FORK = multiprocessing.get_context('fork')


def key(number):
    return number.to_bytes(16, 'little')  # ends in zero bytes, which must survive


def box(number):
    return np.array([number, 1, 2, 3], '<i4').tobytes()


def fill(path, numbers):
    cache = BoxCache(path)
    for number in numbers:
        cache.put(key(number), box(number))
    cache.save()


def holds(path, numbers):
    cache = BoxCache(path)
    return len(cache) == len(numbers) and all(cache.get(key(n)) == box(n) for n in numbers)


def test_format_1_still_opens():
    """The file was written by the first release. A later format must go on reading it."""
    assert holds(Path(__file__).with_name('boxes_format_1.npz'), range(3))


def test_ranks_that_write_at_once_lose_nothing(tmp_path):
    def write(rank):
        for number in range(rank, 60, 3):
            fill(tmp_path / 'b.npz', [number])

    ranks = [FORK.Process(target=write, args=[rank]) for rank in range(3)]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
    assert holds(tmp_path / 'b.npz', range(60))


def test_a_kill_during_a_write_loses_no_earlier_entry(tmp_path):
    path, writing = tmp_path / 'b.npz', FORK.Event()
    fill(path, range(5))

    def half_a_write(file, **_):
        file.write(b'PK\x03\x04 half')
        file.flush()
        writing.set()
        time.sleep(60)

    with mock.patch.object(np, 'savez', half_a_write):
        writer = FORK.Process(target=fill, args=[path, [9]])
        writer.start()
    assert writing.wait(30)
    os.kill(writer.pid, signal.SIGKILL)
    writer.join()
    assert holds(path, range(5))
    fill(path, [5])  # the dead writer's lock and draft are no obstacle
    assert holds(path, range(6)) and not list(tmp_path.glob('*.draft'))


@pytest.mark.parametrize(
    'damage', [lambda b: b[:-40], lambda b: b'', lambda b: b.replace(key(7), key(8))]
)
def test_a_damaged_file_is_set_aside_and_rebuilt(tmp_path, damage):
    path = tmp_path / 'b.npz'
    fill(path, [7])
    path.write_bytes(damaged := damage(path.read_bytes()))
    with mock.patch.object(box_cache.log, 'warn') as warn:
        fill(path, [1])
    assert warn.call_count == 1 and 'damaged' in warn.call_args[0][0]
    assert holds(path, [1]) and (tmp_path / 'b.npz.damaged').read_bytes() == damaged


def test_a_newer_format_is_left_alone(tmp_path):
    np.savez(tmp_path / 'b.npz', version=99)
    with pytest.raises(UsageError, match='format 99'):
        BoxCache(tmp_path / 'b.npz')


def test_the_cache_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(box_cache, 'MAX_ENTRIES', 3)
    fill(tmp_path / 'b.npz', range(9))
    assert holds(tmp_path / 'b.npz', range(3))


def test_a_file_serves_later_runs_and_is_never_stale(tmp_path):
    image = scene((60, 40, 120, 60))

    def network_runs(level=128, **options):
        torch.save(BrightNet(level).state_dict(), tmp_path / 'w.pth')
        options = dict(resize_shape=64, cache=str(tmp_path / 'b.npz')) | options
        crop = CropBySeg(dict(type='BrightNet'), tmp_path / 'w.pth', **options)
        crop(dict(img=image))
        crop.store.save()
        box_cache._caches.clear()
        return crop.counts['predicted']

    assert network_runs() and not network_runs() and not network_runs(margin=1, square=True)
    assert network_runs(level=100)
    changes = dict(
        threshold=0.6, keep='all', mean=1, std=2, to_rgb=False, resize_shape=32, backend='cv2'
    )
    assert all(network_runs(**{name: value}) for name, value in changes.items())
    assert not network_runs()


NETWORK = """
import torch
LEVEL = 128
def grey(images):
    return images.mean(dim=1)
class Base(torch.nn.Module):
    def logits(self, images):
        return grey(images) - LEVEL
class Net(Base):
    @torch.no_grad()
    def forward(self, images):
        return self.logits(images)
"""


@pytest.mark.parametrize(
    'old, new, same',
    [
        ('\n', '\r\n', True),
        ('128', '300', False),
        ('mean(dim=1)', 'mean(dim=1) * 0', False),
        ('- LEVEL', '- 2 * LEVEL', False),
        ('self.logits(images)', 'self.logits(images * 0)', False),
    ],
)
def test_an_edit_anywhere_in_the_networks_file_gives_new_boxes(tmp_path, old, new, same):
    counts = []
    for name, text in (('a.py', NETWORK), ('b.py', NETWORK.replace(old, new))):
        (tmp_path / name).write_bytes(text.encode())
        crop = CropBySeg(f'{tmp_path / name}:Net', resize_shape=64, cache=tmp_path / 'b.npz')
        crop(dict(img=scene((60, 40, 120, 60))))
        crop.store.save()
        counts.append((crop.counts['predicted'], crop.counts['empty']))
    assert counts == [(1, 0), (0, 0) if same else (1, 1)]
