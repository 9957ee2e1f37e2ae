"""What loading nvImageCodec does to a process."""

import json

import pytest

from ..support import python

pytestmark = pytest.mark.usefixtures('nvimgcodec')

# It needs a process that has not imported the library yet.
SCRIPT = """
import json, os, re, sys, torch
# torchvision brings an nvJPEG of its own, which would hide it if ours were not found.
sys.modules.update(dict.fromkeys(['mmengine', 'mmcv', 'mmpretrain', 'torchvision']))
from mmgpuaug.files import nvcodec
torch.cuda.is_available = lambda: True

def report():
    works = nvcodec.window_decoder() is not None
    loaded = set(re.findall(r'/lib(\\w+_ext|nvjpeg)\\.', open('/proc/self/maps').read()))
    print(json.dumps([works, sorted(loaded), 'NVIMGCODEC_EXTENSIONS_PATH' in os.environ]), flush=True)

def mark(name):
    os.write(2, f'\\n<{name}>\\n'.encode())

mark('worker')
start = lambda _: report()
list(torch.utils.data.DataLoader([0], num_workers=1, worker_init_fn=start))
mark('training')
report()
"""


@pytest.mark.processes
def test_a_worker_starts_no_driver_and_nothing_is_printed():
    # With LD_DEBUG, the linker names each library that is sought.
    done = python('-c', SCRIPT, LD_DEBUG='files')
    in_worker, in_training = done.stderr.partition('<worker>')[2].split('<training>')
    worker, training = map(json.loads, done.stdout.splitlines())
    assert worker == [True, ['jpeg_turbo_ext'], False]
    assert training == [True, ['jpeg_turbo_ext', 'nvjpeg', 'nvjpeg_ext'], False]
    assert 'libjpeg_turbo_ext' in in_worker and 'libnvjpeg_ext' in in_training
    assert 'file=libcuda.so' in in_training and 'file=libcuda.so' not in in_worker
    assert 'Failed to load' not in done.stderr
