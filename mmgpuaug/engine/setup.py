"""Works out what GpuAugRunner builds from the config that was typed."""

from __future__ import annotations

from collections.abc import Mapping

from mmengine import Config

from ..errors import UsageError
from ..loader import PHASES, phase_of
from ..preprocessor.building import with_from_key
from . import config_tree
from .named_form import NamedForm
from .pipeline_configs import PipelineConfigs, own_collate
from .rewrite import Rewrite


class Setup:
    """The steps stay in their datasets. What changes is the preprocessor and the metrics.

    Attributes:
        cfg: The config to build from.
        hindrance: Why no pixels can wait for the model, if so.
        faults: By its name, what is wrong with a loader. A run may never build that.
    """

    def __init__(self, typed: Config | Mapping) -> None:
        rewrite = Rewrite(typed)
        self.cfg, self.hindrance = rewrite.cfg, rewrite.hindrance
        self.faults: dict[str, UsageError] = {}
        for feed in config_tree.feeds(self.cfg):
            try:
                _prepare(rewrite, feed)
            except UsageError as error:
                if phase_of(feed.name) not in PHASES:
                    raise
                self.faults[feed.name] = error
        rewrite.write_metrics()
        if not self.hindrance:
            rewrite.write_preprocessor()


def _prepare(rewrite: Rewrite, feed: config_tree.Feed) -> None:
    if rewrite.library != 'mmpretrain':
        return
    reader = PipelineConfigs(rewrite.scope, rewrite.pipelines)
    # A retrieval model builds its gallery's loader itself, with the stock Runner's code. And a
    # batch cannot hold samples of both forms.
    if feed.name == 'prototype' or any(map(reader.raw_packs, feed.sites)):
        NamedForm(rewrite, feed, stock_loader=feed.name == 'prototype').write()
    for site in feed.sites:
        reader.check_order(site)
        reader.check_arguments(site)
        if rewrite.hindrance:
            reader.mention_targets_left(site.steps, site)
        elif not own_collate(feed.loader):
            reader.check_size(site)
        site.holder[site.key] = with_from_key(site.holder[site.key])
