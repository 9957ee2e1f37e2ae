"""Files on a server or a network file system: read several at once, and only once."""

import shutil
import threading
from collections import Counter
from unittest import mock
from urllib.error import HTTPError

import mmcv
import pytest
import torch
from mmengine import fileio
from mmengine.dataset import RepeatDataset
from mmpretrain.datasets import PackInputs

from mmgpuaug.files import BadFileError, LoadOptions, reader

from ..loader.support import Files
from ..support import hook, our_loader, stock, stock_samples
from .support import as_nfs, cached, copies, listed_config, serving, trained
from .test_backends import CROP, Retrying, assert_as_stock, register_backend  # noqa: F401

COUNT = 16
FITS, FITS_ONLY_FILES = '100MB', '2500KB'


@pytest.fixture
def paths(data, tmp_path):
    return copies(data, tmp_path / 'files', COUNT)


@pytest.fixture
def server(paths):
    with serving(paths[0].parent) as started:
        yield started


@pytest.fixture(scope='module')
def from_local_files(data, tmp_path_factory):
    """The images of two epochs."""
    folder = tmp_path_factory.mktemp('local')
    local = copies(data, folder / 'files', COUNT)
    return trained(listed_config(data, folder, local, cache=False)).images


def in_each_epoch(server):
    """The server's requests by epoch, less the guards', and the hook that notes them."""
    epochs = []

    def note(runner):
        epochs.append(Counter(server.requests))
        server.requests.clear()

    return epochs, hook(after_train_epoch=note)


@pytest.mark.parametrize('cache, workers', [(FITS, 2), (FITS_ONLY_FILES, 0), ('auto', 0)])
def test_a_servers_files_are_fetched_once_if_a_size_is_given(data, tmp_path, paths, server, from_local_files, cache, workers):  # fmt: skip
    requests, noting = in_each_epoch(server)
    run = trained(listed_config(data, tmp_path, server.urls(paths), None, workers, cache=cache), noting)  # fmt: skip
    assert torch.equal(run.images, from_local_files)
    again = Counter(path.name for path in paths if cache == 'auto')
    assert requests[1:] == [again] and server.most_at_once > 2
    assert run.count('fetched') == [COUNT, len(again)]
    assert run.count('hits') == [0, COUNT] and run.count('images') == [COUNT] * 2


def test_a_cache_that_holds_a_few_of_the_files_changes_nothing(data, tmp_path, paths, server, from_local_files):  # fmt: skip
    run = trained(listed_config(data, tmp_path, server.urls(paths), cache='500KB'))
    hits = run.count('hits')[-1]
    assert torch.equal(run.images, from_local_files)
    assert 0 < hits < COUNT and run.count('fetched')[-1] == COUNT - hits


def test_another_run_fetches_a_servers_files_again_and_decodes_only_the_changed(data, tmp_path, paths, server):  # fmt: skip
    steps = [dict(type='Resize', scale=32)]
    cfg = listed_config(data, tmp_path, server.urls(paths), steps, cache_dir=str(tmp_path / 'cache'))  # fmt: skip
    first = trained(cfg)
    shutil.copyfile(paths[1], paths[0])
    paths[0].write_bytes(paths[0].read_bytes() + b'edited')
    second = trained(cfg)
    assert torch.equal(second.images[:COUNT], first.images[[1, *range(1, COUNT)]])
    assert second.count('fetched') == [COUNT, 0] and second.count('hits') == [COUNT - 1, COUNT]


def test_known_files_whose_pixels_are_not_kept_are_read_together_again(paths, server):
    """A step now reads the images whole, and the cache has them resized. Two files have changed."""
    steps = [mmcv.LoadImageFromFile(ignore_empty=True), mmcv.Resize(32), PackInputs()]
    dataset, load = Files(server.urls(paths), steps), LoadOptions(skipped=torch.zeros(1))
    loader = cached(our_loader(dataset, load=load))
    next(iter(loader))
    dataset.pipeline.transforms.insert(1, lambda results: {**results, 'img': ~results['img']})
    shutil.copyfile(paths[2], paths[1])
    paths[-1].unlink()
    server.most_at_once = 0
    (batch,) = loader
    assert server.most_at_once > 2 and load.skipped == 1
    theirs = stock_samples(dataset, range(COUNT), batch.key)
    assert torch.equal(batch['inputs'], torch.stack([one['inputs'] for one in theirs]))


