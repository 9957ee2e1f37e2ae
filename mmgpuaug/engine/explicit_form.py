"""Writes a loader's pipelines in the explicit form, which works under the stock Runner too."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import mmcv
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.registry import FUNCTIONS
from mmpretrain.datasets import CIFAR10, MNIST, PackInputs
from mmpretrain.datasets.transforms import processing
from mmpretrain.registry import DATASETS

from ..errors import UsageError, type_name
from ..lazy import ADAPTERS, PausingStep
from ..lazy.record import Place, Row
from ..loader.datasets import DATASET_ADOPTERS
from ..networks import RunInPreprocessor
from ..preprocessor.building import build_step, lookup, nested_steps, why_not_lazy, with_from_key
from ..zoos.pretrain import PackRawInputs
from .config_tree import Feed, Site
from .pipeline_configs import PACKS, PipelineConfigs
from .rewrite import Rewrite

_LOADS = (mmcv.LoadImageFromFile, mmcv.LoadAnnotations)
_MASK_GENERATORS = (processing.BEiTMaskGenerator, processing.SimMIMMaskGenerator)
# What stock's steps write, and a data sample that is made before them would lack.
_UNSEEN_KEYS = {'img', 'scale', 'keep_ratio', 'pad_shape', 'pad_fixed_size', 'pad_size_divisor'}
_CLASSIFICATION_DATASETS = ('mmpretrain.datasets.', 'mmgpuaug.zoos.')


class _StaysStockError(Exception):
    """Its text says why nothing of a loader can move."""


def write_explicit(rewrite: Rewrite, feed: Feed, stock_loader: bool = True) -> list[Row]:
    """Rewrite the feed's pipelines, and return the lines of the table for them.

    Args:
        stock_loader: Whether stock's loader will feed it, in whose workers no sample can pause.
    """
    form = _Named if rewrite.library == 'mmpretrain' else _Deferred
    return form(rewrite, feed, stock_loader).write()


class _Form(PipelineConfigs):
    def __init__(self, rewrite: Rewrite, feed: Feed, stock_loader: bool) -> None:
        super().__init__(rewrite.scope, rewrite.pipelines)
        self.stock_loader = stock_loader
        self.cfg, self.hindrance, self.feed = rewrite.cfg, rewrite.hindrance, feed

    def write(self) -> list[Row]:
        todo, rows = [site for site in self.feed.sites if not self.is_written(site)], []
        try:
            if self.hindrance:
                raise _StaysStockError(self.hindrance)
            self._check_collate()
            pipelines = list(map(self.rewritten, todo))
        except _StaysStockError as reason:  # for all of the feed: a batch is packed or it is not
            for site in todo:
                self.check_stock_workers(site.steps, site, f'nothing moves: {reason}')
                rows.append(Row(self.feed.name, 'every step', Place.WORKERS, str(reason)))
        else:
            for site, steps in zip(todo, pipelines, strict=True):
                self.replace(site, steps)
        for site in self.feed.sites:
            self.check(site)
            rows += self.rows(site) if self.is_written(site) else []
        return rows

    def is_written(self, site: Site) -> bool:
        raise NotImplementedError

    def rewritten(self, site: Site) -> Any:
        """What :meth:`replace` needs. It changes nothing, and may raise _StaysStockError."""
        raise NotImplementedError

    def replace(self, site: Site, rewritten: Any) -> None:
        raise NotImplementedError

    def rows(self, site: Site) -> list[Row]:
        raise NotImplementedError

    def dataset_of(self, site: Site) -> Any:
        return lookup(site.holder, DATASETS, self.scope) if 'type' in site.holder else None

    def check_stock_workers(self, steps: list, site: Site, why: str) -> None:
        if self.stock_loader and (self.feed.loader or {}).get('num_workers'):
            self.check_workers(steps, site.path, why)

    def _check_collate(self) -> None:
        collate = (self.feed.loader or {}).get('collate_fn')
        kind = lookup(collate, FUNCTIONS) if isinstance(collate, Mapping) else collate
        if collate is not None and kind not in (default_collate, pseudo_collate):
            raise _StaysStockError(f'its dataloader has its own collate_fn, {type_name(collate)}')


class _Named(_Form):
    """mmpretrain's: a PackRawInputs names a pipeline of the preprocessor."""

    def is_written(self, site: Site) -> bool:
        return bool(self.raw_packs(site))

    def rewritten(self, site: Site) -> tuple[list, list[tuple[list, Any]], bool]:
        """The steps that stay, each view's moving steps and pack step, and whether it is TTA."""
        if not site.steps or not isinstance(site.steps[-1], Mapping):
            raise _StaysStockError('it does not end with the config of a pack step')
        *body, last = site.steps
        tta = self.kind(last) is mmcv.TestTimeAug
        views = [list(one) for one in itertools.product(*last['transforms'])] if tta else [[last]]
        for *own, pack in views:
            self._check_pack(pack)
            for step in own:
                if why := self._obstacle(step, site):
                    raise _StaysStockError(
                        f'in its test-time augmentation, {type_name(step)} cannot move: {why}'
                    )
        head, tail = self._split(body, site)
        return head, [([*tail, *own], pack) for *own, pack in views], tta

    def replace(self, site: Site, rewritten: Any) -> None:
        (head, views, tta), original, name = rewritten, site.steps, self.feed.name
        packs = [self._pack(site, head, tail, pack) for tail, pack in views]
        site.holder[site.key] = [
            *head,
            dict(type='TestTimeAug', transforms=[packs]) if tta else packs[0],
        ]
        for alias in ('train_pipeline', 'val_pipeline', 'test_pipeline'):  # what people read
            if self.cfg.get(alias) == original and name in (alias.partition('_')[0], 'val'):
                self.cfg[alias] = site.steps

    def rows(self, site: Site) -> list[Row]:
        head, packs, name = site.steps[:-1], self.raw_packs(site), self.feed.name
        self.check_stock_workers(head, site, 'it comes before a PackRawInputs')
        rows = [
            Row(name, type_name(one), Place.WORKERS, self._why_stays(one, site)) for one in head
        ]
        for number, pack in enumerate(packs, 1):
            view = f'{name}, view {number}' if len(packs) > 1 else name
            for step in self.pipelines[pack['pipeline']] or ['normalisation']:
                if isinstance(step, Mapping) and self.kind(step) is RunInPreprocessor:
                    why, inner = 'it runs on one image at a time', step['transforms']
                    inner = inner if isinstance(inner, list | tuple) else [inner]
                    rows += [Row(view, type_name(s), Place.TRAINING_PROCESS, why) for s in inner]
                else:
                    rows.append(
                        Row(view, step if isinstance(step, str) else type_name(step), Place.DEVICE)
                    )
        return rows

    def _split(self, body: list, site: Site) -> tuple[list, list]:
        """All moves from the first network on, and so do the steps before it that can."""
        first = next((n for n, step in enumerate(body) if self.networks(step)), len(body))
        start, lifted = first, []
        while start and (
            self._needs_no_pixels(body[start - 1]) or not self._obstacle(body[start - 1], site)
        ):
            start -= 1
        tail: list = []
        for step in body[start:]:
            if self._needs_no_pixels(step) and not self.having(tail, RunInPreprocessor):
                lifted.append(step)
            elif self._obstacle(step, site):
                tail.append(dict(type=RunInPreprocessor.__name__, transforms=[step]))
            else:
                tail.append(step)
        return [*body[:start], *lifted], tail

    def _needs_no_pixels(self, step: Any) -> bool:
        """Whether it is a mask generator, or holds nothing else."""
        kinds = map(self.kind, nested_steps(step))
        own = [kind for kind in kinds if not (kind in ADAPTERS and ADAPTERS[kind][0].holds_steps)]
        return bool(own) and all(kind in _MASK_GENERATORS for kind in own)

    def _obstacle(self, step: Any, site: Site) -> str:
        """Only a step that we know is built. Another may need a package, or a download."""
        if not isinstance(step, Mapping):
            return 'it is an object, not a config'
        for one in nested_steps(step):
            kind = self.kind(one)
            is_wrapped = type_name(one).startswith('torchvision/')
            if not (kind in ADAPTERS or is_wrapped or self.having([one], PausingStep)):
                return (
                    'it has no adapter' if one is step else f'its {type_name(one)} has no adapter'
                )
        try:
            return why_not_lazy(build_step(step))
        except UsageError as error:
            raise UsageError(f'{site.path}: {error}') from error

    def _why_stays(self, step: Any, site: Site) -> str:
        if self.kind(step) in _LOADS:
            return 'it reads the files'
        if self._needs_no_pixels(step):
            return 'it reads no pixels'
        return self._obstacle(step, site) or 'it comes before a step that stays, or PackRawInputs'

    def _check_pack(self, pack: Any) -> None:
        if self.kind(pack) not in PACKS or not isinstance(pack, Mapping):
            raise _StaysStockError(f'it ends with {type_name(pack)}, not with PackInputs')
        if pack.get('input_key', 'img') != 'img':
            raise _StaysStockError(f'its input is {pack["input_key"]!r}, not the image')
        keys = {*(pack.get('algorithm_keys') or ()), *pack.get('meta_keys', ())}
        if unseen := keys & _UNSEEN_KEYS:
            raise _StaysStockError(f'it packs {min(unseen)!r}, which the later steps write')

    def _pack(self, site: Site, head: list, tail: list, given: Any) -> dict:
        is_raw = self.kind(given) is PackRawInputs  # --tta on a config that was offloaded before
        tail = [*self.pipelines.get(given['pipeline'], ()), *tail] if is_raw else tail
        pack = {k: v for k, v in dict.items(given) if k not in ('_scope_', 'input_key', 'fallback')}
        pack.update(type=PackRawInputs.__name__, pipeline=self._register(tail))
        keys = list(pack.get('meta_keys', PackInputs.DEFAULT_META_KEYS))
        wanted = [step['from_key'] for step in nested_steps(tail) if step.get('from_key')]
        if not set(wanted) <= {*keys, *(pack.get('algorithm_keys') or ())}:
            pack['meta_keys'] = tuple(dict.fromkeys(keys + wanted))
        dataset = self.dataset_of(site)
        is_stock = getattr(dataset, '__module__', '').startswith(_CLASSIFICATION_DATASETS)
        if not is_raw and (len(head) > 1 or not is_stock):  # stock drops targets unless asked
            pack.setdefault('algorithm_keys', ())
        holds_arrays = isinstance(dataset, type) and issubclass(dataset, CIFAR10 | MNIST)
        gives_array = all(self.kind(step) in _LOADS for step in head) and (head or holds_arrays)
        if not (is_raw or gives_array or self.networks(tail)):
            pack['fallback'] = with_from_key([*tail, given])
        return pack

    def _register(self, steps: list) -> str:
        """The name of the preprocessor's pipeline with these steps. Training shares with nothing."""
        name = self.feed.name
        for known, existing in self.pipelines.items():
            if existing == steps and known.startswith('train') == name.startswith('train'):
                return known
        names = itertools.chain([name], (f'{name}_{number}' for number in itertools.count(2)))
        free = next(one for one in names if one not in self.pipelines)
        self.pipelines[free] = steps
        return free


