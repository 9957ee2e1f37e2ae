"""The guard cuts workers, and never restarts those that may hold a generator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.registry import TRANSFORMS

from ..support import Watch, flower_config
from .test_workers import RESIZE, ROOMY, guarded


@TRANSFORMS.register_module()
class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, results):
        results['img'] = results['img'] // 2 + np.uint8(self.rng.integers(128))
        return results


ALBU = dict(type='Albu', transforms=[dict(type='RandomBrightnessContrast', p=1.0)])


@pytest.mark.parametrize('step', [dict(type='OwnGenerator'), ALBU], ids=['own', 'albumentations'])
def test_each_epoch_draws_afresh_when_persistent_workers_are_cut(data, tmp_path, step):
    cfg = flower_config(data, tmp_path, [RESIZE, step], workers=3, samples=(8, 4))
    cfg.train_dataloader.persistent_workers = cfg.val_dataloader.persistent_workers = True
    cfg.train_dataloader.sampler.shuffle, cfg.train_cfg.max_epochs, watch = False, 2, Watch()
    loader = guarded(cfg, replace(ROOMY, cores=2), watch).train_dataloader
    assert loader.num_workers == 2 and loader.persistent_workers
    assert not torch.equal(*watch.inputs(True))
