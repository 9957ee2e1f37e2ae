"""Runs and commands with a cache_dir."""

import errno
import multiprocessing
import os
import re
import resource
import shutil
import stat
from unittest import mock

import mmcv
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from mmgpuaug import DataLoader, UsageError, open_image
from mmgpuaug.cache import Folder, disk
from mmgpuaug.cache import folder as folders
from mmgpuaug.cli import main
from mmgpuaug.engine.options import Options

from ..engine.test_several_loaders import day_and_night
from ..files.support import copies, listed_config, serving, trained
from ..support import (
    NO_VALIDATION,
    Watch,
    bright_crop,
    build,
    flower_config,
    hook,
    log_of,
    photo_paths,
    photos,
)

TRAIN, VAL = 8, 2


@pytest.fixture
def config(data, tmp_path):
    """Makes the config of one epoch, on copies of some flowers."""
    for number, path in enumerate(photo_paths(data, TRAIN)):
        (tmp_path / 'files' / str(number % 2)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / 'files' / str(number % 2) / f'{number}.jpg')

    def make(edge=36, workers=0, **gpuaug):
        test = [dict(type='ResizeEdge', scale=edge), dict(type='CenterCrop', crop_size=32)]
        gpuaug = {'cache_dir': str(tmp_path / 'cache'), **gpuaug}
        cfg = flower_config(data, tmp_path / 'run', test=test, gpuaug=gpuaug)
        cfg.default_hooks = dict(checkpoint=None)
        cfg.train_dataloader.update(batch_size=4, num_workers=workers)
        for phase, indices in (('train', None), ('val', VAL), ('test', VAL)):
            dataset = cfg[f'{phase}_dataloader'].dataset
            dataset.update(data_root=str(tmp_path / 'files'), indices=indices)
        return cfg

    return make


def run(cfg, *hooks, phase='train'):
    """All that the model was given, each loader's hits, and the log."""
    watch = Watch()
    runner = build(cfg, watch, *hooks)
    getattr(runner, phase)()
    found = re.findall(r'image cache in \w+: (\d+)% of (\d+) images', log_of(runner))
    hits = [round(int(rate) * int(images) / 100) for rate, images in found]
    return torch.cat([inputs for _, inputs, _ in watch.batches]), hits, log_of(runner)


