"""Has mmpretrain's inferencers run our networks on their own device, and in eval mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..feed.steps import nested_steps
from ..networks import NetworkStep, steps_in
from ..transforms.base import follow_masks
from . import config_tree


def _pipeline(cfg: Any, model: Any, build: Callable[[Any], Any]) -> Any:
    dataset = (cfg.get('test_dataloader') or {}).get('dataset')
    steps = (s for site in config_tree.sites(dataset, '') for s in nested_steps(site.steps))
    if any(map(config_tree.names_files, steps)):
        cfg = config_tree.detached(cfg)
        config_tree.anchor_paths(cfg)
    pipeline = build(cfg)
    follow_masks(list(steps_in([pipeline])))
    for step in steps_in([pipeline]):
        if isinstance(step, NetworkStep):
            step._device, step._training = model.data_preprocessor.device, False
    return pipeline


compat.build_inferencer_pipelines_with(_pipeline)
