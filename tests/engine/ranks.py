"""What each of two gloo ranks runs for test_distributed.py. It saves what it saw."""

import sys
from pathlib import Path

import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.registry import MODELS

from ..conftest import DATA
from ..support import BrightNet, Watch, bright_crop, build, flower_config

RESIZE = dict(type='Resize', scale=16)


@MODELS.register_module()
class NoNorm(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 32, 3)

    def forward(self, images):
        return (super().forward(images).tanh(),)


class Gradients(Hook):
    def before_train(self, runner):
        self.steps, self.network_runs = [], []
        runner.optim_wrapper.optimizer.register_step_pre_hook(
            lambda *_: self.steps.append(
                torch.cat([p.grad.flatten().cpu() for p in runner.model.parameters()])
            )
        )

    def before_train_epoch(self, runner):
        self.before = BrightNet.seen

    def after_train_epoch(self, runner):
        self.network_runs.append(BrightNet.seen - self.before)


def gradients(folder, **changes):
    """Two epochs of 21 samples in global batches of 8."""
    changes = {'model.backbone.type': 'NoNorm', 'train_cfg.max_epochs': 2, **changes}
    crop = bright_crop(cache=str(folder / 'boxes.npz'))
    cfg = flower_config(DATA, folder, [crop, RESIZE], samples=(21, 4), **changes)
    cfg.auto_scale_lr = dict(enable=True, base_batch_size=16)
    hook, watch = Gradients(), Watch()
    build(cfg, hook, watch).train()
    batches = [[s.sample_idx for s in batch] for training, _, batch in watch.batches if training]
    return dict(steps=hook.steps, network_runs=hook.network_runs, batches=batches)


def draws(folder):
    """Every sample is the same photograph, so only the draws differ."""
    cfg = flower_config(DATA, folder, launcher='pytorch', **{'train_cfg.max_epochs': 2})
    cfg.train_dataloader.dataset.indices = [0] * 8
    watch = Watch()
    build(cfg, watch).train()
    return torch.cat(watch.inputs(True)).cpu()


def validation(folder, **changes):
    """101 samples; the second rank runs out of memory on more than three at a time."""

    def greedy(_, inputs):
        if get_rank() == 1 and len(inputs[0]) > 3:
            raise torch.OutOfMemoryError('CUDA out of memory')

    cfg = flower_config(DATA, folder, samples=(8, 101), **changes)
    cfg.val_evaluator = [
        cfg.val_evaluator,
        dict(type='SingleLabelMetric', items=('support', 'recall'), average=None),
    ]
    runner = build(cfg)
    getattr(runner.model, 'module', runner.model).backbone.register_forward_pre_hook(greedy)
    return runner.val()


if __name__ == '__main__':
    folder = Path(sys.argv[1])
    seen = dict(
        gradients=gradients(folder / 'two', launcher='pytorch', gpuaug=dict(batch_alloc=[6, 2])),
        draws=[draws(folder / 'draws') for _ in range(2)],
        validation=validation(folder / 'val', launcher='pytorch'),
    )
    torch.save(seen, folder / f'{get_rank()}.pt')
