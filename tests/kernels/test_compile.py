import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from ..conftest import ROOT, missing


@pytest.mark.processes
@pytest.mark.parametrize('capability', [75, 80, 90])
def test_every_kernel_compiles_without_spills(capability):
    if not find_spec('triton'):
        missing('triton is not installed')
    env = {key: value for key, value in os.environ.items() if key != 'TRITON_INTERPRET'}
    command = [sys.executable, '-m', 'tests.kernels.compile_all', str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    built = json.loads(done.stdout.splitlines()[-1])
    source = ''.join(path.read_text() for path in (ROOT / 'mmgpuaug/kernels/triton').glob('*.py'))
    assert {one['kernel'] for one in built} == set(re.findall(r'def (\w+_kernel)\(', source))
    assert [one for one in built if one['STACK'] or one['LOCAL']] == []
