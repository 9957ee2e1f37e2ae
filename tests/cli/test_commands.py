import re
import shutil
from dataclasses import replace
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.registry import RUNNERS, TRANSFORMS

from mmgpuaug import GpuAugRunner, offload
from mmgpuaug.cli import COMMANDS, browse, main
from mmgpuaug.compat import openmmlab
from mmgpuaug.tuning.limits import Limits

from ..conftest import ROOT
from ..support import (
    Watch,
    bright_crop,
    build,
    flower_config,
    log_of,
    photo_paths,
    python,
)

RESIZE = dict(type='Resize', scale=32)


def saved(cfg, tmp_path):
    cfg.dump(tmp_path / 'config.py')
    return str(tmp_path / 'config.py')


@pytest.mark.slow
@pytest.mark.parametrize('tools', ['ours', 'stock'])
@pytest.mark.processes
def test_train_validate_resume_and_test_with_two_workers(data, tmp_path, tools):
    """mmpretrain's ResNet-18 recipe, with two lines added for its own tools and none for ours."""
    lines = "custom_imports = dict(imports=['mmgpuaug'])\nrunner_type = 'GpuAugRunner'" * (
        tools == 'stock'
    )
    (tmp_path / 'recipe.py').write_text(f"""
_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'
{lines}
model = dict(backbone=dict(stem_channels=8, base_channels=8), head=dict(num_classes=5, in_channels=64))
train_dataloader = dict(num_workers=2, dataset=dict(_delete_=True, type='CustomDataset',
    data_root={str(data / 'flowers/train')!r}, indices=list(range(0, 400, 4)), pipeline={{{{_base_.train_pipeline}}}}))
val_dataloader = test_dataloader = dict(num_workers=2, dataset=dict(_delete_=True, type='CustomDataset',
    data_root={str(data / 'flowers/val')!r}, indices=list(range(0, 150, 2)), pipeline={{{{_base_.test_pipeline}}}}))
train_cfg = dict(max_epochs=1)
""")
    folder = ROOT / 'tools' if tools == 'ours' else openmmlab.stock_folder('tools')

    def run(script, *flags):
        return python(folder / script, 'recipe.py', *flags, cwd=tmp_path).stdout

    assert re.search(r'train +RandomResizedCrop +device', run('train.py'))
    resumed = run('train.py', '--resume', '--cfg-options', 'train_cfg.max_epochs=2')
    tested = run('test.py', 'work_dirs/recipe/epoch_2.pth')
    assert 'resumed epoch: 1, iter: 4' in resumed
    assert re.findall(r'top1: [\d.]+', resumed) == re.findall(r'top1: [\d.]+', tested) != []


@RUNNERS.register_module()
class OwnSubclass(GpuAugRunner):
    def test(self):
        return dict(last_step=self.cfg.test_dataloader.dataset.pipeline[-1].type)


def test_a_subclass_of_our_runner_gets_the_config_as_typed(data, tmp_path):
    file = saved(flower_config(data, tmp_path, runner_type='OwnSubclass'), tmp_path)
    (tmp_path / 'a.json').write_text('{"accuracy/top1": 50}')  # from an earlier run
    flags = ['--out', str(tmp_path / 'a.json'), '--out-item', 'metrics']
    assert main(['test', *flags, file, 'weights.pth']) == 0
    assert (tmp_path / 'a.json').read_text() == '{"last_step": "PackInputs"}'


def test_help_and_errors_are_short(capsys):
    assert main([]) == 0 and all(name in capsys.readouterr().out for name in list(COMMANDS)[:1])
    assert main(['docter']) == 2 and "Did you mean 'doctor'" in capsys.readouterr().out
    for command in ('train', 'offload', 'doctor', 'verify', 'crop', 'browse', 'bench'):
        assert main([command, 'nowhere.py']) == 1
        assert capsys.readouterr().err == 'error: The config nowhere.py is no file.\n'


def test_offload_prints_and_writes(tmp_path, capsys):
    source, out = str(ROOT / 'configs/imagenet/swin-tiny_16xb64.py'), tmp_path / 'out.py'
    change = 'train_dataloader.dataset.pipeline.1.interpolation=area'
    assert main(['offload', source, '-o', str(out), '--cfg-options', change]) == 0
    assert re.search(
        r'(?s)RandomResizedCrop +workers +interp.*RandAugment +device', capsys.readouterr().out
    )
    assert len(Config.fromfile(out).data_preprocessor.pipelines.train) == 3
    assert main(['offload', str(out), '-o', str(out)]) == 1


