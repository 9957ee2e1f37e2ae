"""A dataset's pipeline under GpuAugRunner.

Its steps stay where they were typed. While our loader fetches a batch, the pipeline runs only its
head, and notes its tail on the sample. Called by anyone else, it runs every step, as stock does.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import mmcv
import mmengine.dataset
import numpy as np
import torch

from .. import compat
from ..errors import StaysStockError, TargetError
from ..files import LoadImageFromFile, is_packable
from ..networks import HostStep
from ..targets import TARGET_KEYS
from .batch import UNFINISHED
from .cuda_use import is_library
from .pack import PackRawInputs, RawImage, data_sample_of, loaded_of, raw_sample, unfinished_of
from .split import Split, Splitter
from .steps import type_name
from .tail import AbsentStep, Tail
from .watch import Seals, Settings

_FETCHING = ('__getitem__', '__getitems__', 'prepare_data', 'get_data_info')
_EDITED = 'the dataset changes its pipeline as it loads samples'


class Route:
    """One pipeline as it is split at this moment. Calling it gives a sample with a RawImage.

    Args:
        tokens: For each tail's name, the token under which the training process keeps it.

    Attributes:
        tails: By name. That of a PackRawInputs is None: the preprocessor has its steps.
        takes_anything: Whether its tail starts with an ordinary transform.
    """

    def __init__(self, pipeline: Pipeline, tokens: Mapping[str, str]) -> None:
        name, self.splitter = pipeline.name, Splitter(pipeline.on_cuda, pipeline.cleared)
        self.split: Split = self.splitter.split(pipeline.transforms)
        self.tails: dict[str, Tail | None] = {}
        self._views, self._digest, targets = [], False, set()
        for number, (own, pack) in enumerate(self.split.views, 1):
            if isinstance(pack, PackRawInputs):
                if own:
                    raise StaysStockError('it has test-time steps before a PackRawInputs')
                view, tail, keys = pack.pipeline, None, []
                self._digest |= pack.digest
                targets.add(tuple(pack.targets))
            else:
                view = f'{name}, view {number}' if self.split.tta else name
                tail = Tail(own, tokens.get(view))
                self._digest, keys = self._digest | tail.needs_digest, tail.sample_keys
                packed = getattr(pack, 'algorithm_keys', None) or ()
                targets.add(tuple(key for key in packed if key in TARGET_KEYS))
            self.tails[view] = tail
            self._views.append((view, tail, getattr(pack, 'pack_fields', pack), keys))
        if len(targets) > 1:
            raise StaysStockError('its test-time views pack different targets')
        self._targets, self._head = targets.pop(), list(self.split.head)
        hosted = [[s._hosting is not None for s in own] for own, _ in self.split.views]
        self.takes_anything = all(one[:1] == [True] for one in hosted)
        kept = (getattr(pack, 'keep_results', False) for _, pack in self.split.views)
        self._keeps_results = any(map(any, hosted)) or any(kept)
        self._known_head = all(map(_is_known_step, self._head))
        self._fresh = self._known_head and LoadImageFromFile in map(type, self._head)
        readers = [n for n, step in enumerate(self._head) if type(step) is not mmcv.LoadAnnotations]
        if readers and type(self._head[readers[-1]]) is LoadImageFromFile:
            # No later step looks at the pixels, so they can go straight to the batch's buffer.
            self._head[readers[-1]] = partial(self._head[readers[-1]].transform, defer=True)

    def run_head(self, results: Any) -> Any:
        for step in self._head:
            results = step(results)
            if results is None:
                break
        return results

    def pack(self, results: dict) -> dict:
        """The sample, from what the head gave. Its views share one image."""
        # The pixels are read after the batch's last sample, when a buffer may have been reused.
        copies = {key: copy.deepcopy(results[key]) for key in self._targets if key in results}
        if not self._fresh and isinstance(results.get('img'), np.ndarray):
            copies['img'] = results['img'].copy()
        results = {**results, **copies} if copies else results
        if self._keeps_results:
            packs = {name: pack for name, _, pack, _ in self._views}
            loaded = unfinished_of(results, packs, self._targets, self.takes_anything)
            loaded = loaded._replace(digest=self._digest and not self.takes_anything)
        else:
            loaded = loaded_of(results, self._targets, self._digest)
        views, sent = [], (loaded.extras or {}).get(UNFINISHED)
        for name, tail, pack, keys in self._views:
            sample = sent.sample(name) if sent else data_sample_of(results, self._targets, pack)
            for key in (key for key in keys if key in results and key not in sample):
                sample.set_field(results[key], key, field_type='metainfo')
            views.append(raw_sample(RawImage(loaded, name, tail), sample))
        if self.split.tta:
            return {key: [view[key] for view in views] for key in views[0]}
        return views[0]

    def seal(self, samples: Any, seals: Seals) -> None:
        """Seal the ``'data_samples'`` that it has packed, if a tail is to write in them."""
        for number, (_, tail, _, _) in enumerate(self._views):
            if tail is not None and (tail or self._targets):
                seals.add(samples[number] if self.split.tta else samples, self._targets)


def _is_known_step(step: Any) -> bool:
    """A container does not count, since it may hold a user's step."""
    return is_library(type(step)) and not hasattr(step, 'transforms')