@pytest.mark.parametrize('cache', ['auto', FITS_ONLY_FILES])
def test_a_network_file_systems_files_are_read_once_but_for_a_sample(data, tmp_path, paths, monkeypatch, from_local_files, cache):  # fmt: skip
    with as_nfs(tmp_path, monkeypatch):
        run = trained(listed_config(data, tmp_path, paths, cache=cache))
    assert torch.equal(run.images, from_local_files)
    assert run.count('fetched') == [COUNT, 2], 'one in each of the first two batches'
    assert run.count('hits')[1] >= COUNT - 2


def test_a_damaged_answer_is_not_kept(data, tmp_path, paths, server):
    def damage(runner, batch):
        if runner.iter == 0:
            server.faults[paths[-1].name] = [(200, b'<html>Please try later</html>')]

    options = dict(cache=FITS_ONLY_FILES, on_bad_file='skip')
    run = trained(listed_config(data, tmp_path, server.urls(paths), **options), hook(before_train_iter=damage))  # fmt: skip
    last = [run.samples(True)[row].img_path for row in (COUNT - 1, -1)]
    assert last[0] != last[1] == server.urls(paths)[-1]


def dataset_of(paths, *first, kind=Files, **load):
    return kind(paths, [*first, mmcv.LoadImageFromFile(**load), stock(CROP), PackInputs()])


def test_an_error_comes_from_its_own_sample(paths, server):
    urls = server.urls(paths[:6])
    paths[2].unlink()
    with pytest.raises(BadFileError, match=f'{urls[2]}: HTTP Error 404'):
        next(iter(our_loader(dataset_of(urls), workers=1)))
    assert server.most_at_once > 2

    load = LoadOptions(skipped=torch.zeros(1).share_memory_())
    found = assert_as_stock(dataset_of(urls, ignore_empty=True), 0, load=load)
    assert [a == b for a, b in zip(found, urls, strict=True)] == [row != 2 for row in range(6)]

    retrying = dataset_of(urls, kind=Retrying)
    retrying.catches = HTTPError
    assert assert_as_stock(retrying, 0) == found


def test_a_server_that_refuses_many_requests_at_once_fails_no_batch(paths, server):
    answer = server.answer
    server.answer = lambda name: (503, b'') if server.at_once else answer(name)
    assert assert_as_stock(dataset_of(server.urls(paths)), 0) == server.urls(paths)


def test_with_no_threads_to_be_had_the_files_are_read_one_by_one(paths, server, monkeypatch):
    pool = mock.Mock(**{'map.side_effect': RuntimeError("can't start new thread")})
    monkeypatch.setattr(reader, '_threads', lambda *_: pool)
    assert assert_as_stock(dataset_of(server.urls(paths[:3])), 0) and pool.map.called


def test_an_image_that_a_batch_has_twice_is_fetched_once(paths, server):
    (batch,) = our_loader(RepeatDataset(dataset_of(server.urls(paths[:4])), 3))
    assert len(batch['inputs']) == 12 and list(server.requests.values()) == [1] * 4


def to_the_next_file(results):
    folder, _, name = results['img_path'].rpartition('/')
    return {**results, 'img_path': f'{folder}/{int(name.removesuffix(".jpg")) + 1}.jpg'}


class Choosing(Files):
    def get_data_info(self, index):
        return to_the_next_file(super().get_data_info(index))


@pytest.mark.parametrize('first, kind', [([to_the_next_file], Files), ([], Choosing)])
def test_nothing_is_read_ahead_of_a_users_code(paths, server, first, kind):
    loader = our_loader(dataset_of(server.urls(paths[:4]), *first, kind=kind))
    next(iter(loader))
    assert server.requests == Counter(path.name for path in paths[1:5]) and server.most_at_once == 1


@pytest.mark.parametrize('thread_safe', [False, True])
def test_threads_call_a_users_backend_only_if_it_says_that_they_may(paths, register_backend, thread_safe):  # fmt: skip  # noqa: F811
    callers = []

    class Bucket(fileio.BaseStorageBackend):
        def get(self, url):
            callers.append(threading.current_thread())
            return (paths[0].parent / url.removeprefix('bucket://')).read_bytes()

        get_text = None

    if thread_safe:
        Bucket.thread_safe = True
    register_backend('bucket', Bucket, prefixes='bucket')
    next(iter(our_loader(dataset_of([f'bucket://{path.name}' for path in paths[:4]]))))
    assert [one is threading.current_thread() for one in callers] == [not thread_safe] * 4
