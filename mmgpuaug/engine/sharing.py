"""Lets the loaders of a run share a user's step that uses CUDA, so that its network exists once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ..feed import FeedLoader, pipelines_of
from ..feed.cuda_use import users_steps
from ..feed.steps import lookup, nested_steps
from ..networks import BuiltSteps, steps_in
from . import config_tree


def with_built_steps(dataset: Any, built: BuiltSteps) -> Any:
    """The dataset's config, with the steps that an earlier loader has built in their places."""
    if not any(built.find(step) is not None for step in _configs(dataset)):
        return dataset
    dataset = config_tree.detached(dict(dataset=dataset)).dataset
    for config in list(_configs(dataset)):
        step = built.find(config)
        if step is not None:
            config.clear()
            config['type'] = lambda step=step: step  # mmengine copies all but functions
    return dataset


def remember_cuda_steps(dataset: Any, loader: FeedLoader, scope: str | None) -> None:
    """Note the config that each of the loader's CUDA steps was built from."""
    on_cuda = {id(inner) for step in loader.cuda_steps() for inner in users_steps(step)}
    if not on_cuda:
        return
    configs, steps = defaultdict(list), defaultdict(list)
    for config in _configs(dataset):
        configs[lookup(config, scope=scope)].append(config)
    for step in steps_in(pipelines_of(loader.dataset)):
        steps[type(step)].append(step)
    for kind in (kind for kind in steps if len(steps[kind]) == len(configs[kind])):
        for config, step in zip(configs[kind], steps[kind], strict=True):
            if id(step) in on_cuda:
                loader.options.built.share(config, step)


def _configs(dataset: Any) -> Iterator[Any]:
    steps = (step for site in config_tree.sites(dataset, '') for step in nested_steps(site.steps))
    return (step for step in steps if isinstance(step, Mapping))
