"""A step's network from OpenMMLab: a registered model, or an mmseg or mmdet config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from mmengine import ConfigDict
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import CheckpointLoader
from mmengine.structures import BaseDataElement
from torch import nn

from ..compat import openmmlab
from ..compat.config_files import read_config_file
from ..errors import UsageError
from ..networks import library
from .uncropping import hook_dense_models


def users_scope() -> str:
    """The scope of the user's config. Ours is in force only where a step has named it."""
    scope = getattr(DefaultScope.get_current_instance(), 'scope_name', None)
    return 'mmpretrain' if scope in (None, 'mmgpuaug') else scope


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


class _OpenMMLab(library.Library):
    def registered_model(self, config: Mapping[str, Any]) -> Any:
        try:
            with DefaultScope.overwrite_default_scope(users_scope()):
                return MODELS.build(dict(config))
        except KeyError as error:
            if 'registry' not in str(error) and 'type' in config:
                raise
            raise UsageError(
                f'{config.get("type")!r} is not a registered model. Register it in MODELS and '
                "list its module in custom_imports, or write type='package.module:name'."
            ) from error

    def configured_model(self, path: str) -> nn.Module:
        return ConfiguredModel(path)

    def allow_checkpoints(self) -> None:
        openmmlab.allow_mmengine_checkpoints()

    def download_checkpoint(self, address: str) -> Any:
        if address.startswith(('http://', 'https://')):  # mmengine would unpickle anything
            return super().download_checkpoint(address)
        return CheckpointLoader.load_checkpoint(address, map_location='cpu')

    def hook_dense_models(self) -> bool:
        return hook_dense_models()


library.current = _OpenMMLab()
