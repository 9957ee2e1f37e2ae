"""Lets the loaders of a run share a user's step that uses CUDA, so that its network exists once."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.hooks import Hook

from ..bindings import BuiltSteps
from ..loader import Loader
from ..loader.cuda_use import holds_cuda, users_steps
from ..preprocessor.building import lookup, nested_steps
from ..tuning.fork import held_network
from . import config_tree


class SharedSteps(Hook):
    """Gives each loader a copy of such a step, with its own settings and the same network.

    So a hook that edits the training's step leaves validation alone, as in stock.
    """

    def __init__(self) -> None:
        self.built = BuiltSteps()
        self._copies: dict[int, list[Any]] = defaultdict(list)

    def put_into(self, dataset: Any) -> Any:
        """The dataset's config, with the steps that an earlier loader has built in their places."""
        if not any(self.built.find(step) is not None for step in _configs(dataset)):
            return dataset
        dataset = config_tree.detached(dict(dataset=dataset)).dataset
        for config in list(_configs(dataset)):
            first = self.built.find(config)
            if first is not None:
                config.clear()
                config['type'] = lambda first=first: self._copy(first)  # mmengine copies a partial
        return dataset

    def remember(self, dataset: Any, loader: Loader, scope: str | None) -> None:
        """Note the config that each of the loader's CUDA steps was built from."""
        on_cuda = {id(inner) for step in loader.cuda_steps() for inner in users_steps(step)}
        if not on_cuda:
            return
        configs, steps = defaultdict(list), defaultdict(list)
        for config in _configs(dataset):
            configs[lookup(config, scope=scope)].append(config)
        for step in loader.steps():
            steps[type(step)].append(step)
        for kind in (kind for kind in steps if len(steps[kind]) == len(configs[kind])):
            for config, step in zip(configs[kind], steps[kind], strict=True):
                if id(step) in on_cuda and self.built.find(config) is None:
                    self._copies[id(self.built.share(config, _with_own_settings(step)))] = [step]

    def before_val(self, runner: Any) -> None:
        """A step may build its network when it is first called. The other copies then get that."""
        for copies in self._copies.values():
            states = [getattr(step, '__dict__', {}) for step in copies]
            for source, target in itertools.permutations(states, 2):
                missing = {k: value for k, value in source.items() if target.get(k) is None}
                target.update(
                    {
                        k: v
                        for k, v in missing.items()
                        if held_network(v) is not None or holds_cuda(v)
                    }
                )

    before_test = before_val

    def _copy(self, first: Any) -> Any:
        self._copies[id(first)].append(_with_own_settings(first))
        return self._copies[id(first)][-1]


def _with_own_settings(step: Any) -> Any:
    own = copy.copy(step)
    state = getattr(own, '__dict__', {})
    state.update({key: value.copy() for key, value in state.items() if type(value) in (list, dict)})
    return own


def _configs(dataset: Any) -> Iterator[Any]:
    steps = (step for site in config_tree.sites(dataset, '') for step in nested_steps(site.steps))
    return (step for step in steps if isinstance(step, Mapping))
