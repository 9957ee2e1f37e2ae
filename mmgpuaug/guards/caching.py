"""Settles each loader's room in the image cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.dist import get_world_size
from torch.utils.data import DataLoader

from .. import log
from ..cache.store import ImageCache
from ..compat import openmmlab
from ..loader import Loader, leaf_datasets
from .budget import room_left
from .limits import Limits
from .loaders import loaders_of
from .probe import Measurement, measure
from .timing import BeforeFirstBatch

_SHARE_OF_MEMORY = 4  # cache='auto' takes at most one part in so many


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
    ours = [one for one in loaders.values() if isinstance(one, Loader) and not one.cache.settled]
    found = {}
    for loader in ours:
        name, reason = loader.options.name, _why_no_cache(loader, repeated or 'train' in loaders)
        loader.cache.settled = True
        if reason:
            loader.choices['cache'] = f'no image cache, since {reason}'
        else:
            found[loader] = measured.get(name) or measure(loader)
    _share_cache(found, limits)
    return ours


def trim_caches(loaders: Sequence[Loader], room: int) -> None:
    """Fit their caches into the room that the workers leave."""
    total = sum(ImageCache.bytes_for(one.cache.size, one.cache.entries) for one in loaders)
    for loader in (one for one in loaders if one.cache.size and total > room):
        loader.cache.size = loader.cache.size * room // total
        loader.choices['cache'] = (
            f'the image cache takes up to {log.amount(loader.cache.size)}, which is what the '
            'workers leave of the free memory and /dev/shm'
        )


def report(loaders: Sequence[Loader]) -> None:
    """Log the room of each loader that could use a cache."""
    for loader in (one for one in loaders if one.cache.entries):
        log.info(
            f'{loader.options.key}: {loader.choices["cache"]}. gpuaug.cache takes '
            "False, or a size such as '16GB'."
        )


def _why_no_cache(loader: Loader, trains: bool) -> str:
    if not loader.options.cache:
        return 'gpuaug.cache is False'
    if loader.options.hindrance:
        return 'its steps run as in stock'
    if loader.options.decode == 'device':
        return "decode='device' leaves the workers nothing to keep"
    return '' if trains and loader.options.phase != 'test' else 'each image is read once'


def _share_cache(measured: Mapping[Loader, Measurement], limits: Limits) -> None:
    """The smallest set is served first, and last those whose crops have no known size yet."""
    needs = {}
    for loader, measurement in measured.items():
        survey = measurement.survey
        if measurement.error is not None:
            reason = f'no sample could be measured: {measurement.cause}'
            loader.choices['cache'] = f'no image cache, since {reason}'
        elif survey is None or not any(survey.in_cache):
            reason = "none of its images was seen to come from stock's LoadImageFromFile"
            loader.choices['cache'] = f'no image cache, since {reason}'
        else:
            entries = loader.cache.entries = _distinct_images(loader)
            needs[loader] = survey.cold, survey.bound(survey.in_cache, entries)
    if not needs:
        return
    asked, free = next(iter(needs)).options.cache, room_left([], limits)
    left = min(limits.memory // _SHARE_OF_MEMORY if isinstance(asked, str) else asked, free)
    if not isinstance(asked, str) and free < min(asked, sum(n for _, n in needs.values())):
        log.warn(
            f'gpuaug.cache is {log.amount(asked)}, and this rank has room for {log.amount(free)} '
            'in its memory and /dev/shm (docker --shm-size). The cache takes no more than that.'
        )
    cold_images = sum(loader.cache.entries for loader, (cold, _) in needs.items() if cold)
    for loader, (cold, need) in sorted(needs.items(), key=lambda item: item[1]):
        room, index = loader.cache, ImageCache.bytes_for(0, loader.cache.entries)
        share = max((left * room.entries // cold_images if cold else left) - index, 0)
        cold_images -= room.entries * cold
        if need <= share or cold or asked != 'auto':
            room.size = min(need, share)
            left -= room.size + index
            loader.choices['cache'] = f'the image cache takes up to {log.amount(room.size)}'
        else:
            loader.choices['cache'] = (
                f'no image cache, since the set needs about {log.amount(need)}, and '
                f'{log.amount(share)} is left of a quarter of the free memory, within /dev/shm'
            )


def _distinct_images(loader: Loader) -> int:
    """A wrapper may repeat its dataset, or take a part. Each rank validates its own share."""
    dataset: Any = loader.dataset
    images = min(len(dataset), sum(map(len, leaf_datasets(dataset))))
    return images if loader.options.phase == 'train' else -(-images // get_world_size())


class CacheHook(BeforeFirstBatch, openmmlab.AfterEachEpoch):
    """Settles the loaders that no worker guard has, and logs the image cache after each epoch."""

    def before_first_batch(self, runner: Any) -> None:
        # It is registered after the worker guard, and so runs after it.
        report(settle(loaders_of(runner), {}, Limits.read()))

    def before_val(self, runner: Any) -> None:
        self.after_any_epoch(runner)  # iteration-based training has no end of epoch before it

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        room = getattr(loaders_of(runner).get(mode), 'cache', None)
        if room is None or room.cache is None or not room.use['images']:
            return
        hits, images, used = room.use['hits'], room.use['images'], room.cache.used
        room.use.clear()
        runner.message_hub.update_info(f'cache/{mode}', dict(hits=hits, images=images, bytes=used))
        log.info(
            f'image cache in {mode}: {hits / images:.0%} of {images} images were hits; it holds '
            f'{log.amount(used)} of {log.amount(room.size)}.'
        )
