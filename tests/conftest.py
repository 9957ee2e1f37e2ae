"""Fixtures that need torch and NumPy alone, so that tests/kernels and tests/plan run anywhere."""

import gc
import os
import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from . import shortcuts

if 'PYTEST_XDIST_WORKER' in os.environ:
    torch.set_num_threads(1)

os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'  # or its import asks the network for a newer release

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get('MMGPUAUG_DATA', ROOT.parent / 'shared' / 'data')).resolve()
os.environ['MMGPUAUG_DATA'] = str(DATA)  # for subprocesses in other folders


def missing(reason):
    """Skip, except in CI, where everything must be there."""
    (pytest.fail if os.environ.get('CI') else pytest.skip)(reason)


def pytest_configure(config):
    """Only `-m gpu` sees a card, so that no other test can depend on whether there is one."""
    if config.getoption('markexpr').split()[:1] != ['gpu']:
        os.environ['CUDA_VISIBLE_DEVICES'] = ''
        os.environ['TRITON_INTERPRET'] = '1'  # read when a kernel is defined
        if find_spec('triton'):
            shortcuts.interpret_quickly()
    if find_spec('mmengine'):
        shortcuts.leave_configs_unformatted()
        shortcuts.give_each_runner_its_own_second()
    shortcuts.seed_without_a_stack()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test-fast` leaves out Triton's interpreter, and most tests that build a Runner."""
    for item in items:
        trains = {'data', 'tmp_path'} <= set(getattr(item, 'fixturenames', ()))
        if 'interpreter' in item.name or (trains and item.path.name != 'test_runner.py'):
            item.add_marker(pytest.mark.slow)
    # The README's long test would otherwise run last, beside an idle core.
    items.sort(key=lambda item: item.path.name != 'test_docs.py')


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device, and `-m gpu`')


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def either_device(request):
    """Runs a test in both suites. A Runner takes the card where it can see one."""
    assert torch.cuda.is_available() == (request.param == 'cuda')
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    """Random weights and draws must not depend on which tests ran before."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope='module', autouse=True)
def quick_collections():
    """mmengine collects garbage for each dataset, which takes half a second over all the imports."""
    if find_spec('mmengine'):
        shortcuts.forget_earlier_runners()
    gc.collect()
    gc.freeze()


@pytest.fixture(scope='session', autouse=True)
def quick_starts():
    """For the interpreters that tests start. This process must still collect what a test drops."""
    paths = [str(ROOT / 'tests/startup'), os.environ.get('PYTHONPATH')]
    os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope='session')
def data():
    if not (DATA / 'flowers').is_dir():
        missing(f'no real images in {DATA}; set MMGPUAUG_DATA (see docs/development.md)')
    return DATA


@pytest.fixture(scope='session')
def nvimgcodec():
    from mmgpuaug.files import nvcodec

    if nvcodec.window_decoder() is None:
        missing('nvImageCodec is not installed, or does not work here')


@pytest.fixture(scope='module')
def jpeg_paths(data, tmp_path_factory):
    from .fake_codec import write_kinds

    return write_kinds(data, tmp_path_factory.mktemp('kinds'))


@pytest.fixture
def card():
    """A stand-in for nvImageCodec on a card."""
    from .fake_codec import fake_codec

    with fake_codec() as card:
        yield card


@pytest.fixture(
    params=[
        pytest.param(('reference', 'cpu'), id='reference'),
        pytest.param(('cpu', 'cpu'), id='cpu'),
        pytest.param(('triton', 'cpu'), id='interpreter'),
        pytest.param(('triton', 'cuda'), id='triton-gpu', marks=pytest.mark.gpu),
        pytest.param(('reference', 'cuda'), id='reference-gpu', marks=pytest.mark.gpu),
    ]
)
def backend(request):
    """A kernel set's name and its device. A silent fall back from Triton fails the test."""
    from mmgpuaug.kernels import select_kernels

    name, device = request.param[0], torch.device(request.param[1])
    needs = {'triton': 'triton', 'cpu': 'cv2'}.get(name)
    if needs and not find_spec(needs):
        missing(f'{needs} is not installed')
    assert type(select_kernels(name, device)).__name__.lower().startswith(name)
    return name, device
