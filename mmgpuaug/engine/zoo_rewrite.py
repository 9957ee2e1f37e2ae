"""Rewrites an mmseg or mmdet config."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.registry import DATASETS, MODELS, TRANSFORMS, DefaultScope

from ..errors import StaysStockError
from ..feed.split import Row
from ..feed.steps import lookup, nested_steps, type_name
from ..zoos import DeferPixels
from ..zoos.deferring import DeferringDataset
from ..zoos.split import MODULES, TracedSplit, Unbuilt, is_known, load_twins
from ..zoos.twins import HOLDERS, MIXING_DATASETS, TRACING_TWINS
from . import config_tree
from .config_tree import Feed, Site
from .rewrite import Rewrite, check_collate


class ZooRewrite(Rewrite):
    """For GpuAugRunner it leaves the pipelines as they are, and only says where their steps run."""

    def _hindrance(self) -> str:
        if not isinstance(config_tree.inner_model(self.cfg), Mapping):
            return 'the config has no model config'
        given = config_tree.preprocessor_holders(self.cfg)[0].get('data_preprocessor') or {}
        if not self.options.offload:
            return 'gpuaug.offload is False'
        if not isinstance(given, Mapping) or 'type' not in given:
            return "the config does not give its data_preprocessor's type"
        library = config_tree.library_of(self.cfg)
        self._zoo = zoo = importlib.import_module(MODULES[library])
        if lookup(given, MODELS, self.scope) not in (zoo.STOCK_PREPROCESSOR, zoo.PREPROCESSOR):
            return f'the model uses {type_name(given)}'
        self._preprocessor = zoo.PREPROCESSOR
        return ''

    def run(self) -> None:
        self._moved = False
        super().run()
        if self._moved and not self.for_runner:
            self._write_preprocessor()
            config_tree.add_our_import(self.cfg, self._zoo.__name__)

    def _move(self, feed: Feed) -> None:
        kinds = [
            lookup(s.holder, DATASETS, self.scope) if 'type' in s.holder else None
            for s in feed.sites
        ]
        if any(map(_is_explicit, feed.sites, kinds)):
            self._moved = True
            self.rows.append(Row(feed.name, 'the steps of the explicit form', 'device'))
            return
        mixing = [s for s, kind in zip(feed.sites, kinds, strict=True) if kind in MIXING_DATASETS]
        plain = [site for site in feed.sites if not any(site is one for one in mixing)]
        try:
            if self.hindrance:
                raise StaysStockError(self.hindrance)
            if feed.name == 'test' and not self.for_runner:
                raise StaysStockError("the library's inferencers and test.py edit this pipeline")
            check_collate(feed.loader)
            splits = [self._split(site, mixing) for site in plain]
        except StaysStockError as reason:
            self.rows.append(Row(feed.name, 'every step', 'workers', str(reason)))
            return
        for site, split in zip(plain, splits, strict=True):
            self.rows += split.rows(feed.name)
            self._moved = True
            if not (self.for_runner or _around(site, mixing)):
                start, steps = len(split.head), site.steps
                site.holder[site.key] = [
                    *steps[:start],
                    dict(type='DeferPixels', transforms=steps[start:]),
                ]
        for site in () if self.for_runner else mixing:
            site.holder['type'] = 'DeferringMixDataset'

    def _split(self, site: Site, mixing: Sequence[Site]) -> TracedSplit:
        following = [step for outer in _around(site, mixing) for step in outer.steps]
        return TracedSplit.of(
            *([self._step(one) for one in steps] for steps in (site.steps, following))
        )

    def _step(self, config: Any) -> Any:
        """Only a step whose arguments count is built. Another may need a package, or a download."""
        if not isinstance(config, Mapping):
            return config
        kinds = [lookup(step, TRANSFORMS, self.scope) for step in nested_steps(config)]
        for kind in kinds:
            load_twins(kind)
        if kinds[0] in TRACING_TWINS or (kinds[0] in HOLDERS and all(map(is_known, kinds))):
            with DefaultScope.overwrite_default_scope(self.scope):
                return TRANSFORMS.build(copy.deepcopy(config))
        return Unbuilt(kinds[0], type_name(config))


def _around(site: Site, mixing: Sequence[Site]) -> list[Site]:
    """Those of the mixing datasets that hold the site's, from the inside out."""
    return [one for one in mixing[::-1] if site.path.startswith(one.path.removesuffix('pipeline'))]


def _is_explicit(site: Site, dataset: Any) -> bool:
    deferring = isinstance(dataset, type) and issubclass(dataset, DeferringDataset)
    return deferring or any(type_name(step) == DeferPixels.__name__ for step in site.steps)
