"""The demo's steps."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.hooks import Hook

from ..engine import GpuAugRunner
from ..engine.inspection import loader_of, whole_batches
from ..pictures import contact_sheet, network_cell, step_cell
from . import configs
from .images import CLASSES, write_dataset


class _Progress(Hook):
    """Prints one line as training goes, and keeps the validation's metrics."""

    def after_train_epoch(self, runner: Any) -> None:
        print(f' {runner.epoch + 1}', end='', flush=True)

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self.metrics = metrics or {}


def _train(title: str, cfg: Config, metric: str) -> tuple[GpuAugRunner, float]:
    print(f'{title}, {cfg.train_cfg.max_epochs} epochs:', end='', flush=True)
    cfg.log_level = 'ERROR'
    runner, progress = GpuAugRunner.from_cfg(cfg), _Progress()
    runner.register_hook(progress)
    runner.train()
    print(f'  {metric} {progress.metrics[metric]:.0f}%')
    return runner, progress.metrics[metric]


def run_demo(work_dir: Path) -> tuple[float, float]:
    """Returns the accuracy on whole images, and on crops."""
    data, counts = work_dir / 'data', dict(train=240, val=90)
    print(f'[1/4] Generating {sum(counts.values())} images in {data}', flush=True)
    write_dataset(data, counts)
    cfg = configs.segmentation(data, work_dir / 'unet')
    _train('[2/4] UNet', cfg, 'mask/IoU')
    unet = work_dir / 'unet' / f'epoch_{cfg.train_cfg.max_epochs}.pth'
    cfg = configs.classification(data, work_dir / 'whole', None)
    _, whole = _train('[3/4] Classifier on whole images', cfg, 'accuracy/top1')
    cfg = configs.classification(data, work_dir / 'cropped', unet)
    cfg.dump(work_dir / 'crop_config.py')
    runner, cropped = _train('[4/4] Classifier with CropBySeg', cfg, 'accuracy/top1')
    _draw(runner, work_dir / 'crops.png')
    print(
        f'\nAccuracy without the crop: {whole:.1f}% (chance is {100 / len(CLASSES):.1f}%)\n'
        f'Accuracy with the crop:    {cropped:.1f}%\n'
        f'Source, mask and crop:     {work_dir / "crops.png"}\n'
        f'A config to start from:    {work_dir / "crop_config.py"}'
    )
    return whole, cropped


def _draw(runner: GpuAugRunner, path: Path) -> None:
    (batch,) = whole_batches(loader_of(runner, 'val', num_workers=0, batch_size=len(CLASSES)), 1)
    job = runner.model.data_preprocessor.job(batch['inputs'], batch['data_samples'])
    crop = job.tracks[0].steps[0]
    columns = step_cell('source', job, 0), network_cell(crop, job, 0), step_cell('crop', job, 1)
    contact_sheet(list(zip(*columns, strict=True)), path)
