"""Our DataLoader."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import log
from ..cache import CacheRoom
from ..compat import pytorch
from ..files import LoadOptions
from ..kernels.reference import ReferenceKernels
from ..lazy import PausingStep, ReadOptions, Run, adapter_for, steps_in
from ..lazy.record import AFTER_THE_STEPS, Place, Record, Row, format_rows
from ..lazy.run import NewKernels, host_kernels
from ..plan import Key
from . import datasets
from .cuda_use import holds_cuda, try_in_a_worker, users_steps
from .fetch import Fetcher, send_as_bytes
from .keys import Keys
from .names import key_of, phase_of
from .parcel import RECORDED_BATCHES
from .pipeline import Pipeline
from .prefetch import Prefetcher
from .receiving import Findings, Receiver, Warnings
from .recipe import Recipe
from .ring import Ring, RingFile
from .routing import Routing
from .workers import SPARE_SLOTS, LazyWorkers, StockWorkers, sampling_options, worker_options

_HOST = torch.device('cpu')


@dataclass
class LoaderOptions:
    """How one loader feeds its model.

    Attributes:
        name: See ``names``. Only the loaders of training draw anew in each pass.
        now: See ``Keys``.
        cache, cache_dir, decode: What ``gpuaug`` asks for. The guards settle an ``'auto'``.
        new_kernels: Gives the preprocessor's kernels, whose launches the workers then prepare.
        fast_kernels: Whether those are meant to be quicker than a worker's.
        prefetch: Whether to upload a batch ahead.
        hindrance: If no pixels can wait for the model, why. The steps then run as in stock.
        hashes, ignore: See ``Run``.
        resume: See ``Receiver``.
        shares_plans: See ``Routing.shares``.
        send, has_head: See ``Fetcher``.
        built: The ordinary transforms that the run's loaders share.
        in_config: Whether the user sets its options in a config, and not as arguments.
    """

    name: str = 'train'
    device: torch.device = _HOST
    now: Callable[[], Key] = Key
    load: LoadOptions = field(default_factory=LoadOptions)
    read: ReadOptions = field(default_factory=ReadOptions)
    cache: str | int = 0
    decode: str = 'worker'
    new_kernels: NewKernels = host_kernels
    fast_kernels: bool = False
    prefetch: bool = True
    hindrance: str = ''
    hashes: bool = True
    ignore: int = 255
    resume: Callable | None = None
    send: Callable[[list], Any] = send_as_bytes
    has_head: bool = False
    shares_plans: bool = False
    built: Any = None
    cache_dir: Path | None = None
    in_config: bool = True

    @property
    def phase(self) -> str:
        return phase_of(self.name)

    @property
    def key(self) -> str:
        """What messages call the loader. If it is in a config, that is its key there."""
        return key_of(self.name) if self.in_config else 'DataLoader'

    def option(self, name: str) -> str:
        """What messages call one of its options."""
        return f'gpuaug.{name}' if self.in_config else name

    def setting(self, text: str) -> str:
        """How the user writes a setting such as ``decode='worker'``."""
        return f'gpuaug = dict({text})' if self.in_config else text


class Loader(DataLoader):
    """A DataLoader whose pixels wait for the device, and which stays one batch ahead there.

    It reads the dataset's pipelines whenever workers start, so a hook may edit or replace them as
    in stock.

    Args:
        stock: The loader whose dataset, samplers and options it takes.

    Attributes:
        begun: If the next pass is to go on with one that was begun, the rest of its indices.
        waited: The seconds that its consumers have spent waiting for batches.
        choices: For ``cache`` and ``decode``, what was settled and why.
        watch: See ``Run``. It is called in whichever process runs the step.
    """

    fetcher_class = Fetcher

    def __init__(self, stock: DataLoader, options: LoaderOptions) -> None:
        sampling = sampling_options(stock)
        super().__init__(**sampling, worker_init_fn=stock.worker_init_fn, **worker_options(stock))
        shown = ('sampler', 'batch_size', 'drop_last')
        pytorch.reconfigure_loader(self, **{name: getattr(stock, name) for name in shown})
        self.options, self.keys = options, Keys(options.now, repeats=options.phase != 'train')
        self.ring, self.cache, self.choices = Ring(), CacheRoom(), dict[str, str]()
        self.findings = Findings(Warnings(options.key), self.cache.use)
        self.begun: Iterator | None = None
        self.watch: Callable[[Any, Any, tuple], None] | None = None
        self.waited, self.routing = 0.0, Routing()
        self._examined: dict[int, tuple[Any, bool]] = {}
        self._announced: list[tuple] = []
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()

    def __iter__(self) -> Iterator:  # type: ignore[override]
        return Pass(self)

    def prepare(self) -> list[Recipe]:
        """Take over the pipelines as they are now, and load the networks among their steps."""
        datasets.adopt(self.dataset)
        name, leaves = self.options.name, datasets.leaf_datasets(self.dataset)
        retries = [getattr(one, 'max_refetch', math.inf) for one in leaves]
        self.options.load.tries = 1 + max(retries, default=math.inf)
        found = datasets.pipelines_of(self.dataset)
        pipelines = [one for one in found if isinstance(one, Pipeline)]
        lists = [one for one in found if isinstance(one, datasets.StepList)]
        self._examine([*pipelines, *lists])
        for steps in lists:
            steps.on_cuda = self.cuda_steps()
        for step in self.pausing_steps():
            images = len(self.dataset) if isinstance(self.dataset, Sized) else 0
            step.prepare(name, images, self.options.built)
        for number, pipeline in enumerate(pipelines, 1):
            if pipeline.recipe is None or not pipeline.recipe.still_is(pipeline.transforms):
                own_name = name if number == 1 else f'{name}_{number}'
                pipeline.recipe = Recipe(own_name, pipeline.transforms, self.cuda_steps())
        return [pipeline.recipe for pipeline in pipelines if pipeline.recipe]

    def steps(self) -> list[Any]:
        return datasets.steps_of(self.dataset)

    def pausing_steps(self) -> list[PausingStep]:
        return [step for step in self.steps() if isinstance(step, PausingStep)]

    def cuda_steps(self) -> list[Any]:
        """The user's steps that were found to use CUDA."""
        return [step for step, uses_cuda in self._examined.values() if uses_cuda]

    def fetcher(self) -> Fetcher:
        """What makes a batch. :meth:`prepare` must have been called."""
        options = self.options
        in_flight = self.num_workers * (self.prefetch_factor or 0) + SPARE_SLOTS
        cache = self.cache.open(self._fixed_steps(), headroom=in_flight * self.ring.slot_bytes)
        read = replace(options.read, cache=cache)
        if self.lacks_kernels():
            read = replace(read, finishes=True, resamples=True, device_kinds=False)
        run = Run(
            lazy=not options.hindrance,
            hashes=options.hashes,
            load=options.load,
            read=read,
            new_kernels=options.new_kernels,
            training=options.phase == 'train',
            ignore=options.ignore,
            unfollowed=set(),
            watch=self.watch,
        )
        return self.fetcher_class(
            options.name,
            options.key,
            self.dataset,
            self.collate_fn,
            run,
            device=options.device,
            send=options.send,
            has_head=options.has_head,
        )

    def lacks_kernels(self) -> bool:
        """Whether its device has only the reference kernels, though they were not asked for."""
        options = self.options
        return options.fast_kernels and type(options.new_kernels(False)) is ReferenceKernels

    def rows(self) -> list[Row]:
        """Where each step ran in the first batches of its last pass."""
        name, rows = self.options.name, self.findings.record.rows(self.options.in_config)
        if self.options.hindrance:
            paused = [row for row in rows if row.runs != Place.WORKERS]
            return [Row(name, 'every step', Place.WORKERS, self.options.hindrance), *paused]
        if not rows and any(place < AFTER_THE_STEPS for _, place in self.findings.record.lines):
            return [Row(name, 'every step', Place.DEVICE, 'it only packs the image')]
        return rows or [Row(name, 'every step', Place.WORKERS, 'its dataset calls no Compose')]

    def announce(self) -> None:
        """Log the table, unless every step runs where it has last said."""
        rows = self.rows()
        if [row[:3] for row in rows] != self._announced:
            self._announced = [row[:3] for row in rows]
            name = self.options.name if self.options.in_config else self.options.key
            log.info(f'where each step of {name} runs:\n{format_rows(rows)}')

    def unstage(self) -> None:
        """Free the device of the batches that were uploaded ahead. Their steps upload them anew."""
        for started in self._passes:
            started.unstage()

    def close(self) -> None:
        """End its passes and workers, and free the ring and the cache. A pass starts them anew."""
        for started in list(self._passes):
            started.end()
        pytorch.reconfigure_loader(self)
        self.ring.release()
        self.cache.cache = None

    def _workers(self) -> StockWorkers:
        """The persistent workers if they are free, or else new ones."""
        kept = pytorch.kept_workers(self)
        if kept is not None and kept.dismissed:
            kept = None
            pytorch.keep_workers(self, None)
        if kept is not None and not kept.busy:
            return kept
        recipes = self.prepare()
        workers = StockWorkers(self) if self.batch_sampler is None else self._lazy_workers(recipes)
        if kept is None and self.persistent_workers and self.num_workers:
            pytorch.keep_workers(self, workers)
        return workers

    def _lazy_workers(self, recipes: list[Recipe]) -> LazyWorkers:
        own = self.fetcher()
        own.pinned = self.pin_memory
        tables = [getattr(step, 'known', None) for step in self.pausing_steps()]
        receiver = Receiver(own, self.findings, self.routing, resume=self.options.resume)
        receiver.keep = recipes, tables
        can_share = bool(self.num_workers) and not own.run.read.device_kinds
        self.routing.shares = self.options.shares_plans and can_share
        if not self.num_workers:
            # Stock's next batch then comes from whatever a hook has put in by that time.
            def again() -> None:
                receiver.keep = self.prepare()

            return LazyWorkers(self, own, receiver, again)
        file, self.ring.device = self.ring.file, own.device if own.pinned else _HOST
        theirs = replace(own, pinned=False, ring=None if file is None else RingFile(file))
        theirs.record = self.options.new_kernels(False).record
        return LazyWorkers(self, theirs, receiver, None)

    def _fixed_steps(self) -> list[str]:
        """The steps whose results the image cache holds. After an edit, it starts anew."""
        fixed = []
        for pipeline in datasets.pipelines_of(self.dataset) if self.cache.size else ():
            for step in steps_in(getattr(pipeline, 'transforms', None) or ()):
                adapter = adapter_for(step)
                if adapter is not None and adapter.draws:
                    break
                # A container would print the user's steps too, whose repr stock never calls.
                fixed += [repr(step)] if adapter is not None and not adapter.holds_steps else []
        return fixed

    def _examine(self, pipelines: list[Any]) -> None:
        """Find out which of the user's steps use CUDA, once for each step."""
        steps = {
            id(s): s for one in pipelines for s in one.transforms if id(s) not in self._examined
        }
        own = {key: inner for key, step in steps.items() if (inner := users_steps(step))}
        verdicts = {key: True for key in own if holds_cuda(own[key])}
        unknown = [key for key in own if key not in verdicts]
        if unknown and self.num_workers and not isinstance(self.dataset, IterableDataset):
            tried = [steps[key] for key in unknown]
            found = try_in_a_worker(self.dataset, pipelines, tried, self.worker_init_fn)
            verdicts.update(zip(unknown, map(bool, found), strict=True))
        self._examined.update({k: (step, verdicts.get(k, False)) for k, step in steps.items()})


