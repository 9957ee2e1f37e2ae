"""The wheel runs the example in an environment that has only what requirements/plain.txt asks for."""

import re
import shutil
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ..conftest import ROOT
from ..support import free_port, python


def listed(name):
    for line in (ROOT / 'requirements' / name).read_text().splitlines():
        if line.startswith('-r '):
            yield from listed(line[3:])
        elif line and not line.startswith('#'):
            yield Requirement(line)


def installed_for(requirements):
    """The files and folders of these packages, and of those that they need, in this environment."""
    found, seen = set(), set()
    for one in (todo := list(requirements)):
        if (one.name, *one.extras) not in seen:
            seen.add((one.name, *one.extras))
            package, extras = metadata.distribution(one.name), ['', *one.extras]
            found |= {Path(package.locate_file(file.parts[0])) for file in package.files}
            for need in map(Requirement, package.requires or ()):
                if not need.marker or any(need.marker.evaluate({'extra': e}) for e in extras):
                    todo.append(need)
    return [path for path in found if path.name not in ('..', '__pycache__')]


@pytest.mark.processes
def test_the_example_trains_on_two_ranks_with_no_openmmlab(data, tmp_path):
    source, env = tmp_path / 'source', tmp_path / 'env'
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns('.*', 'work_dirs', '__pycache__'))
    pip = ('-m', 'pip', '--disable-pip-version-check', '--quiet')
    python(*pip, 'wheel', '--no-index', '--no-deps', '--no-build-isolation', source, cwd=tmp_path)
    venv.create(env, symlinks=True)
    site = Path(sysconfig.get_path('purelib', vars={'base': str(env)}))
    (wheel,) = tmp_path.glob('mmgpuaug-*.whl')
    python(*pip, 'install', '--no-index', '--no-deps', '--no-compile', '--target', site, wheel)
    for path in installed_for(listed('plain.txt')):
        (site / path.name).symlink_to(path)
    assert {path.name.partition('-')[0] for path in site.glob('mm*')} == {'mmgpuaug'}
    example = shutil.copy(source / 'examples/train_folder.py', tmp_path)
    shutil.rmtree(source)

    ranks = ('--nproc-per-node', 2, '--master-addr', '127.0.0.1', '--master-port', free_port())
    small = ('--model', 'shufflenet_v2_x0_5', '--size', 32, '--batch-size', 50, '--epochs', 1)
    done = python(
        *('-m', 'torch.distributed.run', *ranks, example, data / 'flowers', *small, '--workers', 2),
        cwd=tmp_path,
        command=(env / 'bin/python',),
        PYTHONPATH='',
    )
    assert len(re.findall(r'(?m)^epoch 1: loss \d\.\d+, top-1', done.stdout)) == 1
    for step in ('RandomResizedCrop', 'TrivialAugmentWide', 'Normalize'):
        assert re.search(rf'{step} +device', done.stdout)
