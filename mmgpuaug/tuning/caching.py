"""Settles the size of a node's image cache, and each loader's room in it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from .. import log
from ..cache import CacheRoom, Folder, ImageCache, NodeCache
from ..cache.disk import DiskCache
from ..errors import CudaInWorkerError, UsageError, printable
from ..loader import Loader, LoaderOptions, leaf_datasets, phase_of
from ..loader.datasets import datasets_in
from .budget import room_left
from .limits import Limits
from .probe import Measurement, asks_for_cache, measure_all
from .ranks import world_size

_SHARE_OF_MEMORY = 4  # cache='auto' takes at most one part in so many
_LEAST_ON_DISK = 64 << 20  # with less than this, the disk counts as full
# These are the same for the ranks of a job, and for no two jobs that run at one time.
_OF_THE_JOB = (
    'MASTER_ADDR', 'MASTER_PORT', 'TORCHELASTIC_RUN_ID', 'TORCHELASTIC_RESTART_COUNT',
    'SLURM_JOB_ID', 'SLURM_STEP_ID',
)  # fmt: skip
_distributed_runs = itertools.count()


def settle(
    loaders: Mapping[str, DataLoader],
    measured: Mapping[str, Measurement],
    limits: Limits,
    repeated: bool = False,
) -> list[Loader]:
    """Give the loaders that are not settled yet their room in the cache, and return them.

    That does not depend on the number of workers. :func:`trim_caches` then makes room for those.

    Args:
        repeated: Whether validation will run many times, though there is no training.
    """
    ours = {
        name: one
        for name, one in loaders.items()
        if isinstance(one, Loader) and not one.cache.settled
    }
    repeated |= 'train' in map(phase_of, loaders)
    run, served = _name_of_run(next(iter(ours.values()))) if ours else '', []
    reasons = {name: _why_no_cache(one.options, repeated) for name, one in ours.items()}
    unmeasured = {n: one for n, one in ours.items() if not reasons[n] and n not in measured}
    measured = {**measured, **measure_all(unmeasured)}
    for name, loader in ours.items():
        loader.cache.settled = True
        reason = reasons[name] or estimate_need(loader, measured[name], limits)
        if not reason:
            served.append(loader)
            continue
        loader.choices['cache'] = f'no image cache, since {reason}'
        # The worker guard has warned of what it measured, and CUDA harms no run without workers.
        error = measured[name].error if name in unmeasured else None
        if error is not None and not isinstance(error, CudaInWorkerError):
            log.warn(f'{loader.options.key}: {loader.choices["cache"]}')
    if served:
        _refuse_a_folder_among_classes(served[0].options, loaders)
        need = sum(loader.cache.need for loader in served)
        _divide(_node_cache(served[0].options, limits, need, run), served)
    return list(ours.values())


def estimate_need(loader: Loader, measurement: Measurement, limits: Limits) -> str:
    """Note in the loader's room what its set would take. Returns the cause if that is nothing."""
    survey, room = measurement.survey, loader.cache
    if measurement.error is not None:
        return f'no sample could be measured: {measurement.cause}'
    if survey is None or not any(survey.in_cache):
        source = "stock's LoadImageFromFile" if loader.options.in_config else 'mmgpuaug.open_image'
        return f'none of its images was seen to come from {source}'
    room.entries = _distinct_images(loader, limits.ranks)
    # One standard error is margin enough, since the loaders are also given all room that is spare.
    sizes = np.array(survey.in_cache)
    error = sizes.std() * max(1 / len(sizes) - 1 / survey.length, 0) ** 0.5
    room.need = ImageCache.limit_for(int((sizes.mean() + error) * room.entries))
    room.is_guess, room.keeps_pixels = survey.cold, loader.options.decode != 'device'
    return ''


def trim_caches(loaders: Sequence[Loader], room: int) -> None:
    """Fit their cache into the memory that the workers leave to each rank."""
    served = [loader for loader in loaders if loader.cache.node is not None]
    node = served[0].cache.node if served else None
    if node is not None and node.memory > room * node.ranks:
        node.memory = room * node.ranks
        _divide(node, served)


def report(loaders: Sequence[Loader]) -> None:
    """Log the room of each loader that could use a cache."""
    for loader in (one for one in loaders if one.cache.entries):
        log.info(
            f'{loader.options.key}: {loader.choices["cache"]}. '
            f"{loader.options.option('cache')} takes False, or a size such as '16GB'."
        )


def _why_no_cache(options: LoaderOptions, repeated: bool) -> str:
    if not options.cache:
        return f'{options.option("cache")} is False'
    if options.hindrance:
        return 'its steps run as in stock'
    if options.decode == 'device' and not asks_for_cache(options):
        return "decode='device' leaves the workers nothing to keep"
    if options.cache_dir is None and not (repeated and options.phase != 'test'):
        return 'each image is read once'
    return ''


