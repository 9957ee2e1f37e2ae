"""A user's own storage backend, and a dataset's own way with bad files."""

import functools

import mmcv
import numpy as np
import pytest
import torch
from mmengine import fileio
from mmengine.fileio import io as fileio_io
from mmengine.fileio.backends import registry_utils
from mmpretrain.datasets import PackInputs

from mmgpuaug.cache import CacheRoom
from mmgpuaug.files import LoadOptions

from ..loader.support import Files, file_loader, jpeg, model_input, sources_of
from ..support import our_loader, photo_paths, photos, stock, stock_samples

CROP = dict(type='RandomResizedCrop', scale=32)


@pytest.fixture
def register_backend():
    """mmengine's `register_backend`, for one test."""
    tables = registry_utils.backends, registry_utils.prefix_to_backends, fileio_io.backend_instances
    before = list(map(dict, tables))
    fileio_io.backend_instances.clear()
    yield fileio.register_backend
    for table, content in zip(tables, before, strict=True):
        table.clear()
        table.update(content)


def assert_as_stock(dataset, workers, **options):
    """Returns the paths of the batch's samples."""
    (batch,) = our_loader(dataset, workers=workers, **options)
    theirs = stock_samples(dataset, range(len(dataset)), batch.key)
    assert len(sources_of(batch)) == len(dataset), 'its pixels have waited'
    assert torch.equal(batch['inputs'], torch.stack([one['inputs'] for one in theirs]))
    paths = [one.img_path for one in batch['data_samples']]
    assert paths == [one['data_samples'].img_path for one in theirs]
    return paths


class Retrying(Files):
    """It draws another sample after an error of the kind `catches`."""

    catches = Exception

    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except self.catches:
            return self[np.random.randint(len(self))]


def with_a_damaged_huffman_table(image):
    content = bytearray(jpeg(image))
    counts = content.index(b'\xff\xc4') + 5
    content[counts : counts + 16] = b'\xff' * 16
    assert mmcv.imfrombytes(bytes(content)) is None
    return content


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize(
    'fault, catches',
    [('missing', OSError), ('missing', FileNotFoundError), ('table', Exception), ('table', AssertionError)],
)  # fmt: skip
def test_a_dataset_catches_the_error_that_stock_gives(data, tmp_path, fault, catches, workers):
    bad, good = tmp_path / 'bad.jpg', photo_paths(data, 3)
    if fault == 'table':
        bad.write_bytes(with_a_damaged_huffman_table(photos(data, 1)[0]))
    steps = [mmcv.LoadImageFromFile(), stock(CROP), PackInputs()]
    dataset = Retrying([good[0], bad, *good[1:], bad], steps)
    dataset.catches = catches
    assert set(assert_as_stock(dataset, workers)) == set(map(str, good))


class Flaky(fileio.LocalBackend):
    def get(self, path):
        if 'daisy' in str(path):
            raise RuntimeError('the server is busy')
        return super().get(path)


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('ignore_empty', [True, False])
def test_any_error_of_a_backend_may_be_ignored_or_caught(data, register_backend, ignore_empty, workers):  # fmt: skip
    register_backend('flaky', Flaky)
    load = mmcv.LoadImageFromFile(ignore_empty=ignore_empty, backend_args=dict(backend='flaky'))
    dataset = Retrying(photo_paths(data, 5), [load, stock(CROP), PackInputs()])
    dataset.catches, skipped = () if ignore_empty else RuntimeError, torch.zeros(1).share_memory_()
    paths = assert_as_stock(dataset, workers, load=LoadOptions(skipped=skipped))
    assert not any('daisy' in path for path in paths) and bool(skipped) == ignore_empty


class Redirecting(fileio.LocalBackend):
    """Whatever name it is given, it reads `target`."""

    target = None

    def get(self, path):
        return super().get(self.target)


def test_a_local_backend_that_is_registered_again_is_used(data, register_backend, monkeypatch):
    paths, room = photo_paths(data, 3), CacheRoom(1 << 20, 3)
    register_backend('local', Redirecting, force=True, prefixes='')
    steps = [dict(type='Resize', scale=32)]
    for target in paths[1:]:  # nor does the cache go by the times of the file that is named
        monkeypatch.setattr(Redirecting, 'target', target)
        loader = file_loader(paths[:1], steps, room)
        expected = loader.dataset[0]['inputs']
        assert loader.dataset[0]['data_samples'].ori_shape == mmcv.imfrombytes(target.read_bytes()).shape[:2]  # fmt: skip
        assert torch.equal(model_input(loader)[1]['inputs'][0], expected.float())


@pytest.mark.parametrize(
    'owner, name, change',
    [
        (mmcv, 'imfrombytes', lambda image: image[..., ::-1]),
        (fileio, 'get', lambda content: jpeg(mmcv.imfrombytes(content)[::-1])),
        (fileio.LocalBackend, 'get', lambda content: jpeg(mmcv.imfrombytes(content)[::-1])),
    ],
)
def test_a_replaced_function_of_the_load_step_is_called(data, monkeypatch, owner, name, change):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(function)(lambda *a, **k: change(function(*a, **k))))  # fmt: skip
    steps = [mmcv.LoadImageFromFile(), stock(CROP), PackInputs()]
    assert_as_stock(Files(photo_paths(data, 2), steps), workers=0)
