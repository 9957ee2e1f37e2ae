"""Results that need a trained network."""

import csv

import numpy as np
import pytest
import torch
from mmengine import Config
from torch.fx.experimental.optimization import fuse

from benchmarks.recipes import recipe
from mmgpuaug import to_source
from mmgpuaug.cli import main
from mmgpuaug.networks import model_crops

from ..conftest import ROOT, missing
from ..support import Watch, build, log_of

pytestmark = [pytest.mark.slow, pytest.mark.trained]


def test_a_unet_trained_on_14_photographs_crops_the_other_6(data, tmp_path):
    fundus = data / 'fundus'
    cfg = Config.fromfile(ROOT / 'configs/fundus/unet.py')
    cfg.work_dir = str(tmp_path / 'unet')
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.num_workers, loader.dataset.data_root = 2, str(fundus)
    trainer = build(cfg)
    trainer.train()
    overlap = trainer.message_hub.get_scalar('val/mask/IoU').current()
    assert overlap > 70

    with open(fundus / 'boxes.csv') as file:
        discs = {
            row['image'][7:]: [int(row[k]) for k in ('x0', 'y0', 'x1', 'y1')]
            for row in csv.DictReader(file)
        }
    (tmp_path / 'list.txt').write_text(
        ''.join(f'{name} {k % 2}\n' for k, name in enumerate(list(discs)[14:]))
    )
    cfg, watch = Config.fromfile(ROOT / 'configs/fundus/resnet18_crop.py'), Watch()
    cfg.work_dir, cfg.train_cfg.max_epochs = str(tmp_path / 'crop'), 2
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(batch_size=3, num_workers=2)
        loader.dataset.update(data_root=str(fundus), ann_file=str(tmp_path / 'list.txt'))
        loader.dataset.pipeline[1].checkpoint = str(tmp_path / 'unet/iter_300.pth')
    runner = build(cfg, watch)
    calls = []
    model_crops(runner.train_dataloader.steps())[0].network.module.register_forward_hook(
        lambda *_: calls.append(runner.epoch)
    )
    runner.train()
    assert set(calls) == {0} and log_of(runner).count('6 images, 0 through the network') == 3

    whole, crops = 0, {}
    for sample in watch.samples(False)[-6:]:
        window = to_source(sample, boxes=np.array([0, 0, 224, 224]))
        disc = discs[sample.img_path.rpartition('/')[2]]
        assert sample.source_shape == (2848, 4288) and (window[2:] - window[:2]).max() < 1400
        crops[sample.img_path] = list(sample.source_crop), int(sample.pred_label)
        whole += bool((window[:2] <= disc[:2]).all() and (window[2:] >= disc[2:]).all())
    print(f'mask IoU {overlap:.1f}%; {whole} of 6 crops hold the whole disc')
    assert whole >= 5

    cfg.dump(config := tmp_path / 'crop.py')
    files = [str(config), str(tmp_path / 'crop/epoch_2.pth'), *crops]
    assert main(['predict', *files, '-o', str(tmp_path / 'out.csv')]) == 0
    with open(tmp_path / 'out.csv') as file:
        assert crops == {
            row['file']: ([int(row[k]) for k in ('x0', 'y0', 'x1', 'y1')], int(row['label']))
            for row in csv.DictReader(file)
        }


@pytest.fixture(scope='module')
def resnet18():
    import timm

    try:
        network = timm.create_model('hf_hub:timm/resnet18.a1_in1k', pretrained=True)
    except Exception as error:
        missing(f'timm/resnet18.a1_in1k cannot be downloaded: {error}')
    return fuse(network.eval()).to(memory_format=torch.channels_last)


@pytest.mark.parametrize('name', ['light', 'heavy'])
def test_a_pretrained_network_gives_the_same_classes_by_both_routes(data, tmp_path, resnet18, name):
    cfg = recipe(name, data / 'flowers', batch_size=10)
    cfg.work_dir, loader = str(tmp_path), cfg.test_dataloader
    parts = [
        {**loader.dataset, 'data_root': str(data / 'flowers' / part)} for part in ('train', 'val')
    ]
    loader.update(num_workers=0, collate_fn=dict(type='default_collate'))
    loader.dataset = dict(type='ConcatDataset', datasets=parts)
    runners, same, worst, classified = (build(cfg), build(cfg, stock_runner=True)), [], 0, 0
    for batches in zip(*(runner.test_dataloader for runner in runners), strict=True):
        ours, theirs = (
            r.model.data_preprocessor(b)['inputs'].cpu()
            for r, b in zip(runners, batches, strict=True)
        )
        worst = max(worst, (ours - theirs).abs().mean(dim=(1, 2, 3)).max().item() * 58.395)
        # An image with stock's very pixels has stock's class, and the network is slow.
        differs = (ours - theirs).abs().amax(dim=(1, 2, 3)) * 58.395 > 0.001
        classified += int(differs.sum())
        same += [True] * int((~differs).sum())
        if differs.any():
            with torch.no_grad():
                classes = [resnet18(inputs[differs]).argmax(dim=1) for inputs in (ours, theirs)]
            same += torch.eq(*classes).tolist()
    print(f'{name}: {sum(same)} of {len(same)} agree; {classified} differ, at worst by {worst:.4f}')
    assert len(same) == 550 and np.mean(same) >= 0.98 and worst <= 0.5