def test_later_runs_hit_and_get_the_same_batches_whatever_befalls_the_folder(
    data, config, tmp_path
):
    folder, expected = Folder(tmp_path / 'cache'), run(config(cache=False))[0]
    assert not folder.cache_dir.exists()

    def hits_of(cfg, *hooks):
        inputs, hits, _ = run(cfg, *hooks)
        assert torch.equal(inputs, expected)
        return hits

    assert hits_of(config(workers=2)) == [0, 0]
    assert hits_of(config()) == [TRAIN, VAL]
    assert run(config(), phase='test')[1] == [VAL]
    with (folder.path / 'records').open('r+b') as file:
        os.pwrite(file.fileno(), b'overwritten', folder.held // 2)
    assert hits_of(config()) == [TRAIN - 1, VAL]

    files = sorted((tmp_path / 'files').glob('*/*'))
    times = files[-1].stat()
    shutil.copy(photo_paths(data, 1, 'val')[0], files[-1])
    os.utime(files[-1], ns=(times.st_atime_ns, times.st_mtime_ns))
    before, expected = expected, run(config(edge=40, cache=False))[0]
    assert not torch.equal(before[:TRAIN], expected[:TRAIN])
    assert hits_of(config(edge=40)) == [TRAIN - 1, 0]


def test_a_small_folder_and_one_that_another_run_fills_give_the_same_batches(config, tmp_path):
    expected = run(config(cache=False))[0]
    for least in (0, 1):
        inputs, (train, val), _ = run(config(cache='1MB'))
        assert torch.equal(inputs, expected) and Folder(tmp_path / 'cache').held <= 10**6
        assert train < TRAIN and val == least * VAL

    def fill():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        inputs, hits, _ = run(config())
        assert torch.equal(inputs, expected) and hits == [TRAIN // 2, 0]

    def after_the_first_batch(runner, batch):
        if not runner.iter:
            other.start()
            other.join()

    Folder(tmp_path / 'cache').clear()
    other = multiprocessing.get_context('fork').Process(target=fill)
    inputs, hits, _ = run(config(), hook(after_train_iter=after_the_first_batch))
    assert torch.equal(inputs, expected) and hits == [TRAIN // 2, VAL] and other.exitcode == 0


def test_room_for_a_tenth_of_the_set_gives_the_same_batches_and_a_tenth_of_the_hits(data, tmp_path):
    for number, photo in enumerate(photos(data, 40, shrink=2)):
        mmcv.imwrite(photo[:80, :100], str(tmp_path / f'files/{number % 2}/{number}.jpg'))

    def two_epochs(**gpuaug):
        cfg = flower_config(data, tmp_path / 'run', gpuaug=gpuaug, **NO_VALIDATION)
        cfg.default_hooks, cfg.train_cfg.max_epochs = dict(checkpoint=None), 2
        cfg.train_dataloader.dataset.update(data_root=str(tmp_path / 'files'), indices=None)
        return run(cfg)

    expected = two_epochs(cache=False)[0]
    for cache_dir in (None, str(tmp_path / 'cache')):
        inputs, hits, _ = two_epochs(cache=f'{40 * 80 * 100 * 3 // 10_000}KB', cache_dir=cache_dir)
        assert torch.equal(inputs, expected) and hits[0] == 0 and 2 <= hits[1] <= 4


@pytest.mark.parametrize('in_memory', [True, False])
def test_a_limit_on_the_size_of_files_only_bounds_the_cache(config, in_memory):
    cfg, expected = config(**dict(cache_dir=None) if in_memory else {}), run(config(cache=False))[0]
    cfg.train_cfg.max_epochs = 2

    def limited():
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 10**6, 2 * 10**6))
        inputs, hits, log = run(cfg)
        assert torch.equal(inputs[: len(expected)], expected) and 0 < hits[2] < TRAIN
        assert log.count('File too large') == (not in_memory)

    child = multiprocessing.get_context('fork').Process(target=limited)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_folder_among_the_classes_is_refused_before_it_is_made(config, tmp_path, capsys):
    root = tmp_path / 'files'
    cfg = config(cache_dir=str(root))
    with pytest.raises(UsageError, match=r'gpuaug\.cache_dir .* each folder is a class'):
        run(cfg)
    cfg.dump(tmp_path / 'config.py')
    assert main(['cache', str(tmp_path / 'config.py')]) == 1
    assert 'each folder is a class' in capsys.readouterr().err
    plain = ImageFolder(root, ToTensor(), loader=open_image)
    with pytest.raises(UsageError, match='each folder is a class'):
        next(iter(DataLoader(plain, num_workers=0, cache_dir=root / 'cache')))
    assert sorted(os.listdir(root)) == ['0', '1']


@pytest.mark.parametrize('fault', ['no room', 'full', 'nearly full', 'read-only', 'a file'])
def test_a_folder_that_takes_nothing_is_one_warning(config, tmp_path, monkeypatch, fault):
    cfg, real_open = config(workers=2 * (fault == 'full')), os.open
    cfg.train_cfg.max_epochs = 2

    def read_only(path, flags, *arguments, **options):
        if path in ('records', 'index') and flags & os.O_RDWR:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *arguments, **options)

    if fault == 'full':
        full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        monkeypatch.setattr(os, 'pwritev', full)
    elif fault == 'no room':
        monkeypatch.setattr(folders, 'shutil', mock.Mock(disk_usage=lambda _: mock.Mock(free=0)))
    elif fault == 'nearly full':
        sizes = mock.Mock(f_bavail=10_000, f_blocks=10**6, f_frsize=4096)
        monkeypatch.setattr(disk.os, 'fstatvfs', lambda _: sizes)
    elif fault == 'read-only':
        run(config(), phase='val')
        monkeypatch.setattr(os, 'open', read_only)
    else:
        (tmp_path / 'cache').write_text('mine')
    _, hits, log = run(cfg)
    (warning,) = re.findall(r'gpuaug\.cache_dir .*', log)
    cause, expected = {
        'no room': ('room for only 0 KiB', []),
        'full': ('No space left', [0, 0, 0, 0]),
        'nearly full': ('nearly full', [0, 0, 0, 0]),
        'read-only': ('Read-only', [0, VAL, 0, VAL]),
        'a file': ('caches in memory', [0, 0, TRAIN, VAL]),
    }[fault]
    assert cause in warning and hits == expected


