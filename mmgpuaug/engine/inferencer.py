"""Has mmpretrain's inferencers check our networks, and run them on their device, in eval mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compat import openmmlab
from ..kernels import Kernels, select_kernels
from ..lazy import Run, steps_in
from ..loader.datasets import adopted
from ..loader.pipeline import Pipeline
from ..loader.recipe import Layout, Recipe
from ..preprocessor.building import nested_steps
from . import config_tree
from .network_digests import check_inferencer


def _pipeline(cfg: Any, model: Any, build: Callable[[Any], Any]) -> Any:
    dataset = (cfg.get('test_dataloader') or {}).get('dataset')
    steps = (s for site in config_tree.sites(dataset, '') for s in nested_steps(site.steps))
    if any(map(config_tree.names_files, steps)):
        cfg = config_tree.detached(cfg)
        config_tree.anchor_paths(cfg)
    stock = build(cfg)
    if (cfg.get('gpuaug') or {}).get('match_networks', True):
        own = getattr(model.data_preprocessor, 'networks', ())
        in_use = [*own, *steps_in(getattr(stock, 'transforms', ()))]
        check_inferencer(openmmlab.dataset_meta_of(model), in_use)
    pipeline = adopted(stock)
    if not isinstance(pipeline, Pipeline) or not Layout(pipeline.transforms, {}).pauses:
        return stock

    def new_kernels(deep: bool) -> Kernels:
        return select_kernels('auto', model.data_preprocessor.device, deep)

    pipeline.recipe = Recipe('test', pipeline.transforms)
    pipeline.outside = Run(new_kernels=new_kernels, training=False)
    return pipeline


openmmlab.build_inferencer_pipelines_with(_pipeline)