def test_doctor_passes_a_sound_config(data, tmp_path, capsys):
    cfg = flower_config(data, tmp_path / 'work', [bright_crop(), RESIZE], workers=999)
    assert main(['doctor', saved(cfg, tmp_path), '--scan']) == 0
    out = capsys.readouterr().out
    for part in (
        'free /dev/shm',
        'CropBySeg',
        'the evaluator will peak',
        'note: train_dataloader fits with',
    ):
        assert part in out
    assert not (tmp_path / 'work').exists()


@pytest.mark.parametrize(
    'changes, message',
    [
        ({'gpuaug.workers.policy': 'warn', 'train_dataloader.batch_size': 1024}, 'of RAM'),
        (
            {'gpuaug': dict(workers=False, offload=False), 'train_dataloader.batch_size': 256},
            'of /dev/shm',
        ),
        (
            {'gpuaug.streaming_metrics': False, 'model.head.num_classes': 500_000},
            'the evaluator will need',
        ),
        ({'val_evaluator.topk': 9}, 'Top-9'),
        ({'model.head.in_channels': 3}, 'shapes cannot be multiplied'),
        ({'val_dataloader.dataset.data_root': 'nowhere'}, 'nowhere'),
        ({'gpuaug.kernel': 'cpu'}, "Did you mean 'kernels'"),
    ],
)
def test_doctor_fails_a_run_that_would_fail(data, tmp_path, capsys, changes, message):
    cfg = flower_config(data, tmp_path, workers=1, samples=(8, 150), **changes)
    with mock.patch.object(
        Limits, 'read', return_value=replace(Limits.read(), shared_memory=1 << 20, memory=400 << 20)
    ):
        assert main(['doctor', saved(cfg, tmp_path)]) == 1
    assert re.search(f'FAIL: .*{message}', capsys.readouterr().out)


@TRANSFORMS.register_module()
class EditsTheLabel:
    def __call__(self, results):
        results['gt_label'] = 4 - results['gt_label']
        return results


@TRANSFORMS.register_module()
class MyInvert:
    def __call__(self, results):
        results['img'] = 255 - results['img']
        return results


def test_doctor_says_which_steps_waited_and_who_made_the_pixels(data, tmp_path, capsys):
    label, flip = dict(type='EditsTheLabel'), dict(type='RandomFlip', prob=0.5)
    steps = [label, RESIZE, dict(type='MyInvert'), flip, label]
    cfg = flower_config(data, tmp_path, steps, [dict(type='MyInvert'), RESIZE, label], workers=1)
    assert main(['doctor', saved(cfg, tmp_path)]) == 0
    table, _, advice = capsys.readouterr().out.partition('== What to change')
    for row in (
        'train +EditsTheLabel +workers +it reads no pixels',
        'train +Resize +workers +MyInvert needs its result',
        'train +RandomFlip +device',
        'val +Resize +device',
    ):
        assert re.search(row, table)
    (note,) = (line for line in advice.splitlines() if 'MyInvert' in line or 'EditsThe' in line)
    assert re.fullmatch(
        r'note: In train, MyInvert keeps Resize in the workers: .*100% of the images.* [\d.]+ ms an '
        r'image.*put it right after the load step.*',
        note,
    )


def test_doctor_scans_files_and_labels(data, tmp_path, capsys):
    for number, path in enumerate(photo_paths(data, 8)):
        shutil.copy(path, tmp_path / f'{number}.jpg')
    (tmp_path / '6.jpg').write_bytes((tmp_path / '6.jpg').read_bytes()[:5000])
    (tmp_path / 'list.txt').write_text(''.join(f'{n}.jpg {n % 6}\n' for n in range(9)))
    cfg = flower_config(data, tmp_path)
    cfg.val_dataloader.dataset.update(
        type='ImageListDataset', data_root=str(tmp_path), ann_file='list.txt', indices=None
    )
    assert main(['doctor', saved(cfg, tmp_path), '--scan']) == 1
    out = capsys.readouterr().out
    assert re.search(
        r'(?s)6\.jpg\) +it is truncated.*8\.jpg\) +No such file.*5\.jpg\) +label \[5\]', out
    )


