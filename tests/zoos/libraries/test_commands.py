"""The libraries' own tools with the two lines, and our commands with none."""

import re
import shutil
from unittest import mock

import numpy as np
import pytest
from mmdet.models import MaskRCNN, SemiBaseDetector
from PIL import Image

from mmgpuaug.cli import main
from mmgpuaug.cli.browse import sheet_rows
from mmgpuaug.compat import openmmlab
from mmgpuaug.errors import UsageError
from tests.support import NO_VALIDATION, python

from .recipes import TWO_LINES, small

BOTH = [('ADE20K', 'mmseg', 'iter_4', 'mIoU'), ('Mask R-CNN', 'mmdet', 'epoch_2', 'segm_mAP')]
TRUSTING = dict(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1')  # for stock's Runner, from torch 2.6 on


def written(name, collages, folder, two_lines=False, **changes):
    cfg = small(name, collages, folder / 'run', **changes)
    for key in () if two_lines else TWO_LINES:
        cfg.pop(key)
    cfg.dump(folder / 'config.py')
    return str(folder / 'config.py')


@pytest.mark.parametrize('name, library, last, metric', BOTH)
def test_the_unchanged_tools(collages, tmp_path, name, library, last, metric):
    config = written(name, collages, tmp_path, two_lines=True, workers=2)
    tools = openmmlab.stock_folder('tools', library)
    trained = python(tools / 'train.py', config).stdout
    assert re.search('train +RandomFlip +device', trained) and 'every step' not in trained
    tested = python(tools / 'test.py', config, tmp_path / f'run/{last}.pth', **TRUSTING).stdout
    score = re.compile(f'{metric}: ([-0-9.]+)')
    assert score.findall(tested)[-1] == score.findall(trained)[-1]


@pytest.mark.parametrize('name, library, last, metric', BOTH)
def test_train_and_test_need_no_line(collages, tmp_path, capsys, name, library, last, metric):
    config = written(name, collages, tmp_path)
    assert not main(['train', config])
    assert not main(['test', config, str(tmp_path / f'run/{last}.pth')])
    logs = ''.join(path.read_text() for path in tmp_path.glob('run/*/*.log'))
    assert re.search('train +RandomFlip +device', logs) and re.search(f'test.*{metric}', logs)


@pytest.mark.parametrize('name', ['ADE20K', 'Mask R-CNN', 'YOLOX', 'RTMDet'])
def test_doctor(collages, tmp_path, capsys, name):
    status = main(['doctor', written(name, collages, tmp_path, workers=2), '--scan'])
    said = capsys.readouterr().out
    assert status == 0, said
    assert 'train: 8 samples; a step runs.' in said and '0 unreadable file(s)' in said
    assert re.search(r'train +2 +\d +\d +[1-9]', said)  # the workers, and the size of a batch


@pytest.mark.parametrize('name', ['ADE20K', 'YOLOX'])
def test_a_damaged_file_is_named_or_skipped(collages, tmp_path, capsys, name):
    folder = shutil.copytree(collages, tmp_path / 'data')
    (folder / 'images/3.jpg').write_bytes((folder / 'images/3.jpg').read_bytes()[:900])
    config = written(name, folder, tmp_path, **NO_VALIDATION)
    assert main(['doctor', config, '--scan']) == 1 and '3.jpg' in capsys.readouterr().out
    assert main(['train', config]) and '3.jpg' in capsys.readouterr().err
    assert not main(['train', config, '--cfg-options', 'gpuaug.on_bad_file=skip'])


@pytest.mark.parametrize('name', ['ADE20K', 'RTMDet'])
def test_bench(collages, tmp_path, capsys, name):
    config = written(name, collages, tmp_path)
    assert not main(
        ['bench', config, '--batches', '1', '--rounds', '1', '-o', str(tmp_path / 'bench.png')]
    )
    assert re.search(r'mmgpuaug, cache=False +[0-9.]+', capsys.readouterr().out)


@pytest.mark.parametrize('name', ['ADE20K', 'Mask R-CNN', 'YOLOX'])
@pytest.mark.parametrize('phase', ['train', 'val'])
def test_browse_draws_masks_and_boxes(collages, tmp_path, name, phase):
    config, out = written(name, collages, tmp_path), tmp_path / 'sheet.png'
    assert not main(['browse', config, '--phase', phase, '-n', '2', '--stock', '-o', str(out)])
    assert np.asarray(Image.open(out)).std() > 10
    cell = sheet_rows(small(name, collages, tmp_path), phase, 2)[0][-1]
    kinds = {
        'ADE20K': {'gt_seg_map'},
        'Mask R-CNN': {'gt_masks', 'gt_bboxes'},
        'YOLOX': {'gt_bboxes'},
    }
    assert set(cell.targets) == kinds[name]
    for mask, box in zip(
        cell.targets.get('gt_masks', ()), cell.targets.get('gt_bboxes', ()), strict=False
    ):
        points = np.argwhere(mask)[:, ::-1]
        assert np.abs([*points.min(axis=0), *points.max(axis=0) + 1] - box).max() <= 4


@pytest.mark.parametrize('name', ['ADE20K', 'Mask R-CNN', 'YOLOX', 'RTMDet'])
def test_verify(collages, tmp_path, capsys, name):
    config = written(name, collages, tmp_path, workers=1)
    status = main(['verify', config, '-n', '4', '-o', str(tmp_path / 'verify.png')])
    said = capsys.readouterr().out
    assert status == 0 and re.search(r'(?s)train +8 of 8 .*val +8 of 8 ', said), said


def test_a_batch_for_each_branch_passes_doctor_and_is_refused_by_browse(collages, tmp_path, capsys):
    cfg = small('Mask R-CNN', collages, tmp_path, **NO_VALIDATION)
    *steps, pack = cfg.train_dataloader.dataset.pipeline
    branches = dict(type='MultiBranch', branch_field=['sup'], sup=pack)
    first = dict(cfg.train_dataloader.dataset, pipeline=[*steps, branches])
    second = dict(first, metainfo=dict(classes=('roses',)))  # so the whole has a list for metainfo
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[first, second])
    cfg.model = dict(
        type='SemiBaseDetector',
        detector=cfg.model,
        semi_train_cfg={},
        data_preprocessor=dict(type='MultiBranchDataPreprocessor', data_preprocessor=cfg.model.data_preprocessor),
    )  # fmt: skip
    cfg.dump(tmp_path / 'config.py')
    with mock.patch.object(SemiBaseDetector, 'loss'):
        assert not main(['doctor', str(tmp_path / 'config.py')]), capsys.readouterr().out
    with pytest.raises(UsageError, match='a batch for each branch'):
        sheet_rows(cfg, 'train', 2)


def test_a_model_that_validates_one_sample_at_a_time_is_given_no_more(collages, tmp_path):
    """mmdet's trackers assert that."""
    step = MaskRCNN.val_step
    with mock.patch.object(MaskRCNN, 'val_step', autospec=True, side_effect=step) as spy:
        assert not main(['doctor', written('Mask R-CNN', collages, tmp_path)])
    assert {len(call.args[1]['data_samples']) for call in spy.call_args_list} == {1}
