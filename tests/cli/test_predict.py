"""From a trained model to predictions: the command, and mmpretrain's inferencer."""

import csv
import os
import shutil

import mmcv
import numpy as np
import pytest
import torch
from mmpretrain import ImageClassificationInferencer
from mmpretrain.registry import TRANSFORMS

from mmgpuaug.cli import main

from ..engine.test_labels import TASKS
from ..guards.test_validation import Outputs
from ..networks.test_model_crops import RESIZE, scene
from ..networks.test_ordinary import MINE, hosted
from ..support import bright_crop, build, flower_config, log_of, photo_paths


def model(data, folder, steps, workers=0):
    cfg = flower_config(data, folder, steps, steps, workers, samples=(8, 2))
    cfg.train_dataloader.dataset.classes = ['daisy', '=1+1', '菊', 'a,"b"', 'tulip']
    build(cfg).train()
    cfg.dump(folder / 'config.py')
    return str(folder / 'config.py'), str(folder / 'epoch_1.pth')


def rows_of(path):
    with open(path, newline='', encoding='utf-8') as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize('step, workers', [(bright_crop(), 0), (bright_crop(), 2), (MINE, 1)])
def test_each_file_gets_the_inferencers_result_or_its_error(data, tmp_path, step, workers, capsys):
    files, folder = model(data, tmp_path, [step, RESIZE], workers), tmp_path / 'new'
    (folder / 'deep').mkdir(parents=True)
    for number, path in enumerate(photo_paths(data, 7)):
        shutil.copy(path, folder / f'{"deep/" * (number > 4)}{number}.JPG')
    (folder / '1.JPG').write_bytes((folder / '1.JPG').read_bytes()[:300])
    for name in ('3b.png', 'notes.txt', '._0.JPG'):
        (folder / name).write_text('no image')
    out = tmp_path / 'out/p.csv'
    assert (
        main(['predict', *files, str(folder), 'absent.jpg', '-o', str(out), '--batch-size=2']) == 0
    )
    rows, printed = rows_of(out), capsys.readouterr()
    assert [os.path.basename(row['file'])[0] for row in rows] == list('01233456a')
    assert [row['file'] in row['error'] for row in rows] == [n in (1, 4, 8) for n in range(9)]
    assert (
        '6 file(s) classified, 3 with' in printed.out
        and 'left out for their endings: 1 .txt' in printed.err
    )
    inferencer = ImageClassificationInferencer(files[0], pretrained=files[1])
    for row in (row for row in rows if not row['error']):
        theirs = inferencer(row['file'])[0]
        assert int(row['label']) == theirs['pred_label']
        assert row['class'].removeprefix("'") == theirs['pred_class'] and row['class'][0] != '='
        assert float(row['score']) == pytest.approx(theirs['pred_score'], abs=1e-5)


def test_the_box_is_in_source_pixels_and_names_stay_text(data, tmp_path, monkeypatch):
    steps = [dict(type='Resize', scale_factor=0.5), bright_crop(margin=2, resize_shape=(64, 96), on_empty='error'), RESIZE]  # fmt: skip
    files = model(data, tmp_path, [RESIZE])
    flower_config(data, tmp_path, test=steps).dump(files[0])
    monkeypatch.chdir(tmp_path)
    mmcv.imwrite(scene((60, 40, 120, 60)), '=cmd().png')
    mmcv.imwrite(scene(), 'dark.png')
    latin = os.fsdecode(b'caf\xe9.png')
    shutil.copy('=cmd().png', latin)
    assert main(['predict', *files, '=cmd().png', 'dark.png', latin]) == 0
    first, dark, last = rows_of('predictions.csv')
    assert [first[key] for key in ('file', 'x0', 'y0', 'x1', 'y1')] == ['./=cmd().png', '56', '36', '124', '64']  # fmt: skip
    assert 'found nothing' in dark['error'] and last['x0'] == '56'


def test_a_failure_leaves_the_earlier_results(data, tmp_path, capsys):
    files, out = model(data, tmp_path, [RESIZE]), tmp_path / 'p.csv'
    out.write_text('earlier')
    photo = str(photo_paths(data, 1)[0])
    (tmp_path / 'empty').mkdir()
    for arguments, message in (
        ([files[0], 'none.pth', photo, '-o', str(out)], 'is no file'),
        ([*files, str(tmp_path / 'empty'), '-o', str(out)], 'no file there ends in'),
        ([*files, photo, '-o', files[1]], 'must end in .csv'),
        ([*files, photo, '-o', str(out / 'p.csv')], 'Cannot write'),
    ):
        assert main(['predict', *arguments]) == 1 and message in capsys.readouterr().err
    assert out.read_text() == 'earlier' and not list(tmp_path.glob('*.draft'))
    assert main(['predict', *files, 'absent.jpg', '-o', str(out)]) == 1