class WatchedRoute(Route):
    """A route that can tell whether its pipeline still has the steps and settings that it had.

    Args:
        trusted: Whether the dataset runs no code of a user's. If the head has none either, nothing
            can edit a step during a fetch, and the settings are not compared.
    """

    def __init__(
        self, pipeline: Pipeline, tokens: Mapping[str, str], trusted: bool = False
    ) -> None:
        super().__init__(pipeline, tokens)
        self.pipeline, self._steps = pipeline, list(pipeline.transforms)
        # The head runs at once, so its settings are free to change.
        # So are those of ordinary transforms in the tail, which may keep any state.
        hosted = {
            id(s)
            for own, _ in self.split.views
            for host in own
            if host._hosting
            for s in (host, *getattr(host, 'transforms', ()))
        }
        planned = [step for step in self._steps[len(self.split.head) :] if id(step) not in hosted]
        watched = [*planned, *(pack for _, pack in self.split.views)]
        self._settings = Settings(() if trusted and self._known_head else watched)

    def changed(self) -> bool:
        return list(self.pipeline.transforms) != self._steps or self._settings.changed()


class Deferral:
    """The fetch of one batch, during which pipelines leave their tails undone.

    Args:
        obstacle: If given, they run whole instead.
        routes: By name, those to which pipelines must keep. New ones are added to it.
        trusted: Whether the dataset runs no code of a user's, and so needs no watching.

    Attributes:
        given: The ``'inputs'`` that pipelines have returned.
        obstacle: Why a pipeline has run whole, if one has.
    """

    def __init__(
        self,
        tokens: Mapping[str, str],
        obstacle: str = '',
        routes: dict[str, WatchedRoute] | None = None,
        trusted: bool = False,
    ) -> None:
        self.given: list[Any] = []
        self.obstacle = obstacle
        self._tokens = tokens
        self._routes = {} if routes is None else routes
        self._seals, self._trusted = Seals(_refuse), trusted

    @contextlib.contextmanager
    def active(self) -> Iterator[Deferral]:
        token = _deferral.set(self)
        try:
            yield self
        finally:
            _deferral.reset(token)
            self._seals.remove()

    def finish(self) -> None:
        """Raise StaysStockError if a pipeline has changed since its last sample."""
        if any(route.changed() for route in self._routes.values()):
            raise StaysStockError(_EDITED)

    def run(self, pipeline: Pipeline, results: Any) -> Any:
        route = self._routes.get(pipeline.name)
        if route is not None and (route.pipeline is not pipeline or route.changed()):
            self.obstacle = self.obstacle or _EDITED
        elif route is None and not self.obstacle:
            try:
                self._routes[pipeline.name] = WatchedRoute(pipeline, self._tokens, self._trusted)
            except StaysStockError as reason:
                self.obstacle = str(reason)
        if self.obstacle:
            return _run(pipeline.transforms, results)
        route = self._routes[pipeline.name]
        results = route.run_head(results)
        if results is None:
            return None
        image = results.get('img')
        if not (route.takes_anything or is_packable(image)):
            kind = f'{image.dtype} {tuple(image.shape)}' if hasattr(image, 'dtype') else type(image)
            self.obstacle = f'it has an image that is not uint8 with 1 or 3 channels: {kind}'
            return _run(pipeline.transforms[len(route.split.head) :], results)
        try:
            sample = route.pack(results)
        except TargetError as error:  # stock does not look at most targets
            self.obstacle = f'a target cannot follow its image: {error}'.rstrip('. ')
            return _run(pipeline.transforms[len(route.split.head) :], results)
        self.given.append(list(sample['inputs']) if route.split.tta else sample['inputs'])
        if not self._trusted and _deferral.get() is self:  # only an active one removes seals
            route.seal(sample['data_samples'], self._seals)
        return sample


