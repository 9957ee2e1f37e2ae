"""The shape of the package, and what importing it does."""

import ast
import pickle
import re

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer

import mmgpuaug

from .conftest import ROOT
from .support import python

# A room may import only from those after it.
ROOMS = [
    'cli',
    'bench',
    'demo',
    'pictures',
    'engine',
    'guards',
    'preprocessor',
    'transforms',
    'loading',
    'kernels',
    'structures',
    'registry',
    'compat',
    'log',
    'errors',
]


def imports_of(path):
    """Absolute names of what a file imports, wherever in it."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split('.') for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            base += node.module.split('.') if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def test_imports_point_downward():
    for path in (ROOT / 'mmgpuaug').rglob('*.py'):
        room = path.relative_to(ROOT / 'mmgpuaug').parts[0].removesuffix('.py')
        for first, *rest in imports_of(path) if not room.startswith('__') else ():
            if first == 'mmgpuaug' and rest[0] != '__version__':
                assert ROOMS.index(rest[0]) >= ROOMS.index(room), (path, rest)
            elif room in ('kernels', 'structures'):
                assert not first.startswith('mm'), (path, first)


def test_the_kernels_run_with_torch_and_triton_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(['mmengine', 'mmcv', 'mmpretrain', 'cv2', 'PIL', 'torchvision']))
import pytest
sys.exit(pytest.main(['-q', 'tests/structures', 'tests/kernels/test_primitives.py', '-k', 'plan or (hue and interpreter)']))
"""
    assert re.search(r'\d+ passed', python('-c', script).stdout)


def test_importing_changes_nothing_stock_and_needs_no_optional_package():
    script = """
import sys, torch, numpy as np
sys.modules.update(dict.fromkeys(['torchcodec', 'pynvml']))
import mmpretrain.datasets, mmpretrain.models, mmpretrain.evaluation
from mmengine import registry as root
from mmpretrain import registry as child
names = ('TRANSFORMS', 'MODELS', 'METRICS', 'HOOKS', 'DATASETS', 'RUNNERS')
registries = [getattr(module, name) for module in (root, child) for name in names]
before = [dict(one.module_dict) for one in registries]
torch.cuda._lazy_init = None
torch.serialization.add_safe_globals([np.ndarray])
import mmgpuaug
assert all(old.items() <= one.module_dict.items() for old, one in zip(before, registries))
assert torch.serialization.get_safe_globals().count(np.ndarray) == 1
assert 'mmgpuaug.kernels.triton' not in sys.modules
with root.DefaultScope.overwrite_default_scope('mmpretrain'):
    assert type(child.TRANSFORMS.build(dict(type='RandomFlip', prob=0.5))).__module__.startswith('mmcv')
    assert isinstance(child.TRANSFORMS.build(dict(type='mmgpuaug.RandomFlip', prob=0.5)), mmgpuaug.DeviceTransform)
from mmgpuaug.feed.upload import device_decoder
assert device_decoder() is None is device_decoder()
"""
    assert python('-c', script).stdout.count('needs torchcodec') == 1


def test_the_public_names():
    assert all(hasattr(mmgpuaug, name) for name in mmgpuaug.__all__)


def test_checkpoints_load_safely(tmp_path):
    class Attack:
        def __reduce__(self):
            return getattr, (HistoryBuffer, '__init__')

    mmgpuaug.compat.allow_mmengine_checkpoints()
    torch.save(dict(log=HistoryBuffer([1.0, 3.0], [1, 1]), best=np.float64(2)), tmp_path / 'a.pth')
    assert torch.load(tmp_path / 'a.pth', weights_only=True)['log'].mean() == 2
    torch.save(Attack(), tmp_path / 'b.pth')
    with pytest.raises((mmgpuaug.UsageError, pickle.UnpicklingError), match='not safe'):
        torch.load(tmp_path / 'b.pth', weights_only=True)


def test_every_case_from_the_field_has_a_test():
    source = ''.join(path.read_text() for path in (ROOT / 'tests').rglob('test_*.py'))
    assert set(map(int, re.findall(r'def test_case_(\d\d)_', source))) == set(range(1, 24))
