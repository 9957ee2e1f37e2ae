"""How long a resumed, iteration-based run takes to reach its first step."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.hooks import Hook

from mmgpuaug.engine.inspection import quiet_runner

ITERATION = 100_000


class _FirstStep(Hook):
    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.at, runner.train_loop.stop_training = time.perf_counter(), True


def seconds_to_start(cfg: Config, sampler: str) -> tuple[float, float]:
    """From ``train()`` to the first step: of a fresh run, and of one resumed at ``ITERATION``."""
    cfg.train_dataloader.update(num_workers=2, sampler=dict(type=sampler, shuffle=True))
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None, param_scheduler=None)
    cfg.train_cfg = dict(by_epoch=False, max_iters=2 * ITERATION)
    cfg.default_hooks.checkpoint, seconds = None, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / 'far.pth'
        for _ in range(2):
            with quiet_runner(cfg, level='ERROR') as runner:
                runner.register_hook(first := _FirstStep())
                start = time.perf_counter()
                if path.exists():
                    runner.resume(str(path))
                runner.train()
                seconds.append(first.at - start)
                runner.save_checkpoint(folder, path.name, by_epoch=False)
            checkpoint = torch.load(path, weights_only=False)
            checkpoint['meta']['iter'] = ITERATION
            torch.save(checkpoint, path)
    return seconds[0], seconds[1]
