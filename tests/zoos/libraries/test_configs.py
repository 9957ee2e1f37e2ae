"""The configs that mmseg and mmdet ship."""

import re

import pytest
from mmengine import Config
from mmengine.registry import TRANSFORMS

from mmgpuaug import offload
from mmgpuaug.compat import openmmlab
from mmgpuaug.engine.offload import offload_with_report
from tests.conftest import ROOT
from tests.support import bases_read_once, python

from . import support


def training_rows(path):
    try:
        cfg = Config.fromfile(path, import_custom_modules=False, format_python_code=False)
    except (OSError, ImportError, KeyError, AttributeError):  # stock cannot read a few of its own
        return None
    if not (cfg.get('train_dataloader') and cfg.get('model')):
        return None
    cfg.update(val_dataloader=None, test_dataloader=None)
    return offload_with_report(cfg, for_runner=True)[1]


@pytest.mark.parametrize('library, least, share', [('mmseg', 650, 0.95), ('mmdet', 750, 0.8)])
def test_most_training_pipelines_leave_no_pixel_step_in_the_workers(library, least, share):
    paths = sorted(openmmlab.stock_folder('configs', library).rglob('*.py'))
    with bases_read_once():
        tables = [rows for path in paths if (rows := training_rows(path))]
    reasons = [{row.why for row in rows if row.runs == 'workers'} for rows in tables]
    moved = sum(why <= {'it reads the files', 'it needs no pixels'} for why in reasons)
    print(f'{library}: {moved} of {len(tables)}')
    assert len(tables) >= least and moved >= share * len(tables)
    assert all(map(all, reasons))


def test_a_library_is_imported_only_for_its_own_configs():
    """mmpretrain itself imports mmdet where it finds it, so there we look for our twins."""
    script = """
import sys, mmgpuaug, mmgpuaug.cli.doctor
from mmengine import Config
from mmgpuaug.compat import stock_folder
for library, path in (('mmpretrain', 'resnet/resnet18_8xb32_in1k.py'), ('mmseg', 'fcn/fcn_r50-d8_4xb4-80k_ade20k-512x512.py')):
    mmgpuaug.offload(Config.fromfile(stock_folder('configs', library) / path))
    print('imported', [name for name in ('mmseg', 'mmgpuaug.zoos.det') if name in sys.modules])
"""
    said = [
        line for line in python('-c', script).stdout.splitlines() if line.startswith('imported')
    ]
    assert said == ['imported []', "imported ['mmseg']"]


def test_the_examples_in_the_docs():
    examples = re.findall(r'(?s)```python\n(.*?)```', (ROOT / 'docs/mmseg-mmdet.md').read_text())
    assert len(examples) == 2
    for code in examples:
        cfg = offload(Config.fromstring(code, '.py'))
        assert cfg.model.data_preprocessor.type == 'GpuDetDataPreprocessor'
        last = support.build(TRANSFORMS, cfg.train_dataloader.dataset.pipeline[-1], 'mmdet')
        assert type(last).__name__ == 'DeferPixels'