@pytest.mark.parametrize('form', [Config.copy, offload], ids=['typed', 'explicit'])
def test_crop_fills_the_cache_and_reports_odd_masks(data, tmp_path, capsys, form):
    (tmp_path / 'images/a').mkdir(parents=True)
    for number, side in enumerate([20, 21, 22, 23, 24, 20, 0, 90]):
        image = np.zeros((100, 100, 3), np.uint8)
        image[number : number + side, 5 : 5 + side] = 255
        mmcv.imwrite(image, str(tmp_path / f'images/a/[b]{number}.png'))
    steps = [bright_crop(cache=str(tmp_path / 'boxes.npz'), on_empty='center'), RESIZE]
    cfg = flower_config(data, tmp_path, steps, steps, workers=1)
    cfg.train_dataloader.dataset.update(data_root=str(tmp_path / 'images'), indices=None)
    assert main(['crop', saved(form(cfg), tmp_path)]) == 0
    out = capsys.readouterr().out
    assert 'train: 8 images, 1 empty, 1 outlying' in out and 'holds 18 boxes' in out
    assert re.search(r'(?s)\[b\]6\.png\) +nothing found.*\[b\]7\.png\) +outlying', out)
    runner = build(cfg)
    runner.train()
    assert log_of(runner).count(', 0 through the network') == 2


@TRANSFORMS.register_module()
class OwnLanguage(mmcv.Resize):
    """Like Albumentations, it has a `transforms` whose types are in no registry."""

    def __init__(self, transforms):
        super().__init__(scale=32, interpolation=transforms[0]['type'])


def test_with_a_filled_cache_a_crop_finds_no_box_anew_where_nothing_waits(data, tmp_path):
    lanczos = dict(type='OwnLanguage', transforms=[dict(type='lanczos')])
    steps = [bright_crop(cache=str(tmp_path / 'boxes.npz')), lanczos]
    cfg, watches = flower_config(data, tmp_path, steps, steps, workers=1), (Watch(), Watch())
    cfg.gpuaug = dict(offload=False)
    assert main(['crop', saved(cfg, tmp_path)]) == 0
    runner = build(cfg, watches[0])
    runner.train()
    assert log_of(runner).count(', 0 through the network') == 2 and 'holds a network' not in log_of(
        runner
    )
    assert runner.train_dataloader.num_workers == 1
    build(
        flower_config(data, tmp_path, test=[bright_crop(), lanczos]), watches[1], stock_runner=True
    ).val()
    torch.testing.assert_close(
        watches[0].inputs(False), watches[1].inputs(False), atol=1e-5, rtol=0
    )


def test_browse_shows_each_step_of_what_the_model_receives(data, tmp_path):
    steps = [
        bright_crop(),
        dict(type='RandomResizedCrop', scale=32),
        dict(type='ColorJitter', hue=0.0, contrast=0.5),
    ]
    cfg = flower_config(data, tmp_path, steps)
    rows = browse.sheet_rows(cfg, 'train', 3, stock=True)
    titles = [
        'source',
        'network',
        'CropBySeg',
        'RandomResizedCrop',
        'ColorJitter',
        'model input',
        'stock',
    ]
    for row in rows:
        assert [cell.title for cell in row] == titles
        assert np.array_equal(row[-3].image, row[-2].image) and row[-2].caption == row[-1].caption
        assert np.abs(row[-2].image.astype(int) - row[-1].image).mean() < 1  # the same draws
        x0, y0, x1, y1 = row[1].targets['gt_bboxes'][0]
        assert np.array_equal(row[0].image[y0:y1, x0:x1], row[2].image) and 'mask' in row[1].targets

    cfg.model.train_cfg = dict(augments=dict(type='Mixup', alpha=50.0))
    cfg.train_dataloader.dataset.classes = ['$\\bad{', 'b', 'c', 'd', 'e']  # text, not a formula
    assert any(
        re.fullmatch(r'0\.\d\d .+\n0\.\d\d .+', row[-1].caption)
        for row in browse.sheet_rows(cfg, 'train', 6)
    )
    assert main(['browse', saved(cfg, tmp_path), '-o', str(tmp_path / 'sheet.png'), '-n', '8']) == 0
    assert mmcv.imread(str(tmp_path / 'sheet.png')).std() > 30


@pytest.mark.slow
@pytest.mark.trained
def test_the_demo_shows_that_the_crop_helps(tmp_path):
    done = python('-m', 'mmgpuaug', 'demo', cwd=tmp_path)
    out = done.stdout
    # No library has had its say among the demo's own lines.
    assert not done.stderr and len(out.splitlines()) == 16, out + done.stderr
    whole, cropped = map(float, re.findall(r'the crop: +([\d.]+)%', out))
    assert whole < 55 and cropped > 85
    assert (tmp_path / 'work_dirs/demo/crops.png').is_file()
