"""Has mmpretrain's inferencers run our networks on their own device, and in eval mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compat import openmmlab
from ..kernels import Kernels, select_kernels
from ..lazy import Run
from ..loader.datasets import adopted
from ..loader.pipeline import Pipeline
from ..loader.recipe import Layout, Recipe
from ..preprocessor.building import nested_steps
from . import config_tree


def _pipeline(cfg: Any, model: Any, build: Callable[[Any], Any]) -> Any:
    dataset = (cfg.get('test_dataloader') or {}).get('dataset')
    steps = (s for site in config_tree.sites(dataset, '') for s in nested_steps(site.steps))
    if any(map(config_tree.names_files, steps)):
        cfg = config_tree.detached(cfg)
        config_tree.anchor_paths(cfg)
    stock = build(cfg)
    pipeline = adopted(stock)
    if not isinstance(pipeline, Pipeline) or not Layout(pipeline.transforms, {}).pauses:
        return stock

    def new_kernels(deep: bool) -> Kernels:
        return select_kernels('auto', model.data_preprocessor.device, deep)

    pipeline.recipe = Recipe('test', pipeline.transforms)
    pipeline.outside = Run(new_kernels=new_kernels, training=False)
    return pipeline


openmmlab.build_inferencer_pipelines_with(_pipeline)
