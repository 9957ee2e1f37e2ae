"""The dataloader of GpuAugRunner."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mmcv
import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.logging import MessageHub
from torch.utils.data import DataLoader, IterableDataset

from .. import compat, log
from ..errors import StaysStockError
from ..files import LoadImageFromFile, LoadOptions
from ..kernels import Kernels
from ..kernels.reference import ReferenceKernels
from ..networks import BuiltSteps, HostStep, ModelCrop, NetworkStep, model_crops, steps_in
from ..transforms.base import follow_masks
from .cuda_use import holds_cuda, try_in_a_worker, users_steps
from .fetch import Fetcher
from .image_cache import CacheRoom
from .keys import Keys
from .pack import PackRawInputs
from .pipeline import Pipeline, adopt, leaf_datasets, pipelines_of
from .prefetch import Prefetcher
from .reading import ReadOptions
from .ring import Ring, RingFile
from .route import Route
from .split import Row, format_report
from .steps import type_name
from .workers import SPARE_SLOTS, FeedWorkers, StockWorkers, sampling_options, worker_options

_HOST = torch.device('cpu')
_NO_WORKERS = dict(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)


@dataclass
class FeedOptions:
    """How one loader feeds its model.

    Attributes:
        name: The phase: it names the loader in messages, and sets its draws apart.
        cache, decode: What ``gpuaug`` asks for. ``guards.reading`` settles an ``'auto'``.
        kernels: Gives the preprocessor's kernels, whose launches the workers then prepare.
        fast_kernels: Whether those are meant to be quicker than a worker's.
        prefetch: Whether to upload a batch ahead.
        hindrance: Why no steps may be left to the preprocessor, unless PackRawInputs asks for it.
        digest: Whether a PackRawInputs may hash its images, which only a box cache needs.
        announced: The lines about this loader that the log has had already.
        built: The ordinary transforms that the run's loaders share.
    """

    name: str = 'train'
    device: torch.device = _HOST
    load: LoadOptions = field(default_factory=LoadOptions)
    read: ReadOptions = field(default_factory=ReadOptions)
    cache: str | int = 0
    decode: str = 'worker'
    kernels: Callable[[], Kernels] | None = None
    fast_kernels: bool = False
    prefetch: bool = True
    hindrance: str = ''
    digest: bool = True
    hub: MessageHub | None = None
    announced: Sequence[Row] | None = None
    built: BuiltSteps = field(default_factory=BuiltSteps)


class FeedLoader(DataLoader):
    """A DataLoader whose workers plan their batches, and which stays one batch ahead on the device.

    It reads the dataset's pipelines whenever workers start, so a hook may edit or replace them as
    in stock. Where they cannot move, its batches are stock's.

    Args:
        stock: The loader whose dataset, samplers and options it takes.

    Attributes:
        discarded: How many batches the consumer is about to throw away; they are not uploaded.
        obstacles: The first of each kind of reason that workers gave for making a stock batch.
        choices: For ``cache`` and ``decode``, what was settled and why.
        needs_no_workers: Whether it has given them up, for a step that cannot run in one.
    """

    _fetcher = Fetcher

    def __init__(self, stock: DataLoader, options: FeedOptions) -> None:
        sampling = sampling_options(stock)
        super().__init__(**sampling, worker_init_fn=stock.worker_init_fn, **worker_options(stock))
        shown = ('sampler', 'batch_size', 'drop_last')
        compat.reconfigure_loader(self, **{name: getattr(stock, name) for name in shown})
        compat.outlast_passes(getattr(stock.batch_sampler, 'sampler', stock.sampler))
        self.options, self.keys, self.ring = options, Keys(options.name, options.hub), Ring()
        self.discarded, self.obstacles, self.needs_no_workers = 0, set[str](), False
        self._examined: dict[int, tuple[Any, bool | None]] = {}
        self.cache, self.choices = CacheRoom(), dict[str, str]()
        self._passes: weakref.WeakSet[_Pass] = weakref.WeakSet()

    def __iter__(self) -> Iterator:  # type: ignore[override]
        started = _Pass(self)
        self._passes.add(started)
        return started

    def routes(self) -> list[Route] | None:
        """Take over the pipelines as they are now, and split them. None if they stay stock."""
        pipelines, name = self._adopt(), self.options.name
        self._examine([one for one in pipelines if isinstance(one, Pipeline)])
        try:
            if reason := self.out_of_reach():
                raise StaysStockError(reason)
            if self.options.hindrance and not all(map(_is_explicit, pipelines)):
                raise StaysStockError(self.options.hindrance)
            routes = self._routes(pipelines)
        except StaysStockError as error:
            if not any(map(_is_explicit, pipelines)):
                self._announce([Row(name, 'every step', 'workers', str(error))])
            self._keep_networks(pipelines, None)
            self.give_up_workers_for(pipelines, f'nothing moves: {error}')
            return None
        if not any(map(_is_explicit, pipelines)):
            self._announce([row for route in routes for row in route.rows(name)])
        self._keep_networks(pipelines, routes)
        heads = [step for route in routes for step in route.split.head]
        self.give_up_workers_for(heads, 'it comes before the steps that move')
        return routes

    def out_of_reach(self) -> str:
        """Why no batch of this loader can be planned in a worker, whatever its steps are."""
        collate, pipelines = self.collate_fn, list(map(adopt, self._pipelines()))
        if isinstance(collate, partial) and not (collate.args or collate.keywords):
            collate = collate.func
        if collate not in (default_collate, pseudo_collate):
            return f'its dataloader has its own collate_fn, {type_name(collate)}'
        if isinstance(self.dataset, IterableDataset) or self.batch_sampler is None:
            return 'its batches are not drawn by index'
        if not pipelines or not all(isinstance(pipeline, Pipeline) for pipeline in pipelines):
            return "its dataset's pipeline is no plain Compose"
        return ''

    def networks(self) -> list[NetworkStep]:
        """The steps of its pipelines that run a network in the training process."""
        tails = [tail for one in pipelines_of(self.dataset) for tail in _kept(one).values()]
        found = (step for tail in tails for step in steps_in(tail) if isinstance(step, NetworkStep))
        return list({id(step): step for step in found}.values())

    def crops(self) -> list[ModelCrop]:
        return model_crops(self.networks())

    def cuda_steps(self) -> list[Any]:
        """The user's steps that were found to use CUDA."""
        return [step for step, uses_cuda in self._examined.values() if uses_cuda]

    def give_up_workers_for(self, steps: Sequence[Any], why: str) -> None:
        """Load in the training process, if the workers could not run one of these steps."""
        on_cuda = set(map(id, self.cuda_steps()))
        for step in steps_in(steps) if self.num_workers else ():
            if isinstance(step, ModelCrop) and step.has_stored_boxes():
                step.release_network()  # a worker builds it only to check the boxes
            elif id(step) in on_cuda or getattr(step, '_is_network', False) is True:
                log.warn(
                    f'{self.options.name}_dataloader: num_workers {self.num_workers} -> 0, which '
                    f'is slower. Workers cannot run {type_name(step)}, and would have to, since '
                    f'{why}.'
                )
                self.needs_no_workers = True
                compat.reconfigure_loader(self, **_NO_WORKERS)
                return

    def worker_steps(self) -> list[Any]:
        """The steps that its workers run."""
        routes = self.routes()
        if routes is None:
            return pipelines_of(self.dataset)
        return [step for route in routes for step in (*route.split.head, *route.split.lifted)]

    def fetcher(self) -> Fetcher | None:
        """What makes a batch in a worker. None if the loader stays stock."""
        routes, options = self.routes(), self.options
        if routes is None:
            return None
        tails = [tail for route in routes for tail in route.tails.values() if tail]
        fixed = [step.signature() for tail in tails for step in tail.fixed if self.cache.size]
        in_flight = self.num_workers * (self.prefetch_factor or 0) + SPARE_SLOTS
        cache = self.cache.open(fixed, headroom=in_flight * self.ring.slot_bytes)
        options.load.shapes = None if cache is None else cache.index
        read = replace(options.read, cache=cache)
        if self.lacks_kernels():
            read = replace(read, finishes=True, resamples=True, device_kinds=False)
        return self._fetcher(options.name, self.dataset, self.collate_fn, options.load, read)

    def lacks_kernels(self) -> bool:
        """Whether its device has only the reference kernels, though they were not asked for."""
        options = self.options
        return options.fast_kernels and type(options.kernels()) is ReferenceKernels  # type: ignore[misc]

    def unstage(self) -> None:
        """Free the device of the batches that were uploaded ahead. Their steps upload them anew."""
        for started in self._passes:
            started.unstage()

    def close(self) -> None:
        """End its passes and workers, and free the ring and the cache. A pass starts them anew."""
        for started in list(self._passes):
            started.close()
        compat.reconfigure_loader(self)
        self.ring.release()
        self.cache.cache = self.options.load.shapes = None

    def _workers(self) -> StockWorkers:
        """The persistent workers if they are free, or else new ones."""
        kept = compat.kept_workers(self)
        if kept is not None and kept.dismissed:
            kept = None
            compat.keep_workers(self, None)
        if kept is not None and not kept.busy:
            return kept
        fetcher, workers = self.fetcher(), None
        if fetcher is None:
            workers = StockWorkers(self)
        else:
            pin_for, frozen = self.options.device if self.pin_memory else _HOST, {}
            if self.num_workers:
                for pipeline in pipelines_of(self.dataset):
                    frozen.update({n: t.kept(frozen=True) for n, t in _kept(pipeline).items()})
                fetcher.tokens = {name: str(tail.token) for name, tail in frozen.items()}
                file, self.ring.device = self.ring.file, pin_for
                fetcher.ring = None if file is None else RingFile(file)
                if self.options.kernels is not None:
                    fetcher.record = self.options.kernels().record
            else:
                fetcher.pin_for = pin_for
            # With no workers, stock's next batch comes from whatever a hook has put in by then.
            keep = frozen, [crop.known for crop in self.crops()]
            workers = FeedWorkers(self, fetcher, keep, None if self.num_workers else self.routes)
        if kept is None and self.persistent_workers and self.num_workers:
            compat.keep_workers(self, workers)
        return workers

    def _pipelines(self) -> list[Any]:
        return pipelines_of(self.dataset)

    def _routes(self, pipelines: list[Any]) -> list[Any]:
        """Raises StaysStockError if one of them cannot be split."""
        return [Route(pipeline, {}) for pipeline in pipelines]

    def _adopt(self) -> list[Any]:
        pipelines, name = self._pipelines(), self.options.name
        retries = [getattr(one, 'max_refetch', math.inf) for one in leaf_datasets(self.dataset)]
        self.options.load.tries = 1 + max(retries, default=math.inf)
        for number, pipeline in enumerate(pipelines, 1):
            if isinstance(adopt(pipeline), Pipeline):
                pipeline.name = name if number == 1 else f'{name}_{number}'
                pipeline.alone = len(pipelines) == 1
            follow_masks(getattr(pipeline, 'transforms', None) or ())
            for step in getattr(pipeline, 'transforms', None) or ():
                if type(step) in (mmcv.LoadImageFromFile, LoadImageFromFile):
                    step.__class__, step.options = LoadImageFromFile, self.options.load
                elif isinstance(step, PackRawInputs):
                    step.digest &= self.options.digest
        return pipelines

    def _examine(self, pipelines: list[Pipeline]) -> None:
        """Find out which of the user's steps use CUDA, once for each step."""
        steps = {
            id(s): s for one in pipelines for s in one.transforms if id(s) not in self._examined
        }
        own = {key: inner for key, step in steps.items() if (inner := users_steps(step))}
        verdicts: dict[int, bool | None] = {key: True for key in own if holds_cuda(own[key])}
        unknown = [key for key in own if key not in verdicts]
        if unknown and self.num_workers and not isinstance(self.dataset, IterableDataset):
            tried = [steps[key] for key in unknown]
            found = try_in_a_worker(self.dataset, pipelines, tried, self.worker_init_fn)
            verdicts.update(zip(unknown, found, strict=True))
        self._examined.update({key: (step, verdicts.get(key)) for key, step in steps.items()})
        for pipeline in pipelines:
            known = [self._examined[id(step)] for step in pipeline.transforms]
            pipeline.on_cuda = [step for step, verdict in known if verdict]
            pipeline.cleared = [step for step, verdict in known if verdict is False]

    def _keep_networks(self, pipelines: list[Any], routes: list[Route] | None) -> None:
        """Load the networks that run here, and keep their steps for the batches to find."""
        for number, pipeline in enumerate(pipelines):
            for step in [s for s in steps_in([pipeline]) if isinstance(s, HostStep)]:
                step.load(self.options.built)
            tails = {} if routes is None else routes[number].tails
            kept = {n: t.kept(frozen=False) for n, t in tails.items() if t and t.has_barrier}
            if isinstance(pipeline, Pipeline) and kept != pipeline.kept:
                pipeline.kept = kept
        for step in self.networks():
            step.load()
        for crop in self.crops():
            crop.share(self.options.name, len(self.dataset))  # type: ignore[arg-type]

    def _announce(self, rows: list[Row]) -> None:
        """Log the table again if other steps move than it has said."""
        before, self.options.announced = self.options.announced, rows
        moved = [{row[1:3] for row in one if row.runs != 'workers'} for one in (rows, before or ())]
        if before is not None and moved[0] != moved[1]:
            log.info(f'where each step runs now:\n{format_report(rows)}')


