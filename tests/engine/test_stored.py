"""What a run stores: this release's dumped config and checkpoint, and the files of older ones."""

import json
import shutil
from pathlib import Path
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.dataset import default_collate
from mmengine.runner import CheckpointLoader
from mmpretrain import ImageClassificationInferencer, get_model

from mmgpuaug import GpuDataPreprocessor, log, offload, to_source
from mmgpuaug.cli import main
from mmgpuaug.compat import openmmlab
from mmgpuaug.networks import CropBySeg, factories, model_crops

from ..support import (
    LOAD,
    MIXING,
    PACK,
    InMemory,
    Watch,
    bright_crop,
    build,
    flower_config,
    log_of,
    our_loader,
    photo_paths,
    python,
    stock,
)

WRITTEN = {one: Path(__file__).with_name(f'written_by_{one}') for one in ('0.1.0', '0.2.0')}
OWN = factories.resolve(f'{WRITTEN["0.2.0"]}/own.py:__dict__')
RESIZE = dict(type='Resize', scale=32)


def trained(cfg, folder):
    """Trains through mmpretrain's script. Returns the typed config's file and the dumped one's."""
    cfg.work_dir = str(folder / 'work')
    cfg.dump(folder / 'typed.py')
    assert main(['train', str(folder / 'typed.py')]) == 0
    return folder / 'typed.py', folder / 'work/typed.py'


def test_the_dumped_and_the_checkpointed_config_are_the_typed_one(data, tmp_path):
    cfg = flower_config(
        data, tmp_path, [bright_crop(), RESIZE], samples=(8, 4), **{'model.train_cfg': MIXING}
    )
    cfg.experiment_name = 'typed'
    typed = Config(cfg.to_dict()).to_dict()
    runner = openmmlab.stock_tool('train').RUNNERS.build(cfg)
    runner.train()
    stored = CheckpointLoader.load_checkpoint(str(tmp_path / 'epoch_1.pth'), 'cpu')
    texts = (
        stored['meta']['cfg'],
        stored['message_hub']['runtime_info']['cfg'],
        next(tmp_path.glob('*.py')).read_text(),
    )
    assert all(Config.fromstring(text, '.py').to_dict() == typed for text in texts)
    assert cfg.to_dict() == runner.cfg.to_dict() == typed


def test_mmpretrains_tools_do_the_same_with_the_dumped_config(data, tmp_path, monkeypatch):
    cfg = flower_config(
        data, tmp_path, [RESIZE], samples=(8, 4), visualizer=dict(type='UniversalVisualizer')
    )
    files, weights = trained(cfg, tmp_path), str(tmp_path / 'work/epoch_1.pth')
    photo, results = photo_paths(data, 1)[0], []
    for file in files:
        browser, shown = openmmlab.stock_tool('visualization/browse_dataset'), []
        # Its own drawing fails with today's Matplotlib.
        browser.make_grid = lambda images, *_, shown=shown: shown.append(images[-1]) or images[-1]
        flags = ['--not-show', '-n', '1', '-o', str(tmp_path / 'shown')]
        monkeypatch.setattr('sys.argv', ['browse_dataset.py', str(file), *flags])
        browser.main()

        cfg = Config.fromfile(file)  # as vis_cam.py makes the image that it draws on
        sample = mmcv.Compose([*map(stock, cfg.test_dataloader.dataset.pipeline)])(
            dict(img_path=str(photo))
        )
        image = sample['inputs'].numpy()
        inputs = get_model(cfg, weights).data_preprocessor(default_collate([sample]))['inputs']

        inferencer = ImageClassificationInferencer(str(file), pretrained=weights)
        scores = inferencer(mmcv.imread(str(photo)).astype(np.float32))[0]['pred_scores']
        results.append([shown[0], image, inputs, scores])
    assert all(map(np.array_equal, *results))
    assert results[1][0].shape == results[1][1].T.shape == (32, 32, 3)


