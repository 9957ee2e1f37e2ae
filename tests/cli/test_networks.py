"""What `browse`, `crop` and `doctor` say of steps with networks."""

import errno
from unittest import mock

import mmcv
import numpy as np
import pytest

from mmgpuaug.cli import main
from mmgpuaug.cli.browse import sheet_rows

from ..networks.test_mask_by_seg import bright_mask
from ..networks.test_model_crops import RESIZE
from ..networks.test_ordinary import HAMMING, MINE, hosted
from ..support import LOAD, NO_VALIDATION, PACK, bright_crop, build, flower_config, log_of
from .test_commands import saved


def test_browse_shows_each_networks_mask_and_each_steps_result(data, tmp_path):
    double = dict(type='ApplyToBatch', function=dict(type='torch.nn:Upsample', scale_factor=2))
    steps = [bright_mask(fill=100), hosted(MINE), HAMMING, bright_crop(), bright_mask(), RESIZE, double]  # fmt: skip
    for row in sheet_rows(
        flower_config(data, tmp_path, steps, randomness=dict(seed=0)), 'train', 2
    ):
        assert [cell.title for cell in row] == [
            'source', 'network', 'MaskBySeg', 'MyCrop', 'Resize', 'network', 'CropBySeg',
            'MaskBySeg', 'Resize', 'ApplyToBatch', 'model input',
        ]  # fmt: skip
        assert row[1].targets['mask'].any() and {*row[5].targets} == {'mask', 'gt_bboxes'}
        assert (row[2].image == 100).all(axis=2).any() and row[4].image.shape == (48, 48, 3)
        assert np.array_equal(row[-2].image, row[-1].image) and row[-1].image.shape == (32, 32, 3)


@pytest.mark.parametrize('fault', ['full disk', 'read-only folder'])
def test_crop_fails_if_it_cannot_write_the_boxes(data, tmp_path, capsys, fault):
    steps = [bright_crop(cache=str(tmp_path / 'boxes/b.npz')), RESIZE]
    if fault == 'full disk':
        failing = mock.patch('os.fsync', side_effect=OSError(errno.ENOSPC, 'No space left'))
    else:  # which would not stop root
        failing = mock.patch('filelock.FileLock.acquire', side_effect=OSError(errno.EROFS, 'Read-only'))  # fmt: skip
    with failing:
        assert main(['crop', saved(flower_config(data, tmp_path, steps, samples=(2, 2)), tmp_path)]) == 1  # fmt: skip
    printed = capsys.readouterr()
    assert 'cannot write the box cache' in printed.err and 'holds' not in printed.out
    assert not list(tmp_path.glob('boxes/*.draft')) and not (tmp_path / 'boxes/b.npz').exists()


@pytest.mark.parametrize('command', ['crop', 'doctor'])
def test_a_forgotten_std_is_named(data, tmp_path, capsys, command):
    steps = [bright_crop(model=dict(type='BrightNet', level=0.5)), RESIZE]
    assert (
        main([command, saved(flower_config(data, tmp_path, steps, samples=(4, 2)), tmp_path)]) == 0
    )
    assert 'add std=255' in capsys.readouterr().out


@pytest.mark.parametrize('foreground, named', [(255, True), (1, False)])
def test_masks_whose_foreground_is_ignored_are_named(data, tmp_path, capsys, foreground, named):
    for number in range(4):
        mask = np.pad(np.full((8, 8), foreground, np.uint8), 12)
        mask[0] = 255
        mmcv.imwrite(mask, str(tmp_path / f'masks/{number}.png'))
        mmcv.imwrite(mask, str(tmp_path / f'images/{number}.png'))
    masks = dict(type='LoadAnnotations', with_bbox=False, with_label=False, with_seg=True)
    cfg = flower_config(data, tmp_path, **NO_VALIDATION, test_cfg=None, test_dataloader=None, test_evaluator=None)  # fmt: skip
    cfg.model = dict(type='BinarySegmentor', network=dict(type='SmallUNet', depth=2))
    cfg.data_preprocessor.type = 'GpuDataPreprocessor'
    pipeline = [LOAD, masks, RESIZE, dict(PACK, algorithm_keys=['gt_seg_map'])]
    cfg.train_dataloader.dataset = dict(type='DemoMaskDataset', data_root=str(tmp_path), pipeline=pipeline)  # fmt: skip
    assert main(['doctor', saved(cfg, tmp_path)]) == 0
    assert ('note: every gt_seg_map' in capsys.readouterr().out) == named
    runner = build(cfg)
    runner.train()
    assert log_of(runner).count('ImageMaskDataset') == named
