"""Works out what GpuAugRunner builds from the config that was typed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine import Config

from ..feed.split import Row
from ..feed.steps import lookup, nested_steps, type_name
from ..networks import HostStep
from ..transforms import TWINS, DeviceTransform
from . import config_tree
from .offload import rewrite_of


class Setup:
    """The steps stay in their datasets. What changes is the preprocessor and the metrics.

    Attributes:
        cfg: The config to build from.
        explicit: The same config in the explicit form, for loaders that can take no other.
        rows: The table of where each step runs.
        hindrance: Why no step can move, if so.
        faults: By phase, what is wrong with its loader.
    """

    def __init__(self, typed: Config | Mapping) -> None:
        rewrite = rewrite_of(typed, for_runner=True)
        given = set(rewrite.pipelines)
        rewrite.run()
        self.explicit, self.hindrance = rewrite.cfg, rewrite.hindrance
        self.rows, self.pipelines, self.faults = rewrite.rows, rewrite.pipelines, rewrite.faults
        self.cfg, typed = config_tree.detached(self.explicit), config_tree.detached(typed)
        config_tree.anchor_paths(typed)
        for feed, before in zip(*map(config_tree.feeds, (self.cfg, typed)), strict=True):
            # A retrieval model builds its gallery's loader itself, with the stock Runner's code.
            if feed.name == 'prototype' or pipeline_names(before):
                given |= pipeline_names(feed)
                continue
            for site, original in zip(feed.sites, before.sites, strict=True):
                site.holder[site.key] = original.steps
                _name_twins(original.steps, typed.get('default_scope'))
        if not self.hindrance:
            preprocessor = config_tree.preprocessor_holders(self.cfg)[0]['data_preprocessor']
            preprocessor['pipelines'] = {k: v for k, v in self.pipelines.items() if k in given}

    def rows_of(self, phase: str) -> list[Row]:
        return [row for row in self.rows if row.pipeline.partition(',')[0] == phase]


def pipeline_names(feed: config_tree.Feed) -> set[str]:
    """The preprocessor's pipelines that a feed's PackRawInputs name."""
    steps = [step for site in feed.sites for step in nested_steps(site.steps)]
    packs = [step for step in steps if type_name(step) == 'PackRawInputs']
    return {pack['pipeline'] if isinstance(pack, Mapping) else pack.pipeline for pack in packs}


def _name_twins(steps: Any, scope: Any, every: bool = False) -> None:
    """A stock step becomes its twin once it is built, except in two cases.

    It cannot be built with ``from_key``, and it cannot be found inside a user's DeviceTransform.
    """
    for step in [step for step in nested_steps(steps) if isinstance(step, Mapping)]:
        found = lookup(step, scope=scope)
        if found in TWINS and (every or 'from_key' in step):
            step['type'] = f'mmgpuaug.{type_name(step)}'  # type: ignore[index]
            if isinstance(step.get('policies'), str):  # these have no configs to rename
                step['_scope_'] = 'mmgpuaug'  # type: ignore[index]
        elif (
            isinstance(found, type)
            and issubclass(found, DeviceTransform)
            and not issubclass(found, HostStep)
        ):
            inside = [step.get('transforms'), step.get('policies')]
            _name_twins(inside, step.get('_scope_', scope), every or found not in TWINS.values())
