"""Finds the boxes that 0.1.0 and 0.2.0 have stored. They keyed a box by the steps before it."""

from __future__ import annotations

from typing import Any

from ..lazy.steps import Call
from ..transforms.device import steps_before
from .viewing import Look, ViewingStep, cache_key


def older_box(crop: Any, look: Look, call: Call) -> bytes | None:
    """The box that the crop's file holds for this image under an older key, if it holds one."""
    origin, steps = look.origin, steps_before(call)
    if origin.history is None:
        return None
    for first in (False, True):
        network = crop._first_key if first else crop._key
        history = [_signature(step, first) for step in steps]
        for digest, by_file in ((origin.pixels, False), (origin.file, True)):
            if box := crop.store.get(cache_key(network, history, digest), by_file):
                return box
    return None


def _signature(step: Any, first: bool) -> str:
    if isinstance(step, ViewingStep):
        return step.signature().replace(
            repr(step._key), repr(step._first_key if first else step._key)
        )
    settings = {key: value for key, value in vars(step).items() if key != 'transforms'}
    inner = [_signature(one, first) for one in getattr(step, 'transforms', ())]
    return f'{type(step).__name__}{sorted(settings.items())}{inner}'
