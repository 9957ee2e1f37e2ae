"""A dataset's pipeline under GpuAugRunner.

Its steps stay where they were typed. While our loader fetches a batch, the pipeline runs only its
head, and notes its tail on the sample. Called by anyone else, it runs every step, as stock does.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import mmcv
import mmengine.dataset
import torch

from .. import compat
from ..errors import StaysStockError, TargetError
from ..files import is_packable
from ..files.packing import PACKABLE
from ..networks import HostStep
from .cuda_use import is_library
from .route import WatchedRoute
from .steps import type_name
from .tail import AbsentStep, Tail
from .watch import Seals

_FETCHING = ('__getitem__', '__getitems__', 'prepare_data', 'get_data_info')
_EDITED = 'the dataset changes its pipeline as it loads samples'


class Deferral:
    """The fetch of one batch, during which pipelines leave their tails undone.

    Args:
        obstacle: If given, they run whole instead.
        routes: By name, those to which pipelines must keep. New ones are added to it.
        trusted: Whether the dataset runs no code of a user's, and so needs no watching.

    Attributes:
        given: The ``'inputs'`` that pipelines have returned.
        obstacle: Why a pipeline has run whole, if one has.
        notes: Which steps of a tail have run at once after all, and why.
    """

    def __init__(
        self,
        tokens: Mapping[str, str],
        obstacle: str = '',
        routes: dict[str, WatchedRoute] | None = None,
        trusted: bool = False,
    ) -> None:
        self.given: list[Any] = []
        self.notes: set[str] = set()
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
        results, done = route.run_unfit(results, self.notes)
        if results is None:
            return None
        rest = pipeline.transforms[len(route.split.head) :]
        if not (route.takes_anything or is_packable(results.get('img'))):
            self.obstacle = _unpackable(results.get('img'), done)
            return _run([step for step in rest if step not in done], results)
        try:
            sample = route.pack(results, len(done))
        except TargetError as error:  # stock does not look at most targets
            self.obstacle = f'a target cannot follow its image: {error}'.rstrip('. ')
            return _run([route.decoded, *(step for step in rest if step not in done)], results)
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


def _unpackable(image: Any, done: Sequence[Any]) -> str:
    if done and isinstance(image, list):
        return f'its {type_name(done[-1])} holds a step that has no device twin for its images'
    kind = f'{image.dtype} {tuple(image.shape)}' if hasattr(image, 'dtype') else type(image)
    return f'it has an image that is not {PACKABLE}: {kind}'


def _run(steps: Sequence[Any], results: Any) -> Any:
    return mmengine.dataset.Compose(steps)(results)


class Pipeline:
    """What our two ``Compose`` classes add to mmengine's and mmcv's.

    Attributes:
        name: Sets its draws apart from those of the loader's other pipelines.
        alone: Whether the loader has no other.
        kept: By name, the tails that have a barrier, if the loader has them planned apart.
        on_cuda, cleared: The user's steps that are known to use CUDA, and to run without it.
    """

    transforms: list
    name, alone = '', True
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
