"""How much a full image cache would need, and what it would gain."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from ... import log
from ...cache import CacheRoom
from ...compat import pytorch
from ...loader import Loader
from ...loader.parcel import Ticket
from ...plan import Key
from ...tuning.caching import estimate_need
from ...tuning.limits import Limits
from ...tuning.probe import measure_all
from ...tuning.sizes import some_indices
from .findings import Findings

_TIMED = 8  # samples
_HEADER = ('loader', 'images', 'all need', 'its room', 'hits', 'ms a sample', 'on a hit', 'gain')


def check_cache(
    guarded: Mapping[str, Loader],
    trial: Callable[[str], Loader],
    limits: Limits,
    findings: Findings,
) -> None:
    """Print a row for each loader whose images can be kept.

    Args:
        guarded: The loaders as the guards leave them.
        trial: Gives one of them anew, with no workers.
    """
    rows, rooms = [], []
    measured = measure_all({name: one for name, one in guarded.items() if not one.cache.need})
    for name, loader in guarded.items():
        room = loader.cache
        if name in measured and (why := estimate_need(loader, measured[name], limits)):
            print(f'{loader.options.key} can have none, since {why}.')
            continue
        if room.is_guess:
            figures = [f'at most {log.amount(room.need)}', log.amount(room.size), *'????']
        else:
            without, hit = (_milliseconds(trial(name), size) for size in (0, limits.memory))
            figures = [log.amount(room.need), log.amount(room.size), f'{room.share:.0%}']
            figures += [f'{without:.2f}', f'{hit:.2f}', f'{without / hit:.1f} times']
        rows.append((name, room.entries, *figures))
        rooms.append(room)
    if rows:
        print(log.table(_HEADER, rows))
        print("The times are a worker's. The gain is what a full cache would give it.")
    if any(room.is_guess for room in rooms):
        print('? is not known until a network has seen the images.')
    elif any(room.size and room.size < room.need and room.keeps_pixels for room in rooms):
        need = sum(room.need for room in rooms)
        findings.advice.append(
            f"The image cache holds only a part. gpuaug.cache='{need // 10**6 + 1}MB' would hold "
            'all, in memory, or on a fast local disk with gpuaug.cache_dir.'
        )


def _milliseconds(loader: Loader, size: int) -> float:
    """A sample's loading in a later epoch, with a cache in memory of this size."""
    dataset: Any = loader.dataset
    indices = some_indices(dataset, _TIMED)
    together = loader.batch_size or 1
    times = []
    with pytorch.replaced(loader, 'cache', CacheRoom(size)):
        fetcher = loader.fetcher()
        for _ in range(3):
            start = time.perf_counter()
            for first in range(0, len(indices), together):
                fetcher[Ticket(indices[first : first + together], Key(batch=first))]
            times.append(time.perf_counter() - start)
    return 1e3 * min(times[1:]) / len(indices)
