"""Names the setting that would end a wait for data."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import psutil

from .. import log
from ..files import nvcodec
from ..loader import Loader
from .budget import Demand, fit
from .limits import Limits
from .pace import WORTH_IT, Feed, Outlook

_BUSY = 0.8  # a decoder that works for this share of a step is what the step waits for


class _Remedy(NamedTuple):
    gain: float
    setting: str


def advise(loader: Loader, outlook: Outlook, limits: Limits, on_card: Feed | None = None) -> None:
    """Log one line, unless no setting would help.

    Args:
        on_card: The feed if the card decoded, where only a setting or a package keeps it from that.
    """
    pace, remedies = outlook.pace, [more_workers(loader, outlook, limits)]
    auto = loader.options.setting("decode='auto'")
    if on_card is not None:
        needs = [f'nvImageCodec ({nvcodec.INSTALL})'] * (nvcodec.library() is None)
        needs += [auto] * (loader.options.decode != 'auto')
        setting = f'With {" and ".join(needs)}, the card could decode the JPEGs, which'
        remedies.append(_Remedy(outlook.gain(on_card), setting))
    waits = f'training waits for {loader.options.key} {pace.waited / pace.step:.0%} of its time.'
    best = max(remedy.gain for remedy in remedies)
    if best >= WORTH_IT:
        gain, setting = next(one for one in remedies if one.gain * WORTH_IT > best)
        log.info(f'{waits} {setting} would make it up to {gain:.1f} times as quick.')
    elif loader.options.decode == 'device' and pace.decoding >= _BUSY * pace.step:
        log.info(
            f'{waits} The decoder on {loader.options.device} takes {1000 * pace.decoding:.0f} ms a '
            f'batch. {auto} uses it only if the workers are slower.'
        )


def more_workers(loader: Loader, outlook: Outlook, limits: Limits) -> _Remedy:
    """What ``num_workers='auto'`` would gain."""
    workers = loader.num_workers + _room_for_workers(loader, limits)
    key = f'{loader.options.key}.' if loader.options.in_config else ''
    return _Remedy(
        outlook.gain(outlook.feed._replace(workers=workers)),
        f"{key}num_workers='auto' ({workers} in place of {loader.num_workers})",
    )


def _room_for_workers(loader: Loader, limits: Limits) -> int:
    """How many more would fit in the cores, and in the memory that is free now."""
    if hasattr(loader, 'auto_workers') or loader.num_workers >= limits.cores:
        return 0
    private, slot = [0], loader.ring.slot_bytes
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):  # it may have ended since
            private.append(child.memory_full_info().uss)
    more = Demand(loader.options.name, limits.cores - loader.num_workers, 2, persistent=False)
    more.batch_bytes, more.slot_bytes, more.worker_bytes = slot, slot, max(private)
    return fit([more], limits)[0].workers
