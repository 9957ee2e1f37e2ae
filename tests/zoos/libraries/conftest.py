"""These tests need mmseg, mmdet and a compiled mmcv. `make test-zoos` has them."""

import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

if find_spec('mmdet') is None or find_spec('mmseg') is None:
    if os.environ.get('MMGPUAUG_ZOOS'):
        raise ImportError('mmseg and mmdet are not installed')
    collect_ignore_glob = ['test_*.py']


@pytest.fixture(scope='session')
def collages(data, tmp_path_factory):
    from benchmarks.zoo_recipes import write_collages

    folder = tmp_path_factory.mktemp('collages')
    write_collages(data / 'flowers', folder, 8, (128, 96), polygons=4)
    return folder


@pytest.fixture
def panopticapi(monkeypatch):
    """Stands in for the one function that mmdet's load step needs of that package."""
    utils = SimpleNamespace(rgb2id=lambda image: image.astype(np.int32) @ (1, 1 << 8, 1 << 16))
    monkeypatch.setitem(sys.modules, 'panopticapi', SimpleNamespace(utils=utils))
