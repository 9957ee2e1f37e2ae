"""Trains a small model on the flowers with the heavy recipe, by both routes, and compares."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from mmengine import Config
from mmengine.runner import Runner

from mmgpuaug import log
from mmgpuaug.engine import GpuAugRunner
from mmgpuaug.engine.inspection import quiet_runner

from .recipes import recipe


def small_heavy_recipe(flowers: Path, epochs: int, size: int) -> Config:
    """Swin-T's augmentation, mixing and loss, at a size and on a model that a CPU can train."""
    cfg = recipe('heavy', flowers, batch_size=32)
    cfg.train_dataloader.dataset.pipeline[1]['scale'] = size
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        loader.dataset.pipeline[1]['scale'] = size * 8 // 7
        loader.dataset.pipeline[2]['crop_size'] = size
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.num_workers = 0
    cfg.model.head.num_classes = cfg.data_preprocessor.num_classes = 5
    cfg.optim_wrapper = dict(optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.05))
    cfg.param_scheduler = dict(type='CosineAnnealingLR', by_epoch=True)
    cfg.train_cfg = dict(by_epoch=True, max_epochs=epochs, val_interval=epochs + 1)
    cfg.val_evaluator = dict(type='Accuracy', topk=1)
    cfg.default_hooks.checkpoint = None
    return cfg


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that holds flowers/')
    parser.add_argument('--epochs', type=int, default=40)
    parser.add_argument('--size', type=int, default=64)
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    args = parser.parse_args(arguments)
    rows = []
    for name, cls in (('stock', Runner), ('mmgpuaug', GpuAugRunner)):
        scores = []
        for seed in args.seeds:
            cfg = small_heavy_recipe(args.data / 'flowers', args.epochs, args.size)
            cfg.randomness = dict(seed=seed)
            with quiet_runner(cfg, cls, 'ERROR') as runner:
                runner.train()
                scores.append(runner.val()['accuracy/top1'])
            print(f'{name}, seed {seed}: {scores[-1]:.1f}%', flush=True)
        spread = f'{stdev(scores):.1f}' if len(scores) > 1 else ''
        rows.append((name, ', '.join(f'{s:.1f}' for s in scores), f'{mean(scores):.1f}', spread))
    print(log.table(('route', 'top-1 by seed', 'mean', 'standard deviation'), rows))
