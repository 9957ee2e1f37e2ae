"""A hit in the image cache or the box cache is the file as it now is."""

import os
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from ..support import bright_crop, hook, log_of, photos
from .support import as_nfs, copies, listed_config, trained

RESIZE = dict(type='Resize', scale=32)


def before_the_second_epoch(edit):
    return hook(before_train_epoch=lambda runner: edit() if runner.epoch == 1 else None)


def times_of(path):
    return path.stat().st_mtime_ns, path.stat().st_ctime_ns


class Mapped:
    """Bitmaps that are open as memory maps. A page's second write leaves the file's times."""

    def __init__(self, data, folder, count=4):
        self.paths = [folder / f'{number}.bmp' for number in range(count)]
        for path, image in zip(self.paths, photos(data, count), strict=True):
            cv2.imwrite(str(path), cv2.resize(image, (96, 64)) // 4)
        self.maps = [np.memmap(path, np.uint8, 'r+', 54, (64, 96, 3)) for path in self.paths]
        for number, pixels in enumerate(self.maps):
            pixels += 1
            pixels[8:24, 8 + number : 32] = 255

    def edit(self, count):
        """Moves the bright patch of the first few."""
        for path, pixels in zip(self.paths[:count], self.maps, strict=False):
            before = times_of(path)
            pixels[...] = pixels[::-1, ::-1].copy()
            assert times_of(path) == before


@pytest.fixture
def files(data):
    """In memory, where no page is written back meanwhile, which would make the system notice."""
    with tempfile.TemporaryDirectory(dir='/dev/shm') as folder:
        yield Mapped(data, Path(folder))


@pytest.mark.parametrize(
    'steps, workers',
    [([RESIZE], 1), ([bright_crop(margin=4), RESIZE], 0)],
    ids=['the image cache', 'the box cache'],
)
def test_a_local_file_that_is_edited_through_a_memory_map_is_seen(data, tmp_path, monkeypatch, files, steps, workers):  # fmt: skip
    monkeypatch.setattr('mmgpuaug.files.backends._SETTLED_NS', 0)
    cfg = listed_config(data, tmp_path, files.paths, steps, workers)
    run = trained(cfg, before_the_second_epoch(lambda: files.edit(1)))
    fresh = run.as_they_are_now()
    assert torch.equal(run.images[4:], fresh)
    assert list(map(torch.equal, run.images[:4], fresh)) == [False, True, True, True]
    assert run.count('hits') == [0, 3]


@pytest.mark.parametrize('suffix, nfs', [('png', False), ('jpg', True)])
def test_a_file_that_is_replaced_or_edited_is_seen(data, tmp_path, monkeypatch, suffix, nfs):
    paths = [path.with_suffix(f'.{suffix}') for path in copies(data, tmp_path / 'files', 4)]
    for path in paths:
        cv2.imwrite(str(path), cv2.imread(str(path.with_suffix('.jpg'))))

    def edit():
        times = [path.stat() for path in paths[:2]]
        shutil.copyfile(paths[3], paths[0])
        if suffix == 'jpg':  # one byte of a quantisation table, so that the size stays
            content = bytearray(paths[1].read_bytes())
            content[content.index(b'\xff\xdb') + 5] += 3
            paths[1].write_bytes(content)
        for path, before in zip(paths, times, strict=False):
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    cfg = listed_config(data, tmp_path, paths, [RESIZE])
    with as_nfs(tmp_path, monkeypatch) if nfs else monkeypatch.context():
        run = trained(cfg, before_the_second_epoch(edit))
    fresh = run.as_they_are_now()
    assert torch.equal(run.images[4:], fresh) and 'has changed' not in log_of(run.runner)
    same = list(map(torch.equal, run.images[:4], fresh))
    assert same == [False, suffix == 'png', True, True]


def test_times_that_have_misled_once_are_not_believed_again(data, tmp_path, monkeypatch, files):
    folder = str(tmp_path / 'cache')
    cfg = listed_config(data, tmp_path, files.paths, [RESIZE], epochs=3, cache_dir=folder)
    with as_nfs(files.paths[0].parent, monkeypatch):
        run = trained(cfg, before_the_second_epoch(lambda: files.edit(4)))
        next_run = trained(cfg)
    fresh = run.as_they_are_now()
    assert torch.equal(run.images[4:], fresh.repeat(2, 1, 1, 1))
    assert log_of(run.runner).count('every file under /mnt/photos is read each time') == 1
    assert next_run.count('fetched') == next_run.count('hits') == [4, 4, 4]


def test_a_known_file_is_still_refused_for_its_size(data, tmp_path, monkeypatch):
    paths, options = copies(data, tmp_path / 'files', 4), dict(cache_dir=str(tmp_path / 'cache'))
    monkeypatch.setattr('mmgpuaug.files.reader.Reader._is_time_to_check', lambda _: False)
    with as_nfs(tmp_path, monkeypatch):
        trained(listed_config(data, tmp_path, paths, [RESIZE], epochs=1, **options))
        again = trained(listed_config(data, tmp_path, paths, [RESIZE], epochs=1, **options))
        assert again.count('fetched') == [0] and again.count('hits') == [4]
        with pytest.raises(ValueError, match='max_pixels is 1,000'):
            trained(listed_config(data, tmp_path, paths, [RESIZE], max_pixels=1000, **options))