class _Deferred(_Form):
    """mmseg's and mmdet's: DeferPixels holds the steps, or a DeferringMixDataset does."""

    def is_written(self, site: Site) -> bool:
        kinds = [type_name(one.holder) for one in self.feed.sites if 'type' in one.holder]
        return 'DeferringMixDataset' in kinds or 'DeferPixels' in map(type_name, site.steps)

    def rewritten(self, site: Site) -> list:
        if self.feed.name == 'test':
            raise _StaysStockError("the library's inferencers and test.py edit this pipeline")
        if self._mixing() and site.holder is not self._mixing()[0].holder:
            return site.steps
        adapter = ADAPTERS.get(self.kind(site.steps[-1]), [None])[0] if site.steps else None
        if adapter is None or adapter.packs is not True:
            last = type_name(site.steps[-1]) if site.steps else 'nothing'
            raise _StaysStockError(f'it ends with {last}, not with PackSegInputs or PackDetInputs')
        if self.networks(site.steps):
            raise _StaysStockError('it has a network, for which only GpuAugRunner pauses')
        if self._mixing():
            return site.steps
        loads = list(itertools.takewhile(lambda s: type_name(s).startswith('Load'), site.steps))
        return [*loads, dict(type='DeferPixels', transforms=site.steps[len(loads) :])]

    def replace(self, site: Site, rewritten: Any) -> None:
        site.holder[site.key] = rewritten
        if self.dataset_of(site) in DATASET_ADOPTERS:
            site.holder['type'] = 'DeferringMixDataset'

    def rows(self, site: Site) -> list[Row]:
        why = 'but for those before a step that reads the pixels'
        is_last = site is self.feed.sites[0] or 'DeferPixels' in map(type_name, site.steps)
        return [Row(self.feed.name, 'the steps of the explicit form', Place.DEVICE, why)] * is_last

    def _mixing(self) -> list[Site]:
        return [site for site in self.feed.sites if self.dataset_of(site) in DATASET_ADOPTERS]