class Pass:
    """One pass over a loader.

    Nothing starts before the first batch is wanted. By then the guards have set the workers, and a
    resume has set the sampler's seed.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._count, self._ended = loader, 0, False
        self._workers: StockWorkers | None = None
        loader._passes.add(self)

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._ended:
            raise StopIteration
        if self._workers is None:
            self.start(loader.keys.for_pass())
        if self._count == RECORDED_BATCHES:
            loader.announce()
        asked = time.monotonic()
        try:
            batch = self._batches.next(stage=loader.options.prefetch)
        except StopIteration:
            if self._first.sweep == 0 and loader.keys.endless:
                loader.keys.expect_loop(self._first.batch + self._count)
            self.end()
            raise
        loader.waited += time.monotonic() - asked
        self._count += 1
        return batch

    def start(self, first: Key) -> None:
        """Set the workers going. The first batch has this key."""
        loader = self._loader
        self._first, workers = first, loader._workers()
        loader.findings.record = Record()
        batches, loader.begun = workers.start(first, loader.begun), None
        self._batches = Prefetcher(batches, loader.options.device, loader.pin_memory)
        # With no workers nothing is gained by loading ahead, and a hook's edit would come late.
        self._batches.ahead = bool(loader.num_workers)
        self._workers, workers.busy = workers, True

    def unstage(self) -> None:
        if self._workers is not None:
            self._batches.unstage()

    def end(self) -> None:
        """Close it, and log the table of a pass that was too short to have done so."""
        if not self._ended and 0 < self._count <= RECORDED_BATCHES:
            self._loader.announce()
        self.close()

    def close(self) -> None:
        workers, self._workers, self._ended = self._workers, None, True
        if workers is not None:
            self._batches.close()
            workers.busy = False
            if workers is not pytorch.kept_workers(self._loader):
                workers.stop()
                if not self._loader.ring.lasting:
                    self._loader.ring.release()

    __del__ = close
