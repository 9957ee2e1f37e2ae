"""mmpretrain's light and heavy recipes, on a folder of photographs."""

from __future__ import annotations

from pathlib import Path

from mmengine import Config
from PIL import Image

from mmgpuaug.compat import openmmlab

from . import parts

RECIPES = {
    'light': 'resnet/resnet50_8xb32_in1k.py',
    'heavy': 'swin_transformer/swin-tiny_16xb64_in1k.py',
}
SELF_SUPERVISED = {
    'SimCLR': 'simclr/simclr_resnet50_8xb32-coslr-200e_in1k.py',
    'MoCo v3': 'mocov3/mocov3_resnet50_8xb512-amp-coslr-100e_in1k.py',
    'SwAV': 'swav/swav_resnet50_8xb32-mcrop-coslr-200e_in1k-224px-96px.py',
}

_LONG_SIDE, _SHORTEST_SIDE = 500, 300


def write_like_imagenet(flowers: Path, folder: Path) -> None:
    """Write the larger flowers to ``folder``'s train as 4:2:0 JPEGs, 500 pixels long."""
    for path in sorted(flowers.glob('*/*/*')):
        with Image.open(path) as image:
            if min(image.size) >= _SHORTEST_SIDE:
                width, height = (round(side * _LONG_SIDE / max(image.size)) for side in image.size)
                target = folder / 'train' / path.parent.name / path.name
                target.parent.mkdir(parents=True, exist_ok=True)
                resized = image.convert('RGB').resize((width, height), Image.Resampling.LANCZOS)
                resized.save(target, 'JPEG', quality=95, subsampling='4:2:0')


def stock_recipe(name: str, folder: Path, batch_size: int) -> Config:
    """The stock config, reading ``folder``'s train and val."""
    cfg = Config.fromfile(openmmlab.stock_folder('configs') / RECIPES[name])
    for phase, part in (('train', 'train'), ('val', 'val'), ('test', 'val')):
        loader = cfg[f'{phase}_dataloader']
        pipeline = loader.dataset.pipeline
        loader.dataset = dict(type='CustomDataset', data_root=str(folder / part), pipeline=pipeline)
        loader.batch_size = batch_size
    return cfg


def recipe(name: str, folder: Path, batch_size: int = 64) -> Config:
    """The stock config, reading ``folder``'s train and val, with a small model in its place."""
    cfg = stock_recipe(name, folder, batch_size)
    set_backbone(cfg, dict(type='ResNet', depth=18, stem_channels=16, base_channels=16), 128)
    return cfg


def views_recipe(name: str, folder: Path, batch_size: int = 64) -> Config:
    """A self-supervised config's pipeline and preprocessor, on ``folder``'s train."""
    stock = Config.fromfile(openmmlab.stock_folder('configs') / SELF_SUPERVISED[name])
    cfg = recipe('light', folder, batch_size)
    cfg.train_dataloader.dataset.pipeline = stock.train_dataloader.dataset.pipeline
    cfg.model, cfg.data_preprocessor = dict(type=parts.TinyViews.__name__), stock.data_preprocessor
    for phase in ('val', 'test'):
        cfg[f'{phase}_dataloader'] = cfg[f'{phase}_cfg'] = cfg[f'{phase}_evaluator'] = None
    return cfg


def set_backbone(cfg: Config, backbone: dict, channels: int) -> None:
    cfg.model.backbone, cfg.model.head.in_channels = backbone, channels
    cfg.model.pop('init_cfg', None)
