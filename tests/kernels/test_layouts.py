"""The declared rows of the Triton kernels."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ..conftest import ROOT

layouts = pytest.importorskip('mmgpuaug.kernels.triton.layouts')
ROW = layouts.layout(np.int64, first=1, triple=3, last=1)
COLUMNS = dict(
    last=np.array([5, 10]), first=np.array([1, 6]), triple=np.array([[2, 3, 4], [7, 8, 9]])
)


def test_columns_are_packed_where_a_kernel_reads_them():
    rows = layouts.pack(ROW, **COLUMNS)
    assert rows.dtype == np.int64 and rows.ravel().tolist() == list(range(1, 11))
    assert [one.value for one in (ROW.first, ROW.triple, ROW.last, ROW.COLUMNS)] == [0, 1, 4, 5]


@pytest.mark.parametrize(
    'columns, message',
    [
        (dict(first=np.ones(2), triple=np.ones((2, 3))), 'has the columns'),
        (dict(COLUMNS, extra=np.ones(2)), 'has the columns'),
        (dict(COLUMNS, triple=np.ones((2, 1))), 'triple has the shape'),
        (dict(COLUMNS, first=np.ones(1)), 'first has the shape'),
    ],
)
def test_columns_that_do_not_match_the_layout_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        layouts.pack(ROW, **columns)


@pytest.mark.processes
def test_a_changed_layout_is_compiled_anew_and_not_read_from_the_disk_cache(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(['mmengine', 'mmcv', 'mmpretrain']))  # slow to import
from tests.kernels.compile_all import compiled, launches
warp = next(one for one in launches(90) if one.kernel.fn.__name__ == 'warp_kernel')
print(compiled(warp, 90).asm['ttir'])
"""
    for folder in ('mmgpuaug', 'tests'):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns('*.pyc'))
    env = {key: value for key, value in os.environ.items() if key != 'TRITON_INTERPRET'}
    env['TRITON_CACHE_DIR'] = str(tmp_path / 'cache')
    command = [sys.executable, '-B', '-c', script]
    before = subprocess.check_output(command, cwd=tmp_path, env=env)
    path = tmp_path / 'mmgpuaug/kernels/triton/layouts.py'
    path.write_text(path.read_text().replace('height=1, width=1', 'width=1, height=1'))
    assert subprocess.check_output(command, cwd=tmp_path, env=env) != before