def _is_explicit(pipeline: Any) -> bool:
    """Whether it ends in PackRawInputs, or in test-time views that do."""
    last = list(getattr(pipeline, 'transforms', None) or ())[-1:]
    views = getattr(last[0], 'subroutines', None) if last else None
    return any(isinstance(step, PackRawInputs) for step in (views[0] if views else last))


def _kept(pipeline: Any) -> Any:
    return pipeline.kept if isinstance(pipeline, Pipeline) else {}


class _Pass:
    """One pass over a loader.

    Nothing starts before the first batch is wanted. By then the guards have set the workers, and a
    resume has set the sampler's seed.
    """

    def __init__(self, loader: FeedLoader) -> None:
        self._loader, self._count, self._ended = loader, 0, False
        self._workers: StockWorkers | None = None

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._ended:
            raise StopIteration
        if self._workers is None:
            self._first, workers, options = (
                loader.keys.for_pass(),
                loader._workers(),
                loader.options,
            )
            # With no workers nothing is gained by loading ahead, and a hook's edit would come late.
            self._batches = Prefetcher(
                workers.start(self._first), options.device, loader.pin_memory
            )
            self._batches.ahead = bool(loader.num_workers)
            self._workers, workers.busy = workers, True
        try:
            batch = self._batches.next(stage=loader.options.prefetch and not loader.discarded)
        except StopIteration:
            if self._first.sweep == 0 and loader.keys.endless:
                loader.keys.expect_loop(self._first.batch + self._count)
            self.close()
            raise
        self._count, loader.discarded = self._count + 1, max(loader.discarded - 1, 0)
        return batch

    def unstage(self) -> None:
        if self._workers is not None:
            self._batches.unstage()

    def close(self) -> None:
        workers, self._workers, self._ended = self._workers, None, True
        if workers is not None:
            self._batches.close()
            workers.busy = False
            if workers is not compat.kept_workers(self._loader):
                workers.stop()
                if not self._loader.ring.lasting:
                    self._loader.ring.release()

    __del__ = close
