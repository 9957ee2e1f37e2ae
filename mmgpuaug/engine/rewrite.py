"""Rewrites an mmpretrain config."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmengine import Config
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.registry import FUNCTIONS
from mmpretrain import models
from mmpretrain.datasets import CIFAR10, MNIST, PackInputs
from mmpretrain.registry import DATASETS, METRICS, MODELS

from .. import compat, log
from ..errors import StaysStockError, UsageError
from ..feed.split import Row, Split
from ..feed.steps import lookup, nested_steps, type_name
from ..preprocessor import GpuDataPreprocessor
from ..zoos import GpuSelfSupDataPreprocessor, GpuTwoNormDataPreprocessor
from . import config_tree
from .config_split import ConfigSplitter
from .config_tree import Feed, Site
from .heads import label_options
from .metrics import STREAMING_TWINS
from .options import Options

# Models whose default preprocessor is ClsDataPreprocessor.
_CLASSIFIERS = (
    models.ImageClassifier,
    models.TimmClassifier,
    models.HuggingFaceClassifier,
    models.ImageToImageRetriever,
)
_PREPROCESSORS = {
    models.ClsDataPreprocessor: GpuDataPreprocessor,
    models.SelfSupDataPreprocessor: GpuSelfSupDataPreprocessor,
    models.TwoNormDataPreprocessor: GpuTwoNormDataPreprocessor,
}
_CLASSIFICATION_DATASETS = ('mmpretrain.datasets.', 'mmgpuaug.files.')


class Rewrite:
    """Turns ``cfg`` itself into the explicit form.

    Args:
        for_runner: Whether GpuAugRunner builds it, whose loaders give up workers if they must.

    Attributes:
        faults: For that runner, by phase, what is wrong with a loader. A run may never build it.
    """

    def __init__(self, cfg: Config, for_runner: bool = False) -> None:
        self.cfg, self.options, self.for_runner = cfg, Options.of(cfg), for_runner
        config_tree.anchor_paths(cfg)
        self.scope = cfg.get('default_scope')
        self.rows: list[Row] = []
        self.faults: dict[str, UsageError] = {}
        self.pipelines: dict[str, list] = {}
        self.splitter = ConfigSplitter(self.scope, self.pipelines)
        self._preprocessor: Any = None  # the class of ours that takes the stock one's place
        self.hindrance = self._hindrance()

    def run(self) -> None:
        feeds = list(config_tree.feeds(self.cfg))
        for feed in feeds:
            try:
                self._move(feed)
            except UsageError as error:
                if not (self.for_runner and feed.name in config_tree.PHASES):
                    raise
                self.faults[feed.name] = error
        if self.options.streaming_metrics and (self.for_runner or not self.hindrance):
            for key in ('val_evaluator', 'test_evaluator'):
                config_tree.rewrite_metrics(self.cfg.get(key), self._stream)
        if self.hindrance:
            if unused := list(self.options.of_preprocessor()):
                log.warn_once(f'gpuaug.{unused[0]} has no effect, since {self.hindrance}.')
            return
        for feed in feeds:
            if feed.loader is not None:
                compat.drop_idle_worker_options(feed.loader)
        if self.pipelines or self.for_runner:
            self._write_preprocessor()
        if self.splitter.networks(list(self.pipelines.values())):
            hooks = list(self.cfg.get('custom_hooks') or ())
            if not any(type_name(hook) == 'ModelCropHook' for hook in hooks):
                self.cfg.custom_hooks = [*hooks, dict(type='ModelCropHook')]
        config_tree.add_our_import(self.cfg)

    def _hindrance(self) -> str:
        """Why nothing can move, if so. Also finds the preprocessor and its pipelines."""
        model = config_tree.inner_model(self.cfg)
        if not isinstance(model, Mapping):
            return 'the config has no model config'
        given = [
            h.get('data_preprocessor') or {} for h in config_tree.preprocessor_holders(self.cfg)
        ]
        if not isinstance(given[0], Mapping):
            return 'the data_preprocessor is an object, not a config'
        for one in reversed(given):
            self.pipelines.update(one.get('pipelines') or {})
        if not self.options.offload:
            return 'gpuaug.offload is False'
        if 'type' in given[0]:
            kind = lookup(given[0], MODELS, self.scope)
            self._preprocessor = (
                kind if kind in _PREPROCESSORS.values() else _PREPROCESSORS.get(kind)
            )
            return '' if self._preprocessor else f'the model uses {type_name(given[0])}'
        kind = lookup(model, MODELS, self.scope)
        # A subclass with its own __init__ may choose another preprocessor.
        init = getattr(kind, '__init__', None)
        if isinstance(kind, type) and issubclass(kind, models.BaseSelfSupervisor):
            if init.__module__.startswith('mmpretrain.'):
                self._preprocessor = GpuSelfSupDataPreprocessor
                return ''
            return f"{type_name(model)} is no stock model; opt in with its preprocessor's type"
        if any(init is cls.__init__ for cls in _CLASSIFIERS):
            self._preprocessor = GpuDataPreprocessor
            return ''
        return f'{type_name(model)} is no stock classifier; opt in with a GpuDataPreprocessor'

    def _move(self, feed: Feed) -> None:
        for site in feed.sites:
            self.splitter.check_order(site.steps, site.path)
        done = [site for site in feed.sites if self.splitter.is_packed_raw(site.steps)]
        todo = [site for site in feed.sites if site not in done]
        for site in done:
            self._report_done(feed, site)
        try:
            if self.hindrance:
                raise StaysStockError(self.hindrance)
            check_collate(feed.loader)
            splits = [self.splitter.split(site.steps, site.path) for site in todo]
            if not self.for_runner:
                self._check_deep(splits)
        except StaysStockError as reason:  # for all of the feed: a batch is either packed or not
            for site in todo:
                self._check_workers(feed, site.steps, site.path, f'nothing moves: {reason}')
                self.splitter.mention_targets_left(site.steps, site.steps, site.path)
                self.rows.append(Row(feed.name, 'every step', 'workers', str(reason)))
            return
        for site, split in zip(todo, splits, strict=True):
            self.splitter.mention_targets_left(site.steps, split.head, site.path)
            self._write(feed.name, site, split)

    def _check_deep(self, splits: list[Split]) -> None:
        """The explicit form packs each sample on its own, and cannot then make a stock batch."""
        tails = [step for split in splits for tail, _ in split.views for step in tail]
        deep = any(self.splitter.may_load_deep(step) for split in splits for step in split.head)
        if (
            deep
            and not self.splitter.networks(tails)
            and (len(splits) > 1 or any(map(self.splitter.needs_8_bits, tails)))
        ):
            raise StaysStockError(
                'its images may be 16-bit or float, with a colour step or a second pipeline, which '
                'only GpuAugRunner moves'
            )

    def _check_workers(self, feed: Feed, steps: list, path: str, why: str) -> None:
        lenient = self.for_runner and feed.name != 'prototype'
        if not lenient and (feed.loader or {}).get('num_workers'):
            self.splitter.check_workers(steps, path, why)

    def _keep_results(self, pack: Any) -> None:
        if any(map(self.splitter.is_hosted, self.pipelines[pack['pipeline']])):
            pack['keep_results'] = True

    def _write(self, name: str, site: Site, split: Split) -> None:
        original = site.steps
        dataset = lookup(site.holder, DATASETS, self.scope) if 'type' in site.holder else None
        arrays = isinstance(dataset, type) and issubclass(dataset, CIFAR10 | MNIST)
        known = split.known or (arrays and not split.head)
        packs = [self._pack(name, tail, pack, known) for tail, pack in split.views]
        library = getattr(dataset, '__module__', '').startswith(_CLASSIFICATION_DATASETS)
        if len(split.head) > 1 or not library:  # there may be targets, which stock drops unasked
            for pack, (_, given) in zip(packs, split.views, strict=True):
                if type_name(given) != 'PackRawInputs':
                    pack.setdefault('algorithm_keys', ())
        last = dict(type='TestTimeAug', transforms=[packs]) if split.tta else packs[0]
        site.holder[site.key] = [*split.head, *split.lifted, last]
        for alias in ('train_pipeline', 'val_pipeline', 'test_pipeline'):  # what people read
            if self.cfg.get(alias) == original and name in (alias.partition('_')[0], 'val'):
                self.cfg[alias] = site.steps
        self._report(name, split, packs)

    def _pack(self, name: str, tail: list, stock_pack: Any, known: bool) -> dict:
        pack = {k: v for k, v in dict.items(stock_pack) if k not in ('_scope_', 'input_key')}
        pack.update(type='PackRawInputs', pipeline=self._register(name, tail))
        self._keep_results(pack)
        keys = list(pack.get('meta_keys', PackInputs.DEFAULT_META_KEYS))
        wanted = [step['from_key'] for step in nested_steps(tail) if step.get('from_key')]
        if not set(wanted) <= {*keys, *(pack.get('algorithm_keys') or ())}:
            pack['meta_keys'] = tuple(dict.fromkeys(keys + wanted))
        if type_name(stock_pack) == 'PackRawInputs':
            pack.pop('fallback', None)
            return pack
        if not known and not self.splitter.networks(tail):
            pack['fallback'] = [*tail, stock_pack]
        return pack

    def _register(self, name: str, tail: list) -> str:
        """The name of a device pipeline with these steps. Training shares with nothing."""
        steps = self.splitter.on_device(tail)
        for known, existing in self.pipelines.items():
            if existing == steps and known.startswith('train') == name.startswith('train'):
                return known
        names = itertools.chain([name], (f'{name}_{number}' for number in itertools.count(2)))
        free = next(one for one in names if one not in self.pipelines)
        self.pipelines[free] = steps
        return free

    def _report_done(self, feed: Feed, site: Site) -> None:
        *head, last = site.steps
        packs = last['transforms'][0] if 'transforms' in last else [last]
        names = [
            pack.get('pipeline') for pack in packs if pack.get('pipeline') not in self.pipelines
        ]
        if names:
            raise UsageError(
                f'{site.path}: PackRawInputs names the pipeline {names[0]!r}, and the '
                f"model's data_preprocessor has {list(self.pipelines)}. Add it to pipelines; a "
                'data_preprocessor inside model hides the top-level one.'
            )
        why = 'it comes before a PackRawInputs that the config already has'
        self._check_workers(feed, head, site.path, why)
        for pack in packs:
            self._keep_results(pack)
        self._report(feed.name, Split(head, why=why), packs)

    def _report(self, name: str, split: Split, packs: list) -> None:
        views = [(self.pipelines[pack['pipeline']], pack) for pack in packs]
        self.rows += self.splitter.rows(name, replace(split, views=views))

    def _stream(self, metric: Any) -> None:
        twin = STREAMING_TWINS.get(lookup(metric, METRICS, self.scope))
        if twin is not None:
            metric['type'] = twin.__name__

    def _write_preprocessor(self) -> None:
        holder = config_tree.preprocessor_holders(self.cfg)[0]
        preprocessor = dict(dict.items(holder.get('data_preprocessor') or {}))
        preprocessor.update(type=self._preprocessor.__name__, pipelines=self.pipelines)
        preprocessor.update(self.options.of_preprocessor())
        if self._preprocessor is GpuDataPreprocessor:
            preprocessor.update(label_options(self.cfg, preprocessor))
        elif preprocessor.pop('mix_per_image', None):
            log.warn_once('gpuaug.mix_per_image has no effect, since the model mixes no batches.')
        holder['data_preprocessor'] = preprocessor


def check_collate(loader: Any) -> None:
    collate = (loader or {}).get('collate_fn')
    kind = lookup(collate, FUNCTIONS) if isinstance(collate, Mapping) else collate
    if collate is not None and kind not in (default_collate, pseudo_collate):
        raise StaysStockError(f'its dataloader has its own collate_fn, {type_name(collate)}')
