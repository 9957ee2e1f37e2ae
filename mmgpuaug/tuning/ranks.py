"""What a rank knows of the others.

A runner takes all its ranks through the same steps, so they can ask one another. A loader in the
user's own loop may be read by one rank alone, which would wait for ever for an answer.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

# Gives a value, and gets those of all ranks that take part.
Gather = Callable[[Any], list]


def alone(value: Any) -> list:
    return [value]


def together(value: Any) -> list:
    """Every rank must call it."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


def likely_on_this_node() -> int:
    """As many as torchrun says, or else one for each card."""
    if 'LOCAL_WORLD_SIZE' in os.environ or world_size() == 1:
        return int(os.environ.get('LOCAL_WORLD_SIZE', 1))
    return min(world_size(), torch.cuda.device_count() or world_size())
