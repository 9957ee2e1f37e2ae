"""A loader's samples as stock makes them, with a snapshot after each step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mmcv.transforms import TestTimeAug, TransformBroadcaster
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS
from mmpretrain.datasets import PackInputs
from mmpretrain.datasets.transforms import MultiView, RandomErasing

from ...errors import type_name
from ...files import is_packable
from ...guards.parts import preprocessor_of
from ...lazy import ADAPTERS, LazyImage, Run, Walker, adapter_for, peek, steps_in
from ...lazy.cropped import call_watched
from ...loader import Loader, pipelines_of
from ...loader.datasets import is_trusted
from ...loader.pipeline import CALL_STRIDE
from ...loader.recipe import own_generators, seeded
from ...networks import NetworkStep
from ...plan import Key, global_seed
from ...tuning.decoder_check import MOST_ERROR
from ...verification.bounds import step_error
from ...verification.fetched import HOST, Fetched, Turn
from ...verification.snapshots import Snapshot
from ...zoos.mixed_datasets import OWN_SEEDS
from ...zoos.mmcv.pipeline import DeferPixels
from ...zoos.pretrain import PackRawInputs
from .. import config_tree
from .targets import with_targets


class Stock:
    """A second dataset from the config of ``loader``, which no loader of ours has taken over.

    An explicit form is undone: its steps are put back in the dataset's pipeline.

    Attributes:
        decoder_error: How far from stock's the pixels of our decoder may be.
    """

    adapters = ADAPTERS

    def __init__(self, runner: Any, loader: Loader) -> None:
        self._options, self._collate, self._run = loader.options, loader.collate_fn, Run()
        self._pipelines = getattr(preprocessor_of(runner), 'pipelines', {})
        self.decoder_error = MOST_ERROR if loader.options.read.device_kinds else 0.0
        given = config_tree.loader_configs(runner.built_cfg)[loader.options.name]
        config = config_tree.detached(dict(loader=given))
        for site in config_tree.sites(config.loader.dataset, ''):
            if type_name(site.holder) == 'DeferringMixDataset':
                site.holder['type'] = 'MultiImageMixDataset'
        with global_seed(runner.seed, HOST):
            self.dataset = DATASETS.build(config.loader.dataset)
            getattr(self.dataset, 'full_init', lambda: None)()
        self.steps: list[Any] = []
        self._mixing: list[Any] = []  # the generators in a MultiImageMixDataset's own steps
        for pipeline in pipelines_of(self.dataset):
            steps = getattr(pipeline, 'transforms', pipeline)
            if isinstance(steps, list) and steps and not isinstance(steps[0], _Watched):
                generators = own_generators(steps)
                self._watch(steps, '', Walker.of(Run(), steps).follows)
                if steps is pipeline:
                    self._mixing = generators
                else:
                    steps[0].starts = generators
        # The steps that a dataset calls itself are not watched, so all their errors are allowed.
        self._start = 0.0 if self.steps else sum(map(step_error, loader.steps()))
        adapters = map(adapter_for, self.steps)
        self.repeats = not any(adapter and adapter.keeps_state for adapter in adapters)
        self.is_trusted, self.unsteady = is_trusted(self.dataset), set[str]()

    def fetch(
        self, index: Any, key: Key, row: int, given: Mapping[Turn, Snapshot] | None = None
    ) -> Fetched:
        """The sample at this place of the batch that has this key."""
        self.fetched = fetched = Fetched(key.sample_seed(row), given or {}, bound=self._start)
        if self._mixing:
            seeded(self._mixing, fetched.seed + OWN_SEEDS)()  # type: ignore[misc]
        # Only our own steps read the run: they have no stock version, and run here on one image.
        options, shared = self._options, self._run.shared if self._run.key == key else {}
        self._run = Run(
            key, training=options.phase == 'train', ignore=options.ignore, shared=shared
        )
        with global_seed(fetched.seed, HOST), self._run.active():
            try:
                fetched.sample = self.dataset[index]
            except Exception as error:
                fetched.error = error
        return fetched

    def collate(self, samples: Sequence[Any]) -> Any:
        """Copies, since a preprocessor edits its samples."""
        try:
            return self._collate(copy.deepcopy(list(samples)))
        except RuntimeError:  # images of several sizes, which we pad as pseudo_collate lets stock
            return pseudo_collate(copy.deepcopy(list(samples)))

    def call(self, watched: _Watched, results: Any) -> Any:
        """Run one step, and keep what it gives."""
        step, fetched = watched.step, self.fetched
        if watched.starts is not None:
            attach = seeded(watched.starts, fetched.seed + CALL_STRIDE * fetched.calls)
            fetched.calls += 1
            if attach is not None:
                attach()
        if not isinstance(results, dict):
            return step(results)
        image, start = peek(results, 'img'), fetched.bound
        before = np.atleast_3d(image.copy()) if isinstance(image, np.ndarray) else None
        if image is None:
            fetched.bound = self.decoder_error
        elif 'mix_results' in results:
            fetched.bound = fetched.widest_bound
        fetched.running = watched.label
        results = self._called(watched, results)
        if watched.is_view:
            fetched.bound = start
        elif isinstance(results, dict) and 'inputs' not in results and watched.label:
            self._keep(watched, results, before)
        return results

    def _called(self, watched: _Watched, results: dict) -> Any:
        step, adapter = watched.step, adapter_for(watched.step)
        if isinstance(step, NetworkStep):  # a network stays on its device
            with replace(self._run, new_kernels=self._options.new_kernels).active():
                return step(results)
        moves = watched.follows and adapter and adapter.moves_pixels and not adapter.carries_targets
        if not moves or isinstance(image := peek(results, 'img'), list | None):
            return call_watched(step, results)
        if is_packable(image) and adapter.declines(LazyImage.of(image)):  # type: ignore[union-attr]
            return step(results)
        results, unknown = with_targets(step, results, self._options.ignore)
        self.fetched.left_behind = dict.fromkeys(unknown, watched.label) | self.fetched.left_behind
        return results

    def _keep(self, watched: _Watched, results: dict, before: np.ndarray | None) -> None:
        step, fetched = watched.step, self.fetched
        snapshot, noise = Snapshot.of(step, results), None
        if before is None or not np.array_equal(before, snapshot.image):  # type: ignore[arg-type]
            fetched.bound += watched.error
            if isinstance(step, RandomErasing) and step.mode != 'const' and adapter_for(step):
                noise = _rectangle(np.any(before != snapshot.image, axis=2))
        elif fetched.seen and np.array_equal(before, last := _last_image(fetched)):  # type: ignore[arg-type]
            snapshot.image = last if last.dtype == before.dtype else before  # type: ignore[union-attr]
        ours, image = fetched.keep(snapshot, watched.label, noise), peek(results, 'img')
        if isinstance(image, np.ndarray) and ours is not None and ours.size == image.size:
            with contextlib.suppress(TypeError):
                results['img'] = ours.astype(image.dtype, casting='no').reshape(image.shape)
                fetched.bound = 0.0

    def _watch(self, steps: list, within: str, follows: bool, views: bool = False) -> None:
        """Put a _Watched in the place of each step, here and in the containers that we adapt."""
        own: list[tuple[Any, bool]] = []
        for step in steps:
            if isinstance(step, PackRawInputs):
                pack = step.tasks or PackInputs('img', step.algorithm_keys, step.meta_keys)
                named = copy.deepcopy(self._pipelines[step.pipeline])
                own += [(one, True) for one in (*named, pack)]
            else:
                deferred = step.transforms if isinstance(step, DeferPixels) else [step]
                own += [(one, follows) for one in deferred]
        steps[:] = [
            step if isinstance(step, _Watched) else self._watched(step, within, moves, views)
            for step, moves in own
        ]

    def _watched(self, step: Any, within: str, follows: bool, is_view: bool) -> _Watched:
        name, adapter, error = type_name(step), adapter_for(step), step_error(step)
        label = '' if name == 'Compose' else f'{within}{name}'
        inner = getattr(step, 'subroutines', None) or getattr(step, 'transforms', None)
        if adapter is None or not adapter.holds_steps or inner is None:
            self.steps += steps_in([step])
        else:
            splits, error = isinstance(step, MultiView | TestTimeAug), 0.0
            follows = follows and not isinstance(step, MultiView | TransformBroadcaster)
            inner = getattr(inner, 'transforms', inner)
            self._watch(inner, f"{label}'s " if label else within, follows, splits)
        return _Watched(step, self, label, error, follows, is_view)


@dataclass(eq=False)
class _Watched:
    """Stands for a step in its list. A dataset that reads or sets the step's attributes still can.

    Attributes:
        label: Empty for a Compose, which is not worth a snapshot.
        error: What it adds to the bound if it changes the image.
        follows: Whether targets follow it in our loader.
        is_view: Whether it makes one of several views.
        starts: If it is a pipeline's first step, the generators of albumentations in that.
    """

    step: Any
    stock: Stock
    label: str
    error: float
    follows: bool
    is_view: bool
    starts: list | None = None

    def __call__(self, results: Any) -> Any:
        return self.stock.call(self, results)

    def __iter__(self) -> Iterator[Any]:
        """mmcv finds the steps whose draws it is to repeat by iterating over their containers."""
        yield self.step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.step, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            super().__setattr__(name, value)
        else:
            setattr(self.step, name, value)

    def __deepcopy__(self, memo: dict) -> _Watched:
        return self


def _last_image(fetched: Fetched) -> np.ndarray | None:
    return next(reversed(fetched.seen.values())).snapshot.image


def _rectangle(changed: Any) -> np.ndarray:
    """The bounds of what has changed. By chance, noise leaves a few pixels as they were."""
    rows, columns = np.nonzero(changed)
    inside = np.zeros((*changed.shape, 1), bool)
    inside[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = True
    return inside