def test_the_command_fills_shows_and_clears(config, tmp_path, capsys):
    folder, path = Folder(tmp_path / 'cache'), str(tmp_path / 'config.py')
    config(workers=1).dump(path)

    def said(*arguments, code=0):
        assert main(['cache', path, *arguments]) == code
        return ''.join(capsys.readouterr())

    assert 'holds 0 KiB' in said('--show') and not folder.cache_dir.exists()
    assert 'train: its room is full' in said('--cfg-options', 'gpuaug.cache=1MB')
    assert 0 < folder.held <= 10**6
    assert 'val: all its images are there, 0 of them new' in said()
    assert run(config())[1] == [TRAIN, VAL]
    assert re.search(r'holds \d\.\d MiB, and this config lets it grow to', said('--show'))
    assert stat.S_IMODE(folder.path.stat().st_mode) == 0o700
    (folder.cache_dir / 'notes.txt').write_text('mine')
    assert re.search(r'Deleted \d\.\d MiB', said('--clear'))
    assert os.listdir(folder.cache_dir) == ['notes.txt']
    assert 'has no gpuaug.cache_dir' in said('--cfg-options', 'gpuaug.cache_dir=None', code=1)
    assert 'cache is False' in said('--cfg-options', 'gpuaug.cache=False', code=1)
    assert 'cannot be used' in said('--cfg-options', f'gpuaug.cache_dir={path}', code=1)


def test_the_command_fills_for_each_validation_loader(data, tmp_path):
    cfg = day_and_night(data, tmp_path / 'run', 'EachInTurn')
    cfg.gpuaug, cfg.train_cfg.max_epochs = dict(cache_dir=str(tmp_path / 'cache')), 1
    for loader in (cfg.train_dataloader, *cfg.val_dataloader.values()):
        loader.num_workers = 0
    cfg.dump(tmp_path / 'config.py')
    assert main(['cache', str(tmp_path / 'config.py')]) == 0
    hits = re.findall(r'image cache in ([\w.]+): (\d+%)', run(cfg)[2])
    assert hits == [('train', '100%'), ('val.day', '100%'), ('val.night', '100%')]


def test_the_command_fills_in_crops_and_their_boxes(config, tmp_path):
    cfg = config()
    cfg.train_dataloader.dataset.pipeline.insert(1, bright_crop(cache=str(tmp_path / 'boxes.npz')))
    cfg.dump(tmp_path / 'config.py')
    assert main(['cache', str(tmp_path / 'config.py')]) == 0
    held = Folder(tmp_path / 'cache').held
    # The first eight samples go to the network all the same, to check the file of boxes.
    loader = cfg.train_dataloader
    loader.dataset = dict(type='RepeatDataset', times=2, dataset=loader.dataset)
    loader.sampler.shuffle = False
    assert run(cfg)[1] == [TRAIN, VAL]
    assert Folder(tmp_path / 'cache').held == held and (tmp_path / 'boxes.npz').exists()


@pytest.mark.parametrize('cache', ['1MB', False])
def test_doctor_says_what_a_full_cache_needs_and_gains(config, tmp_path, capsys, cache):
    config(cache=cache, cache_dir=None).dump(tmp_path / 'config.py')
    main(['doctor', str(tmp_path / 'config.py')])
    said = capsys.readouterr().out
    need, hits = re.search(rf'train +{TRAIN} +([\d.]+) MiB .* (\d+)% .* times', said).groups()
    decoded = sum(mmcv.imread(str(path)).nbytes for path in (tmp_path / 'files').glob('*/*'))
    assert float(need) * 2**20 == pytest.approx(decoded, rel=0.05)
    assert int(hits) == pytest.approx(100 * bool(cache) * 1e6 / decoded, abs=3)
    assert ('holds only a part' in said) == bool(cache)


def test_the_option_takes_only_a_local_folder(tmp_path):
    assert Options(cache_dir=tmp_path).cache_folder() == tmp_path
    assert Options(cache_dir='~/cache').cache_folder().is_absolute()
    for wrong in (True, '', 's3://bucket/cache'):
        with pytest.raises(UsageError, match=r'gpuaug\.cache_dir=.*local disk'):
            Options(cache_dir=wrong)


@pytest.mark.usefixtures('nvimgcodec')
def test_where_the_device_decodes_it_keeps_the_bytes_of_distant_files_alone(data, tmp_path):
    paths, folder = copies(data, tmp_path / 'files', 4), Folder(tmp_path / 'cache')
    with serving(tmp_path / 'files', latency=0) as server:
        listed = [*server.urls(paths[:2]), *paths[2:]]
        options = dict(decode='device', cache_dir=str(folder.cache_dir))
        epochs = trained(listed_config(data, tmp_path, listed, **options))
    assert epochs.count('fetched') == [2, 0] and epochs.count('images') == [2, 2]
    assert 0 < folder.held - sum(path.stat().st_size for path in paths[:2]) < 40_000