@pytest.mark.slow
@pytest.mark.processes
def test_the_dumped_config_and_checkpoint_need_no_mmgpuaug(data, tmp_path):
    cfg = flower_config(data, tmp_path, samples=(8, 10), custom_imports=dict(imports=['mmgpuaug']))
    cfg.test_dataloader.num_workers = 1  # stock refuses the script's persistent_workers with none
    cfg.model.backbone = dict(type='ResNet', depth=18, stem_channels=4, base_channels=4)
    dumped = Config.fromfile(trained(cfg, tmp_path)[1])
    dumped.load_from, watch = str(tmp_path / 'work/epoch_1.pth'), Watch()
    metrics = build(dumped, watch).test()
    assert dumped.pop('custom_imports') and dumped.pop('runner_type')
    dumped.dump(tmp_path / 'plain.py')
    script = """
import sys, json
sys.modules['mmgpuaug'] = None
from mmengine import Config
from mmengine.runner import Runner
runner, scores = Runner.from_cfg(Config.fromfile('plain.py')), []
runner.model.register_forward_hook(lambda _, __, samples: scores.extend(s.pred_score.tolist() for s in samples))
metrics = runner.test()
print(json.dumps([metrics, scores]))
"""
    # Stock itself cannot read its own log history with torch's safe loader.
    done = python('-c', script, cwd=tmp_path, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1')
    theirs, scores = json.loads(done.stdout.splitlines()[-1])
    assert theirs == metrics
    assert np.allclose(
        scores, [sample.pred_score.tolist() for sample in watch.samples(False)], atol=1e-5
    )


@pytest.fixture
def stored(data, tmp_path, monkeypatch, release):
    """The working directory holds what `release` has written, and the images."""
    shutil.copytree(WRITTEN[release], tmp_path, dirs_exist_ok=True)
    (tmp_path / 'own.py').unlink(missing_ok=True)  # a copy would register its classes again
    shutil.copy(WRITTEN['0.2.0'] / 'segmentor.py', tmp_path)
    (tmp_path / 'own.py').symlink_to(WRITTEN['0.2.0'] / 'own.py')
    (tmp_path / 'flowers').symlink_to(data / 'flowers')
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    'release, form',
    [
        ('0.1.0', 'dumped'),
        ('0.1.0', 'dumped, stock Runner'),
        ('0.1.0', 'typed'),
        ('0.2.0', 'dumped'),
        ('0.2.0', 'explicit, stock Runner'),
    ],
)
def test_a_run_of_an_older_release_trains_on(stored, release, form):
    """Its config scales each image, crops it with a UNet and a cache file, and has Mixup."""
    cfg, watch = Config.fromfile('dumped.py'), Watch()
    for phase in ('train', 'val'):
        cfg[f'{phase}_dataloader'].num_workers = 2
        if form == 'typed':
            steps = cfg.data_preprocessor.pipelines.pop(phase)
            cfg[f'{phase}_dataloader'].dataset.pipeline = [LOAD, *steps, PACK]
    cfg = offload(cfg) if 'explicit' in form else cfg
    cfg.update(load_from='epoch_1.pth', log_level='INFO')
    with mock.patch.object(CropBySeg, 'predict', autospec=True, side_effect=CropBySeg.predict) as predict:  # fmt: skip
        build(cfg, watch, stock_runner='stock' in form).val()
        cfg.resume, cfg.train_cfg.max_epochs = True, 3
        runner = build(cfg, stock_runner='stock' in form)
        runner.train()

    expected = json.loads(Path('validation.json').read_text())
    for sample, then in zip(watch.samples(False), expected, strict=True):
        assert np.allclose(
            to_source(sample, boxes=np.array([0, 0, 32, 32])), then['window'], atol=0.01
        )
        torch.testing.assert_close(
            sample.pred_score, torch.tensor(then['scores']), atol=1e-6, rtol=0
        )
    assert 'resumed epoch: 1, iter: 2' in log_of(runner) and runner.iter == 6
    for line in ('train: 8 images, 0 through the network', 'val: 4 images, 0 through the network'):
        assert log_of(runner).count(line) == 2
    assert sum(len(call.args[1]) for call in predict.call_args_list) == 8  # the check, of 12 boxes


@pytest.mark.parametrize(
    'release, name',
    [(one, name) for one in WRITTEN for name in (*OWN['RECIPES'][one], *OWN['EXPLICIT'])],
)
def test_an_older_box_cache_serves_whatever_stands_before_the_crop(stored, release, name):
    """The file has the same images' boxes after all the other recipes, and a wrong one would warn."""
    head, steps = OWN['EXPLICIT'].get(name) or (OWN['RECIPES'][release][name], None)
    preprocessor = GpuDataPreprocessor(pipelines=steps and dict(val=[*steps, RESIZE]))
    end = [dict(type='PackRawInputs', pipeline='val')] if steps else [RESIZE, PACK]
    paths = sorted(Path('flowers/val').glob('*/*.jpg'))[:39:38]
    loader = our_loader(InMemory(map(str, paths), [LOAD, *head, *end]), preprocessor, name='val')
    with mock.patch.object(log, 'warn') as warn:
        preprocessor(next(iter(loader)))
    crops = model_crops(loader.dataset.pipeline.transforms) + preprocessor.crops
    assert {(crop.counts['seen'], crop.counts['predicted']) for crop in crops} == {(2, 0)}
    assert not warn.called