def _refuse_a_folder_among_classes(
    options: LoaderOptions, loaders: Mapping[str, DataLoader]
) -> None:
    """The next run would take our folder for one more class, which shifts the labels after it."""
    if options.cache_dir is None:
        return
    for dataset in (one for loader in loaders.values() for one in datasets_in(loader.dataset)):
        root = _class_folders_of(dataset)
        if root is not None and options.cache_dir.resolve().is_relative_to(root.resolve()):
            raise UsageError(
                f'{options.option("cache_dir")} {printable(options.cache_dir)} lies in '
                f'{printable(root)}, where each folder is a class. Name a folder outside it.'
            )


def _class_folders_of(dataset: Any) -> Path | None:
    """Where it has a folder for each class, as mmpretrain and then torchvision would say it."""
    for place, classes in (('img_prefix', 'folder_to_idx'), ('root', 'class_to_idx')):
        names = getattr(dataset, '__dict__', {}).get(classes)  # a property of that name may raise
        root = names and getattr(dataset, place, None)
        if not (isinstance(root, str | os.PathLike) and isinstance(names, Mapping)):
            continue
        if any(os.path.isdir(Path(root, str(name))) for name in names):
            return Path(root)
    return None


def _name_of_run(loader: Loader) -> str:
    """What the ranks of this run call it, with no word between them. Empty if it has only one."""
    if world_size() == 1:
        return ''
    # Ranks that were started with no launcher have the process that spawned them in common.
    parent = None if 'MASTER_PORT' in os.environ else os.getppid()
    # If torchrun is killed, its ranks may live on beside the next job, which has the same port. But
    # each launch has a folder of its own, with one for each rank's error file in it.
    launch = Path(os.environ.get('TORCHELASTIC_ERROR_FILE', '')).parent.parent
    # A runner's ranks count alike. In the user's own loop, one may have loaders to itself.
    length = length_hint(loader.dataset)
    which = next(_distributed_runs) if loader.options.in_config else (loader.options.cache, length)
    return repr((*map(os.environ.get, _OF_THE_JOB), parent, launch, which))


def _node_cache(options: LoaderOptions, limits: Limits, need: int, run: str) -> NodeCache:
    asked = None if isinstance(options.cache, str) else options.cache
    node = NodeCache(limits.memory * limits.ranks // _SHARE_OF_MEMORY, name=run, ranks=limits.ranks)
    node.asked_for, node.option = asks_for_cache(options), options.option('cache_dir')
    if options.cache_dir is None:
        free = room_left([], limits) * limits.ranks
        node.memory = min(asked or node.memory, free)
        if asked and free < min(asked, need):
            log.warn(
                f"{options.option('cache')} is {log.amount(asked)}, and this node's memory has "
                f'room for {log.amount(free)}. The cache takes no more than that.'
            )
        return node
    node.folder, node.memory = Folder(options.cache_dir), min(node.memory, asked or node.memory)
    node.disk = node.folder.room(options.cache)
    if node.disk < min(asked or _LEAST_ON_DISK, need):
        node.warn(f'has room for only {log.amount(node.disk)} on its disk')
    return node


def _divide(node: NodeCache, loaders: list[Loader]) -> None:
    node.divide([loader.cache for loader in loaders])
    where = f'in {printable(node.folder.cache_dir)}' if node.folder else 'of memory'
    ranks = f" for the node's {node.ranks} ranks" if node.ranks > 1 else ''
    for loader in loaders:
        size = log.amount(loader.cache.size)
        loader.choices['cache'] = (
            f'the image cache takes up to {size} {where}{ranks}; {_outlook(loader.cache)}'
        )


def _outlook(room: CacheRoom) -> str:
    need = log.amount(room.need)
    if not room.keeps_pixels:
        return "with decode='device' it keeps only label maps, and files that are not local"
    if room.is_guess:
        return f'the decoded set needs at most {need}'
    fits = '' if room.holds_all else f', so about {room.share:.0%} of it fits'
    return f'the decoded set needs about {need}{fits}'


def _distinct_images(loader: Loader, ranks: int) -> int:
    """A wrapper may repeat its dataset, or take a part. Each rank validates its own share."""
    dataset: Any = loader.dataset
    images = min(len(dataset), sum(map(len, leaf_datasets(dataset))) or len(dataset))
    if loader.options.phase == 'train':
        return images
    return min(-(-images // world_size()) * ranks, images)


def log_use(name: str, loader: Loader) -> dict[str, int] | None:
    """Log how the cache has served since the last call, and return those figures, if it has."""
    room, cache = loader.cache, loader.cache.cache
    if room.node is None or cache is None or not room.use['images']:
        return None
    if isinstance(cache, DiskCache) and cache.problem:
        room.node.warn(f'takes no more images ({cache.problem}). The run goes on')
    hits, images, fetched = (room.use[key] for key in ('hits', 'images', 'fetched'))
    room.use.clear()
    log.info(
        f'image cache in {name}: {hits / images:.0%} of {images} images were hits'
        + (f', and {fetched} files were fetched' if fetched else '')
        + f'; it holds {log.amount(cache.used)} of {log.amount(cache.limit)}.'
    )
    return dict(hits=hits, images=images, bytes=cache.used, fetched=fetched)