def test_the_inferencer_runs_networks_on_its_device_and_in_eval_mode(data, tmp_path, either_device):
    dropout = dict(type='ApplyToBatch', function=dict(type='torch.nn:Dropout'))
    files, photo = model(data, tmp_path, [bright_crop(), RESIZE, dropout]), photo_paths(data, 1)[0]
    inferencer = ImageClassificationInferencer(files[0], pretrained=files[1], device=either_device)
    assert np.array_equal(*(inferencer(str(photo))[0]['pred_scores'] for _ in range(2)))
    assert inferencer.pipeline.transforms[0].network.device.type == either_device.type
    elsewhere = ImageClassificationInferencer(files[0], pretrained=files[1], device='meta')
    assert elsewhere.pipeline.outside.new_kernels(False).device == torch.device('meta')


@TRANSFORMS.register_module()
class NotesItsBox:
    def __init__(self, form):
        self.make = dict(array=np.array, tensor=torch.tensor)[form]

    def __call__(self, results):
        return {**results, 'source_crop': self.make([1.0, 2.2, 30, 40])}


@pytest.mark.parametrize(
    'step, tasks, box',
    [
        (dict(type='NotesItsBox', form='array'), False, ['1', '2', '30', '40']),
        (hosted(dict(type='NotesItsBox', form='tensor')), False, ['1', '2', '30', '40']),
        (bright_crop(margin=0, resize_shape=(128, 192)), True, ['60', '40', '120', '60']),
    ],
)
def test_whoever_knows_the_box_fills_its_columns(data, tmp_path, monkeypatch, step, tasks, box):
    cfg = flower_config(data, tmp_path, test=[step, RESIZE])
    if tasks:
        cfg.model.head = TASKS
        cfg.test_dataloader.dataset.pipeline[-1] = dict(type='PackMultiTaskInputs', multi_task_fields=['gt_label'])  # fmt: skip
    monkeypatch.chdir(tmp_path)
    cfg.dump('config.py')
    torch.save(build(cfg).model.state_dict(), 'weights.pth')
    mmcv.imwrite(scene((60, 40, 120, 60), size=(128, 192)), 'a.png')
    assert main(['predict', 'config.py', 'weights.pth', 'a.png']) == 0
    assert [rows_of('predictions.csv')[0][key] for key in ('x0', 'y0', 'x1', 'y1')] == box


@pytest.mark.parametrize(
    'ema',
    [dict(type='EMAHook'), dict(type='mmengine.EMAHook'), dict(type='EMAHook', evaluate_on_ema=False, evaluate_on_origin=True)],
)  # fmt: skip
def test_a_model_with_averaged_weights_gets_the_scores_of_a_test(data, tmp_path, monkeypatch, ema):
    cfg, outputs = flower_config(data, tmp_path, samples=(16, 1), custom_hooks=[ema]), Outputs()
    monkeypatch.chdir(tmp_path)
    build(cfg).train()
    cfg.load_from = 'epoch_1.pth'
    cfg.dump('config.py')
    build(cfg, outputs).test()
    (tested,) = outputs.samples
    assert main(['predict', 'config.py', 'epoch_1.pth', tested.img_path]) == 0
    score = float(rows_of('predictions.csv')[0]['score'])
    assert score == pytest.approx(float(tested.pred_score.max()), abs=1e-5)


def test_a_label_is_named_after_its_folder_whatever_the_order_of_classes(data, tmp_path):
    cfg = flower_config(data, tmp_path, samples=(8, 2))
    folders = sorted(path.name for path in (data / 'flowers/train').iterdir())
    cfg.train_dataloader.dataset.classes = folders[1:] + folders[:1]
    (runner := build(cfg)).train()
    assert "lists 'dandelion' as class 0" in log_of(runner)
    inferencer = ImageClassificationInferencer(cfg, pretrained=str(tmp_path / 'epoch_1.pth'))
    (found,) = inferencer(str(photo_paths(data, 1)[0]))
    assert found['pred_class'] == folders[found['pred_label']]
