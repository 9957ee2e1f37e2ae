"""``mmgpuaug.DataLoader``: our loader, with the arguments and the batches of torch's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import distributed
from torch.utils.data import DataLoader as TorchLoader

from ..cache import CacheRoom
from ..compat import pytorch
from ..errors import UsageError, require_choice
from ..kernels import select_kernels
from ..lazy import ReadOptions, steps_in
from ..loader.arguments import DECODERS, cache_folder, cache_size
from ..loader.fetch import Fetcher
from ..loader.loader import Loader, LoaderOptions, Pass
from ..loader.recipe import Recipe
from ..plan import Key
from ..tuning import Tuner
from . import inspection
from .fetch import PlainFetcher
from .finishing import finished, placed
from .spawning import leave_behind, starting_workers
from .steps import adopt


class _Unsettled(int):
    """Stands for ``num_workers='auto'`` until the first pass."""


class DataLoader(Loader):
    """torch's DataLoader, but the transforms' pixel work is done on ``device``.

    It takes every argument of torch's, and yields the same batches, with their tensors on
    ``device``. docs/pytorch.md is its manual.

    Args:
        num_workers: A number, or ``'auto'`` for as many as the cores and the memory allow.
        device: Where the batches are made. ``'cuda'`` is the current card at the first pass.
        cache: ``'auto'``, ``False``, or the size of the image cache, such as ``'16GB'``.
        cache_dir: A folder on a local disk, in which that cache then lies and outlives the run.
        decode: Who decodes JPEGs: ``'worker'``, ``'device'``, or ``'auto'`` to go by measurement.
    """

    fetcher_class = PlainFetcher

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable | None = None,
        batch_sampler: Iterable | None = None,
        num_workers: int | Literal['auto'] = 0,
        *args: Any,
        device: torch.device | str | int = 'cpu',
        cache: str | bool | CacheRoom | None = 'auto',
        cache_dir: str | os.PathLike | None = None,
        decode: str = 'auto',
        **kwargs: Any,
    ) -> None:
        require_choice('decode', decode, DECODERS)
        if isinstance(num_workers, str) and num_workers != 'auto':
            raise UsageError(f"num_workers={num_workers!r} must be a number, or 'auto'.")
        auto_workers = num_workers == 'auto' or isinstance(num_workers, _Unsettled)
        workers = _Unsettled(1) if num_workers == 'auto' else num_workers
        stock = TorchLoader(
            dataset, batch_size, shuffle, sampler, batch_sampler, workers, *args, **kwargs
        )
        device = _usable(device)
        options = LoaderOptions(
            device=device,
            read=ReadOptions(resamples=True),
            cache=cache.asked if isinstance(cache, CacheRoom) else cache_size('cache', cache),
            cache_dir=cache_folder('cache_dir', cache_dir),
            decode=decode,
            new_kernels=partial(select_kernels, 'auto', device),
            fast_kernels=True,
            hashes=False,
            shares_plans=device.type == 'cpu',
            in_config=False,
        )
        self._begin(stock, options, auto_workers)

    def _begin(self, stock: Any, options: LoaderOptions, auto_workers: bool) -> None:
        not_ours = {*vars(self), *vars(stock)}
        super().__init__(stock, options)
        # Only uploads from pinned memory can overlap the training.
        self.pin_memory = stock.pin_memory or options.device.type == 'cuda'
        # Lightning and its like build a loader again from the attributes that have its arguments'
        # names. So each argument has one, which the constructor takes back.
        self.device, self.decode, self.cache_dir = options.device, options.decode, options.cache_dir
        self.cache.asked = options.cache
        self._reuses, self._composes = 0, list[Any]()
        self.tuner = Tuner(self, auto_workers)
        self._ours = {*vars(self), '_ours'} - not_ours

    def __getstate__(self) -> tuple:
        """A copy, such as one for a spawned rank, has its own workers and cache.

        It keeps torch's attributes as they are now, and any that the user or a subclass has added.
        """
        stock = object.__new__(TorchLoader)
        kept = {name: value for name, value in vars(self).items() if name not in self._ours}
        pytorch.reconfigure_loader(stock, **kept)
        return stock, self.options, hasattr(self, 'auto_workers')

    def __setstate__(self, state: tuple) -> None:
        self._begin(*state)
        vars(self).update(vars(state[0]))

    @starting_workers()
    def __iter__(self) -> Iterator:  # type: ignore[override]
        """As in torch, the workers start now, and the pass takes its seed now."""
        self.settle_device()
        self.tuner.before_pass()
        first, started = self.first_key(), _Pass(self)
        self._reuses = first.epoch
        started.start(first)
        return started

    @starting_workers()
    def __str__(self) -> str:
        """Its workers, cache and decoder, and a table of where each step runs."""
        return inspection.describe(self)

    @starting_workers()
    def verify(self, images: int = 16, seed: int = 0) -> None:
        """Check that the same seeds give the dataset's own samples, and print a report.

        So many images go through a worker, the caches and the device, twice. It changes no batch of
        a later pass.

        Raises:
            VerificationError: If one is past the documented bounds. It names the step at fault.
        """
        inspection.verify(self, images, seed)

    def prepare(self) -> list[Recipe]:
        """Find the Composes in which samples can pause, and load their networks."""
        self._composes = adopt(self.dataset)
        leave_behind(self.pausing_steps())
        return [*super().prepare(), *(compose.recipe for compose in self._composes)]

    def fetcher(self) -> Fetcher:
        fetcher: Any = super().fetcher()
        fetcher.composes = self._composes
        return fetcher

    def steps(self) -> list[Any]:
        """Those of these Composes. Any other transform is met only when it is called."""
        found = (step for compose in self._composes for step in steps_in(compose.transforms))
        return [*super().steps(), *{id(step): step for step in found}.values()]

    def first_key(self) -> Key:
        """The key of the first batch of a pass that would begin now. It draws nothing.

        Its seed is the number that torch is about to draw for the pass's workers. So the generator
        is used just as by torch's loader, and the same seed shuffles alike. Persistent workers get
        no new seed, so their passes are counted.
        """
        generator = (self.generator or torch.default_generator).clone_state()
        seed = torch.empty((), dtype=torch.int64, device=generator.device)
        is_ranked = distributed.is_available() and distributed.is_initialized()
        return Key(
            seed=int(seed.random_(generator=generator)),
            rank=distributed.get_rank() if is_ranked else 0,
            epoch=0 if pytorch.kept_workers(self) is None else self._reuses + 1,
        )

    def settle_device(self) -> None:
        """Say which card ``'cuda'`` is. A script may choose its card after it has built us."""
        options = self.options
        if options.device == torch.device('cuda'):
            options.device = torch.device('cuda', torch.cuda.current_device())
            options.new_kernels = partial(select_kernels, 'auto', options.device)
        self.device = options.device


class _Pass(Pass):
    """Finishes each batch, which in OpenMMLab is the work of the model's preprocessor."""

    _loader: DataLoader

    def __next__(self) -> Any:
        loader = self._loader
        if self._count and not self._ended:
            loader.tuner.after_batch()
        batch = super().__next__()
        if loader.batch_sampler is not None:  # with no batch size, a sample is loaded as in torch
            batch = finished(batch, loader.options)
        return placed(batch, loader.options.device, loader.pin_memory)


def _usable(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise UsageError(f"device={given!r} must be a device, such as 'cuda' or 'cpu'.") from None
    if device.type == 'cuda' and not torch.cuda.is_available():
        raise UsageError(f"device={given!r} is not available here. Use device='cpu'.")
    return torch.device('cpu') if device.type == 'cpu' else device
