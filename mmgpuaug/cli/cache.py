"""Fill a config's gpuaug.cache_dir, so that its first epoch is as quick as the later ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.markup import escape
from rich.progress import track

from .. import log
from ..cache import Folder
from ..cache.disk import DiskCache
from ..engine import config_tree
from ..engine.inspection import in_order, loader_of, loaders_of_a_run, quiet_runner
from ..engine.options import Options
from ..errors import UsageError, printable
from ..guards import WorkerGuardHook
from ..guards.batches import still_paused
from ..loader import Loader
from ..networks import model_crops
from ..tuning.limits import Limits
from .common import config_parser, load_config


def main(arguments: Sequence[str]) -> None:
    parser = config_parser('cache', __doc__)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument('--show', action='store_true', help='only say what the folder holds')
    instead.add_argument('--clear', action='store_true', help='delete what mmgpuaug wrote there')
    args = parser.parse_args(arguments)
    cfg = load_config(args)
    options = Options.of(cfg)
    if (cache_dir := options.cache_folder()) is None:
        raise UsageError(
            f'{args.config} has no gpuaug.cache_dir. Name a folder on a local disk there, or with '
            '--cfg-options gpuaug.cache_dir=FOLDER.'
        )
    folder = Folder(cache_dir)
    if args.clear:
        held = folder.held
        with _naming(folder):
            folder.clear()
        print(f'Deleted {log.amount(held - folder.held)} from {printable(cache_dir)}.')
        return
    if not args.show:
        if not options.cache_size():
            raise UsageError("gpuaug.cache is False. Set it to 'auto', or to a size.")
        with quiet_runner(cfg) as runner:
            _fill_all(runner, folder)
    print(
        f'{printable(folder.path)} holds {log.amount(folder.held)}, and this config lets it grow '
        f'to {log.amount(folder.room(options.cache_size()))}.'
    )


@contextlib.contextmanager
def _naming(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f'gpuaug.cache_dir {printable(folder.cache_dir)} cannot be used: {error.strerror}.'
        ) from error


def _fill_all(runner: Any, folder: Folder) -> None:
    loaders = {name: _in_order(runner, name) for name in loaders_of_a_run(runner.cfg)}
    WorkerGuardHook().guard(loaders, Limits.read())  # which may refuse the folder, so it is first
    with _naming(folder):
        folder.open()
    for name, loader in loaders.items():
        try:
            print(f'{printable(name)}: {_fill(loader)}.')
        finally:
            loader.close()
            for crop in model_crops(loader.steps()):
                crop.store.save(must=True)


def _in_order(runner: Any, name: str) -> Loader:
    size = int(np.max(config_tree.loader_configs(runner.cfg)[name].get('batch_size', 1)))
    loader = loader_of(runner, name, **in_order(size), pin_memory=False)
    # Nobody reads these batches, so no pixel is made that the cache does not keep.
    loader.options.prefetch = loader.options.shares_plans = loader.options.fast_kernels = False
    return loader


def _fill(loader: Loader) -> str:
    """Load each sample once, or until the folder is full. Returns what came of it."""
    room = loader.cache
    if not room.size:
        return loader.choices['cache']
    for batch in track(loader, escape(f'{printable(loader.options.name):5}')):
        if room.is_guess and (paused := still_paused(batch)) is not None:
            paused.batch()  # a crop is kept as its box is found
        cache = room.cache
        if not isinstance(cache, DiskCache) or cache.problem:
            problem = cache.problem if isinstance(cache, DiskCache) else 'it cannot be opened'
            raise UsageError(f'gpuaug.cache_dir takes no more images: {problem}.')
        if cache.is_full:
            return f'its room is full; the set needs about {log.amount(room.need)}'
    return f'all its images are there, {room.use["images"] - room.use["hits"]} of them new'
