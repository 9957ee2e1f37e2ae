"""An mmseg or mmdet config as a step's network. The registries of its scope build it."""

from __future__ import annotations

import os
from typing import Any

import torch
from mmengine import ConfigDict
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import BaseDataElement
from torch import nn

from ..compat.config_files import read_config_file
from ..errors import UsageError
from .factories import is_reference


def is_config(model: Any) -> bool:
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else ''
    return path.endswith(('.py', '.yaml', '.yml', '.json')) and not is_reference(path)


class ConfiguredModel(nn.Module):
    """Takes BGR images as they are, which the model's own preprocessor then normalises.

    It returns a segmentor's logits, or a detector's boxes as torchvision's detectors do.

    Attributes:
        settings: The model's config, with its bases merged in.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        if not os.path.isfile(path):
            raise UsageError(f"model={path!r} is no file. For a class in it, write '{path}:NAME'.")
        cfg = read_config_file(path)
        if 'model' not in cfg:
            raise UsageError(
                f"model={path!r} is no config with a model. For a class in it, write '{path}:NAME'."
            )
        self.path, self.settings = path, cfg.model.to_dict()
        if cfg.get('data_preprocessor') is not None:
            self.settings.setdefault('data_preprocessor', cfg.data_preprocessor.to_dict())
        with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
            self.model = MODELS.build(ConfigDict(self.settings))

    def forward(self, images: torch.Tensor) -> Any:
        if self.model.data_preprocessor.device != images.device:  # only the model's `to` tells it
            self.model.to(images.device)
        size = tuple(images.shape[2:])
        facts = dict(ori_shape=size, img_shape=size, scale_factor=(1.0, 1.0))
        samples = [BaseDataElement(metainfo=facts) for _ in images]
        results = self.model.test_step(dict(inputs=list(images), data_samples=samples))
        if 'seg_logits' in results[0]:
            logits = torch.stack([one.seg_logits.data for one in results])
            return logits if logits.shape[1] > 1 else logits.logit(eps=1e-6)  # it took the sigmoid
        if 'pred_instances' not in results[0]:
            raise UsageError(f'model={self.path!r} is neither a segmentor nor a detector.')
        found = (one.pred_instances for one in results)
        return [dict(boxes=one.bboxes, scores=one.scores, labels=one.labels) for one in found]
