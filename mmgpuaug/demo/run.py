"""The demo's steps."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.hooks import Hook

from ..engine import GpuAugRunner
from . import configs
from .images import write_dataset

_MEANINGS = {
    'mask/IoU': 'On new images, its masks overlap the true ones by {:.0f}% (IoU).',
    'accuracy/top1': 'It classifies {:.0f}% of new images rightly.',
}


class _Progress(Hook):
    """Prints one line as training goes, and keeps the validation's metrics."""

    def after_train_epoch(self, runner: Any) -> None:
        print(f' {runner.epoch + 1}', end='', flush=True)

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self.metrics = metrics or {}


def _train(title: str, cfg: Config, metric: str) -> float:
    print(f'{title}\n      epoch', end='', flush=True)
    cfg.log_level = 'ERROR'
    runner, progress = GpuAugRunner.from_cfg(cfg), _Progress()
    runner.register_hook(progress)
    runner.train()
    print(f'\n      {_MEANINGS[metric].format(progress.metrics[metric])}')
    return progress.metrics[metric]


def run_demo(work_dir: Path) -> tuple[float, float, Config]:
    """Returns the accuracy on whole images, that on crops, and the config with the crop."""
    data, counts = work_dir / 'data', dict(train=240, val=90)
    print(f'[1/4] Generating {sum(counts.values())} images of eyes in {data}')
    print('      Their class shows only in the optic disc, a small bright spot.', flush=True)
    write_dataset(data, counts)
    cfg = configs.segmentation(data, work_dir / 'unet')
    _train('[2/4] Training a UNet to find the disc', cfg, 'mask/IoU')
    unet = work_dir / 'unet' / f'epoch_{cfg.train_cfg.max_epochs}.pth'
    cfg = configs.classification(data, work_dir / 'whole', None)
    whole = _train('[3/4] Training a classifier on the whole images', cfg, 'accuracy/top1')
    cfg = configs.classification(data, work_dir / 'cropped', unet)
    title = "[4/4] Training the same classifier on the UNet's crops, which CropBySeg makes"
    return whole, _train(title, cfg.copy(), 'accuracy/top1'), cfg
