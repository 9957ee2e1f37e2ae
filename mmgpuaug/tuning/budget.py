"""Fits the workers of dataloaders that are alive together into the limits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from .. import log
from ..loader import phase_of
from ..loader.workers import SPARE_SLOTS
from .limits import Limits

_USABLE = 0.8  # of what is free; the rest is for batches larger than those measured
_DESCRIPTORS_PER_WORKER = 6  # its queue's pipes, and the handles on its process


@dataclass
class Demand:
    """What one dataloader asks for, what its batches cost, and why it was cut.

    Attributes:
        name: See ``loader.names``.
        stays: Whether its workers live on while another loader runs, even if not persistent.
        restartable: Whether its workers hold no state that a restart would lose.
        pinned: Whether its batches are copied to pinned memory.
        slot_bytes: If its batches go through a ring, the size of a slot. A ring needs no copy.
        cold_bytes: The size of a batch that is too large for a slot until its boxes are known.
        keeps_ring: Whether its ring lives on while another loader runs.
        avoids_shm: Whether batches that have no slot stay out of /dev/shm, where torch puts them.
        by_name: Whether torch shares tensors in /dev/shm by their names, and keeps no file open.
    """

    name: str
    workers: int
    prefetch: int
    persistent: bool
    batch_bytes: int = 0
    batch_descriptors: int = 1
    worker_bytes: int = 0
    slot_bytes: int = 0
    cold_bytes: int = 0
    keeps_ring: bool = True
    stays: bool = False
    restartable: bool = False
    pinned: bool = False
    avoids_shm: bool = False
    by_name: bool = False
    reasons: list[str] = field(default_factory=list)

    @property
    def batches(self) -> int:
        """In flight: those in the queues, the one in use, and the one being uploaded."""
        return self.workers * self.prefetch + SPARE_SLOTS if self.workers else 0

    @property
    def lasts(self) -> bool:
        """Whether its workers outlive its turn."""
        return self.persistent or self.stays

    def idle_ring(self) -> int:
        """What it holds while it has no workers."""
        return self.batches * self.slot_bytes if self.keeps_ring and not self.lasts else 0

    def shared_memory(self) -> int:
        return self.batches * ((self.slot_bytes or self.batch_bytes) + self.cold_bytes)

    def shm(self) -> int:
        """The part of its shared memory that lies in /dev/shm."""
        return 0 if self.slot_bytes or self.avoids_shm else self.shared_memory()

    def memory(self) -> int:
        """Shared memory is RAM too, and each worker also holds the batch that it is making."""
        own = self.workers * (self.worker_bytes + max(self.batch_bytes, self.cold_bytes))
        copied = (self.cold_bytes if self.slot_bytes else self.batch_bytes) * self.pinned
        # torch rounds a pinned block up to a power of two, and keeps it.
        block = copied and 1 << (copied - 1).bit_length()
        return self.shared_memory() + own + self.batches * block

    def descriptors(self) -> int:
        """Those of the training process. It closes a batch's files once it has a pinned copy."""
        held = min(self.batches, 1) if self.pinned and not self.slot_bytes else self.batches
        each = 0 if self.by_name and self.shm() else self.batch_descriptors
        return held * each + self.workers * _DESCRIPTORS_PER_WORKER


def fit(asked: Sequence[Demand], limits: Limits) -> list[Demand]:
    """The demands, cut as little as the limits allow."""
    demands = [replace(demand, reasons=[]) for demand in asked]
    for demand in demands:
        if demand.workers > limits.cores:
            demand.workers = limits.cores
            demand.reasons.append(
                f'this rank has {limits.cores} core(s), from {limits.cores_reason}'
            )
    # Idle workers use no core, so loaders that each fit are left alone. Once one has had to be
    # cut, they take turns instead of halving the training's workers.
    if any(demand.reasons for demand in demands) and sum(d.workers for d in demands) > limits.cores:
        for demand in (d for d in demands if d.persistent and d.restartable and not d.stays):
            demand.persistent = False
            demand.reasons.append("the loaders' workers take turns")
    if peak(demands, Demand.shm) > _USABLE * limits.shared_memory:
        for demand in demands:
            demand.avoids_shm = demand.shm() > 0
    resources: list[tuple[str, Callable[[Demand], int], int, Callable[[int], str]]] = [
        ('RAM', Demand.memory, limits.memory, log.amount),
        ('file descriptors', Demand.descriptors, limits.descriptors, str),
    ]
    for name, cost, limit, show in resources:
        needed = show(peak(demands, cost))
        reason = f'the loaders would take {needed} of {name}, with {show(limit)} free'
        while peak(demands, cost) > max(_USABLE * limit, 0):
            largest = max(reversed(demands), key=cost)
            idle = max(demands, key=Demand.idle_ring)
            if cost is Demand.memory and idle.idle_ring() and len(demands) > 1:
                idle.keeps_ring = False  # making it anew each epoch costs less than a worker
                continue
            if largest.prefetch > 1:
                largest.prefetch -= 1
            else:
                largest.workers -= 1
            if reason not in largest.reasons:
                largest.reasons.append(reason)
    for demand in demands:
        demand.persistent &= demand.workers > 0
    return demands


def room_left(demands: Sequence[Demand], limits: Limits) -> int:
    """The memory that can be had beside these demands."""
    return int(max(_USABLE * limits.memory - peak(demands, Demand.memory), 0))


def peak(demands: Sequence[Demand], cost: Callable[[Demand], int]) -> int:
    """The cost of the running loaders, plus what the others keep: their workers, or their rings.

    The loaders of training run together. Those of validation and test run one after another.
    """
    kept, turns = 0, Counter[int | None]()
    for number, demand in enumerate(demands):
        # An idle ring is memory, but none of /dev/shm's, and it holds no batch's descriptors.
        idle = cost(demand) if demand.lasts else demand.idle_ring() * (cost is Demand.memory)
        kept += idle
        turns[None if phase_of(demand.name) == 'train' else number] += cost(demand) - idle
    return kept + max(turns.values(), default=0)
