"""The shape of the package, and what importing it does."""

import ast
import doctest
import importlib
import inspect
import pickle
import pkgutil
import re
import shutil
import typing
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer

import mmgpuaug
from mmgpuaug.compat import openmmlab

from .conftest import ROOT
from .support import python


@pytest.mark.processes
def test_the_kernels_run_with_torch_and_triton_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(['mmengine', 'mmcv', 'mmpretrain', 'cv2', 'PIL', 'torchvision']))
import pytest
sys.exit(pytest.main(['-q', 'tests/plan', 'tests/kernels/test_primitives.py', '-k', 'plan or (hue and interpreter)']))
"""
    assert re.search(r'\d+ passed', python('-c', script).stdout)


@pytest.mark.processes
def test_importing_changes_nothing_stock_and_needs_no_optional_package():
    script = """
import sys, torch, numpy as np
sys.modules.update(dict.fromkeys(['nvidia.nvimgcodec', 'pynvml']))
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
    assert type(child.TRANSFORMS.build(dict(type='mmgpuaug.RandomFlip', prob=0.5))).__module__.startswith('mmgpuaug')
from mmgpuaug.files import nvcodec
print(nvcodec.library(), nvcodec.window_decoder())
"""
    assert python('-c', script).stdout.split() == ['None', 'None']


def test_checkpoints_load_safely(tmp_path):
    class Attack:
        def __reduce__(self):
            return getattr, (HistoryBuffer, '__init__')

    openmmlab.allow_mmengine_checkpoints()
    torch.save(dict(log=HistoryBuffer([1.0, 3.0], [1, 1]), best=np.float64(2)), tmp_path / 'a.pth')
    assert torch.load(tmp_path / 'a.pth', weights_only=True)['log'].mean() == 2
    torch.save(Attack(), tmp_path / 'b.pth')
    with pytest.raises((mmgpuaug.UsageError, pickle.UnpicklingError), match='not safe'):
        torch.load(tmp_path / 'b.pth', weights_only=True)


OPTIONAL = re.compile(r'mmgpuaug.zoos.(seg|det)')  # they need their libraries
MAY_PRY = re.compile(r'mmgpuaug.(compat|zoos)')


def modules():
    found = pkgutil.walk_packages(mmgpuaug.__path__, 'mmgpuaug.')
    return [one.name for one in found if not ('__main__' in one.name or OPTIONAL.match(one.name))]


def test_the_examples_in_the_docstrings():
    tried = 0
    for name in modules():
        with mock.patch.object(mmgpuaug.registry, 'print_log'):
            failed, attempted = doctest.testmod(importlib.import_module(name))
        assert not failed, name
        tried += attempted
    assert tried > 35


def test_all_that_a_plans_methods_take_is_public():
    shown = re.findall(r'`(\w+)', (ROOT / 'docs/transforms.md').read_text())
    methods = [one for name, one in vars(mmgpuaug.Plan).items() if inspect.isfunction(one) and name in shown]  # fmt: skip
    hints = [hint for one in methods for name, hint in typing.get_type_hints(one).items() if name != 'return']  # fmt: skip
    ours = {hint for hint in hints if getattr(hint, '__module__', '').startswith('mmgpuaug')}
    assert len(ours) >= 3 and ours <= {getattr(mmgpuaug, name) for name in mmgpuaug.__all__}


def test_only_compat_and_the_adapters_use_private_names_of_other_packages():
    files = [path for path in (ROOT / 'mmgpuaug').rglob('*.py') if not MAY_PRY.search(str(path))]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}  # fmt: skip
    own |= {a.attr for a in attributes if isinstance(a.ctx, ast.Store) and ast.unparse(a.value) == 'self'}  # fmt: skip
    private = re.compile(r'_(?!replace|fields|asdict)[a-z]\w*[^_]')
    found = {node.attr for node in attributes if private.fullmatch(node.attr)} - own
    for module in (importlib.import_module(one) for one in modules() if not MAY_PRY.match(one)):
        for cls in (c for c in vars(module).values() if inspect.isclass(c) and c.__module__ == module.__name__):  # fmt: skip
            bases = [base for base in cls.__mro__ if base.__module__.startswith(('torch', 'mmcv', 'mmengine', 'mmpretrain'))]  # fmt: skip
            found |= {n for base in bases for n in vars(base).keys() & vars(cls).keys() if private.fullmatch(n)}  # fmt: skip
    assert found - {'_exit', '_abc_impl'} == set()


def test_the_loader_needs_nothing_of_openmmlab():
    script = """
import sys
sys.modules.update(dict.fromkeys(['mmengine', 'mmcv', 'mmpretrain']))
import numpy as np, mmgpuaug.loader
from mmgpuaug.lazy import LazyImage
print(LazyImage.of(np.arange(4, dtype='u1').reshape(2, 2)).flipped(False, True).array().tolist())
"""
    assert python('-c', script).stdout.strip() == '[[1, 0], [3, 2]]'


def test_the_wheel_holds_the_package_and_no_peer(tmp_path):
    shutil.copytree(
        ROOT, tmp_path / 'source', ignore=shutil.ignore_patterns('.*', 'work_dirs', '__pycache__')
    )
    python('setup.py', '-q', 'build', '--build-lib', tmp_path / 'lib', cwd=tmp_path / 'source')
    assert [path.name for path in (tmp_path / 'lib').iterdir()] == ['mmgpuaug']
    shipped = {path.name: path.read_text() for path in (tmp_path / 'lib').rglob('*.py')}
    unwanted = re.compile(
        r'(?m)^ *(from|import) (nvidia\.dali|torchcodec|kornia|benchmarks|unittest)'
    )
    assert 'ring.py' in shipped and not [name for name in shipped if unwanted.search(shipped[name])]
