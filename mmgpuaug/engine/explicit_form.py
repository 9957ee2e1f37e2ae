"""What the two explicit forms share. They work under the stock Runner too."""

from __future__ import annotations

from typing import Any

from mmpretrain.registry import DATASETS

from ..errors import type_name
from ..lazy.record import Place, Row
from ..loader.datasets import sees_its_samples
from ..preprocessor.building import lookup
from .config_tree import Feed, Site, dataset_configs
from .pipeline_configs import PipelineConfigs, own_collate
from .rewrite import Rewrite


class StaysStockError(Exception):
    """Its text says why nothing of a loader can move."""


class ExplicitForm(PipelineConfigs):
    """Rewrites the pipelines of one loader. There is a subclass for each form.

    Args:
        stock_loader: Whether stock's loader will run them, in whose workers no sample can pause.
    """

    def __init__(self, rewrite: Rewrite, feed: Feed, stock_loader: bool = True) -> None:
        super().__init__(rewrite.scope, rewrite.pipelines)
        self.cfg, self.hindrance, self.feed = rewrite.cfg, rewrite.hindrance, feed
        self.stock_loader = stock_loader

    def write(self) -> list[Row]:
        """Rewrite all or none, since a batch is packed or it is not. Returns the table's lines."""
        todo, rows = [site for site in self.feed.sites if not self.is_written(site)], []
        for site in todo:
            self.check_order(site)
        try:
            if reason := self.hindrance or own_collate(self.feed.loader) or self._own_dataset():
                raise StaysStockError(reason)
            pipelines = list(map(self.rewritten, todo))
        except StaysStockError as stays:
            for site in todo:
                self.check_staying(site.steps, site, f'nothing moves: {stays}')
                rows.append(Row(self.feed.name, 'every step', Place.WORKERS, str(stays)))
        else:
            for site, steps in zip(todo, pipelines, strict=True):
                self.replace(site, steps)
        for site in filter(self.is_written, self.feed.sites):
            self.check(site)
            rows += self.rows(site)
        return rows

    def is_written(self, site: Site) -> bool:
        """Whether the pipeline is in this form."""
        raise NotImplementedError

    def rewritten(self, site: Site) -> Any:
        """What :meth:`replace` needs. It moves nothing, and may raise StaysStockError."""
        raise NotImplementedError

    def replace(self, site: Site, rewritten: Any) -> None:
        raise NotImplementedError

    def check(self, site: Site) -> None:
        """Refuse a pipeline in this form that cannot work, whoever has written it."""

    def rows(self, site: Site) -> list[Row]:
        """The table's lines for a pipeline in this form."""
        raise NotImplementedError

    def dataset_of(self, site: Site) -> Any:
        return lookup(site.holder, DATASETS, self.scope) if 'type' in site.holder else None

    def check_staying(self, steps: list, site: Site, why: str) -> None:
        """Look at those of a pipeline's steps that stay in the workers, for the reason given."""
        if not self.stock_loader:
            return
        self.mention_targets_left(steps, site)
        if (self.feed.loader or {}).get('num_workers'):
            self.check_workers(steps, site.path, why)

    def _own_dataset(self) -> str:
        """If a dataset of the user's would get samples whose steps have yet to run, words for that.

        With a network, or with this form typed already, there is no stock pipeline to stay with.
        """
        if any(self.is_written(site) or self.networks(site.steps) for site in self.feed.sites):
            return ''
        for config, _ in dataset_configs((self.feed.loader or {}).get('dataset')):
            if sees_its_samples(lookup(config, DATASETS, self.scope)):
                return f'{type_name(config)} may read its samples, which only GpuAugRunner allows'
        return ''
