"""A run on the flowers whose model takes any views, and mmpretrain's own configs."""

import contextlib
import functools

import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmpretrain.registry import MODELS

from mmgpuaug.compat import openmmlab

from ..support import bases_read_once, flower_config

NORM = dict(mean=[123.0, 116.0, 103.0], std=[58.0, 57.0, 56.0], to_rgb=True)
NEED_NO_PIXELS = {'LoadImageFromFile', 'BEiTMaskGenerator', 'SimMIMMaskGenerator'}


@functools.cache
def shipped_configs():
    """Every config in mmpretrain's wheel that stock can read, by its path there."""
    folder, configs, quickly = openmmlab.stock_folder('configs'), {}, bases_read_once()
    for path in sorted(folder.rglob('*.py')):
        if '_base_' not in path.parts:
            with quickly, contextlib.suppress(ImportError, KeyError, RuntimeError):
                configs[str(path.relative_to(folder))] = Config.fromfile(path)
    return configs


def views_config(data, work_dir, steps, preprocessor=None, workers=0, **rest):
    """`Echo` on eight flowers, in two batches."""
    cfg = flower_config(data, work_dir, steps, workers=workers, samples=(8, 4), **rest)
    cfg.model = dict(type='Echo')
    cfg.data_preprocessor = preprocessor or dict(type='SelfSupDataPreprocessor', **NORM)
    cfg.train_dataloader.batch_size = 4
    for phase in ('val', 'test'):
        cfg[f'{phase}_dataloader'] = cfg[f'{phase}_cfg'] = cfg[f'{phase}_evaluator'] = None
    return cfg


@MODELS.register_module()
class Echo(BaseModel):
    """Takes any input, and edits its last view in place after using the first."""

    def __init__(self, data_preprocessor=None):
        super().__init__(data_preprocessor)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, data_samples, mode):
        loss = (inputs[0] * self.weight).mean()
        if isinstance(inputs, list) and len(inputs) > 1:
            inputs[-1].mul_(1)
        return dict(loss=loss)