_deferral: contextvars.ContextVar[Deferral | None] = contextvars.ContextVar('fetch', default=None)


def _refuse(name: str) -> NoReturn:
    """The obstacle is noted too, since the dataset may catch the error."""
    reason, deferral = f"the dataset works on its pipeline's result (its {name})", _deferral.get()
    if deferral is not None:
        deferral.obstacle = deferral.obstacle or reason
    raise StaysStockError(reason)


def _run(steps: Sequence[Any], results: Any) -> Any:
    return mmengine.dataset.Compose(steps)(results)


class Pipeline:
    """What our two ``Compose`` classes add to mmengine's and mmcv's.

    Attributes:
        name: Sets its draws apart from those of the loader's other pipelines.
        kept: By name, the tails that have a barrier, if the loader has them planned apart.
        on_cuda, cleared: The user's steps that are known to use CUDA, and to run without it.
    """

    transforms: list
    name = ''
    kept: Mapping[str, Tail] = {}
    on_cuda: Sequence[Any] = ()
    cleared: Sequence[Any] = ()

    def __call__(self, results: dict) -> Any:
        deferral = _deferral.get()
        if deferral is not None:
            return deferral.run(self, results)
        if not self.kept or torch.utils.data.get_worker_info() is None:
            return _run(self.transforms, results)
        # A worker of the user's own DataLoader can run no network either.
        return Deferral({name: str(t.token) for name, t in self.kept.items()}).run(self, results)

    def __getstate__(self) -> dict:
        if not compat.is_pickling_for_a_worker():
            return {**vars(self), 'kept': {}}
        # A barrier may hold a network on the GPU, or a function that cannot be pickled.
        away = {
            id(step.transforms[0] if type(step) is HostStep else step): AbsentStep(
                type_name(step), step
            )
            for tail in self.kept.values()
            for step in tail[tail.reach :]
            if step.is_barrier() and not (step._hosting and step._hosting.portable)
        }
        steps = [away.get(id(step), step) for step in self.transforms]
        return {**vars(self), 'transforms': steps, 'on_cuda': ()}


class Compose(Pipeline, mmengine.dataset.Compose):
    """mmengine's ``Compose``. In our loader, its last steps are planned for the whole batch."""


class MMCVCompose(Pipeline, mmcv.Compose):
    """mmcv's ``Compose``. In our loader, its last steps are planned for the whole batch."""


_OURS = {mmengine.dataset.Compose: Compose, mmcv.Compose: MMCVCompose}


def adopt(pipeline: Any) -> Any:
    """Make a stock ``Compose`` ours. It stays the same object, so whoever holds it can edit it."""
    if type(pipeline) in _OURS:
        pipeline.__class__ = _OURS[type(pipeline)]
    return pipeline


def leaf_datasets(dataset: Any) -> Iterator[Any]:
    """The datasets that hold a pipeline, inside any wrappers."""
    return (one for one in _datasets(dataset) if 'pipeline' in getattr(one, '__dict__', {}))


def is_trusted(dataset: Any) -> bool:
    """Whether only stock's code or ours runs around its pipelines when it fetches a sample."""
    methods = (getattr(one, name, None) for one in _datasets(dataset) for name in _FETCHING)
    return all(method is None or is_library(method) for method in methods)


def _datasets(dataset: Any) -> Iterator[Any]:
    yield dataset
    for inner in compat.wrapped_datasets(dataset):
        yield from _datasets(inner)


def pipelines_of(dataset: Any) -> list[Any]:
    """The pipelines inside a dataset, each once. Empty ones count only if there is no other."""
    found = list({id(leaf.pipeline): leaf.pipeline for leaf in leaf_datasets(dataset)}.values())
    return [one for one in found if not _is_empty(one)] or found


def _is_empty(pipeline: Any) -> bool:
    plain = type(pipeline) in _OURS or isinstance(pipeline, Pipeline)
    return not pipeline.transforms if plain else pipeline is None
