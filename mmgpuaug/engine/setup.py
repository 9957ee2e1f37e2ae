"""Works out what GpuAugRunner builds from the config that was typed."""

from __future__ import annotations

from collections.abc import Mapping

from mmengine import Config

from ..errors import UsageError
from ..preprocessor.building import with_from_key
from . import config_tree
from .explicit_form import write_explicit
from .pipeline_configs import PipelineConfigs
from .rewrite import Rewrite


class Setup:
    """The steps stay in their datasets. What changes is the preprocessor and the metrics.

    Attributes:
        cfg: The config to build from.
        hindrance: Why no pixels can wait for the model, if so.
        faults: By phase, what is wrong with its loader. A run may never build that.
    """

    def __init__(self, typed: Config | Mapping) -> None:
        rewrite = Rewrite(typed)
        self.cfg, self.hindrance = rewrite.cfg, rewrite.hindrance
        self.faults: dict[str, UsageError] = {}
        for feed in config_tree.feeds(self.cfg):
            try:
                _prepare(rewrite, feed)
            except UsageError as error:
                if feed.name not in config_tree.PHASES:
                    raise
                self.faults[feed.name] = error
        rewrite.write_metrics()
        if not self.hindrance:
            rewrite.write_preprocessor()


def _prepare(rewrite: Rewrite, feed: config_tree.Feed) -> None:
    reader = PipelineConfigs(rewrite.scope, rewrite.pipelines)
    # A retrieval model builds its gallery's loader itself, with the stock Runner's code. And a
    # batch cannot hold samples of both forms.
    if feed.name == 'prototype' or any(map(reader.raw_packs, feed.sites)):
        write_explicit(rewrite, feed, stock_loader=feed.name == 'prototype')
    for site in feed.sites:
        reader.check(site)
        site.holder[site.key] = with_from_key(site.holder[site.key])
