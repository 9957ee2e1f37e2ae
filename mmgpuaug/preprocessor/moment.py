"""Where a run is now."""

from __future__ import annotations

import torch
from mmengine.dist import get_rank
from mmengine.logging import MessageHub

from ..plan import Key


def moment(loader: str, hub: MessageHub | None = None) -> Key:
    """The key of this iteration's batch. By default the hub is the current one."""
    hub = hub or MessageHub.get_current_instance()
    seed, epoch, iteration = (hub.get_info(name) for name in ('seed', 'epoch', 'iter'))
    seed = torch.initial_seed() if seed is None else seed
    return Key(int(seed), get_rank(), loader, epoch or 0, 0, iteration or 0)
