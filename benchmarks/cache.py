"""The image cache: each size and place of it beside none, and a store of very many entries."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import xxhash

from mmgpuaug.bench.routes import CACHED, OURS, STOCK, Route, config_routes
from mmgpuaug.bench.stages import StagedEpoch
from mmgpuaug.bench.timing import Clock, Result, compare
from mmgpuaug.cache import CacheRoom, Folder, ImageCache, NodeCache
from mmgpuaug.cache.versions import pixel_versions

from .recipes import recipe

FILLING = 'the first epoch, filling memory'
FILLING_FOLDER = 'the first epoch, filling cache_dir'
FROM_FOLDER = "a new run's first epoch from cache_dir"
PARTS = {'a hundredth of the set fits': 100, 'a tenth fits': 10, 'half fits': 2}
ENTRIES = 1_300_000
_BATCHES = 6  # of 64 distinct images. The first two of a pass also keep the log's record.
_PLENTY = 1 << 30


class _WithRoom(StagedEpoch):
    """An epoch whose cache has the given size, whatever the guards would choose."""

    def give_room(self, size: int, folder: Folder | None = None) -> None:
        """It starts as in a new run, with nothing in memory and no file open."""
        room = self.loader.cache
        self.loader.close()
        NodeCache(size, folder, size).divide([room])


class _NewRun(NamedTuple):
    """Each of its epochs is the first of a run. Opening the cache counts."""

    epoch: _WithRoom
    folder: Folder | None
    is_empty: bool

    def __call__(self, clock: Clock) -> Iterator[None]:
        if self.is_empty and self.folder is not None:
            self.folder.clear()
        self.epoch.give_room(_PLENTY, self.folder)
        return self.epoch(clock)


def cache_epochs(photographs: Path, scratch: Path, phase: str, rounds: int) -> dict[str, Result]:
    """CPU time from file to normalised batch on the light recipe, with the page cache warm."""
    cfg = recipe('light', photographs)
    cfg.val_dataloader.dataset.data_root = cfg.train_dataloader.dataset.data_root
    routes = config_routes(cfg, phase)
    with contextlib.ExitStack() as stack:

        def epoch(route: Route) -> _WithRoom:
            return _WithRoom(stack, route, phase, _BATCHES)

        epochs: dict = {name: epoch(routes[name]) for name in (STOCK, OURS, CACHED)}
        list(epochs[CACHED](Clock()))
        held = epochs[CACHED].loader.cache.cache.used
        for name, part in PARTS.items():
            epochs[name] = epoch(routes[CACHED])
            epochs[name].give_room(held // part)
        for name, folder, is_empty in (
            (FILLING, None, True),
            (FILLING_FOLDER, Folder(scratch / 'filling'), True),
            (FROM_FOLDER, Folder(scratch / 'filled'), False),
        ):
            epochs[name] = _NewRun(epoch(routes[CACHED]), folder, is_empty)
        results = compare(epochs, rounds)
        use = epochs[FROM_FOLDER].epoch.loader.cache.use
        if use['hits'] * (rounds + 1) < use['images'] * rounds:
            raise RuntimeError(f'The filled cache_dir did not serve every image: {dict(use)}.')
        return results


def many_entries(scratch: Path, entries: int = ENTRIES) -> tuple[float, int]:
    """The seconds to open a folder of so many, and the bytes that a worker gains by reading all."""
    folder, keys = Folder(scratch / 'many'), range(entries)

    def opened() -> ImageCache:
        cache = CacheRoom(_PLENTY, node=NodeCache(_PLENTY, folder, _PLENTY)).open((), 0)
        assert cache is not None
        return cache

    cache = opened()
    for number in keys:
        cache.put_bytes(_key(number), _key(-number))
    pixel_versions.cache_clear()
    start = time.perf_counter()
    cache = opened()
    seconds = time.perf_counter() - start

    def read() -> None:
        process, sizes = psutil.Process(), []
        for numbers in (keys[:1000], keys[1000:]):  # the first also copy the pages of a fork
            if not all(cache.get_bytes(_key(number)) == _key(-number) for number in numbers):
                raise RuntimeError('An entry is missing.')
            sizes.append(process.memory_full_info().uss)
        theirs.send(sizes[1] - sizes[0])

    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context('fork').Process(target=read)
    worker.start()
    theirs.close()
    growth = ours.recv()
    worker.join()
    folder.clear()
    return seconds, growth


def _key(number: int) -> bytes:
    return xxhash.xxh3_128_digest(str(number).encode())
