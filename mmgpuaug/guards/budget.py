"""Fits the workers of dataloaders that are alive together into the limits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from .. import log
from ..loader.workers import SPARE_SLOTS
from .limits import Limits

_USABLE = 0.8  # of what is free; the rest is for batches larger than those measured
_DESCRIPTORS_PER_WORKER = 6  # its queue's pipes, and the handles on its process


@dataclass
class Demand:
    """What one dataloader asks for, what its batches cost, and why it was cut.

    Attributes:
        stays: Whether its workers live on while another loader runs, even if not persistent.
        restartable: Whether its workers hold no state that a restart would lose.
        pinned: Whether its batches are copied to pinned memory.
        slot_bytes: If its batches go through a ring, the size of a slot. A ring needs no copy.
        cold_bytes: The size of a batch that is too large for a slot until its boxes are known.
        keeps_ring: Whether its ring lives on while another loader runs.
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

    def memory(self) -> int:
        """Shared memory is RAM too, and each worker also holds the batch that it is making."""
        own = self.workers * (self.worker_bytes + max(self.batch_bytes, self.cold_bytes))
        copied = (self.cold_bytes if self.slot_bytes else self.batch_bytes) * self.pinned
        # torch rounds a pinned block up to a power of two, and keeps it.
        block = copied and 1 << (copied - 1).bit_length()
        return self.shared_memory() + own + self.batches * block

    def descriptors(self) -> int:
        return self.batches * self.batch_descriptors + self.workers * _DESCRIPTORS_PER_WORKER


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
            demand.reasons.append('train and validation workers take turns')
    resources: list[tuple[str, Callable[[Demand], int], int, Callable[[int], str]]] = [
        ('/dev/shm', Demand.shared_memory, limits.shared_memory, log.amount),
        ('RAM', Demand.memory, limits.memory, log.amount),
        ('file descriptors', Demand.descriptors, limits.descriptors, str),
    ]
    for name, cost, limit, show in resources:
        needed = show(_peak(demands, cost))
        reason = f'the loaders would take {needed} of {name}, with {show(limit)} free'
        while _peak(demands, cost) > max(_USABLE * limit, 0):
            largest = max(reversed(demands), key=cost)
            idle = max(demands, key=Demand.idle_ring)
            if cost is not Demand.descriptors and idle.idle_ring() and len(demands) > 1:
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
    """The shared memory that can be had beside these demands."""
    shared = _USABLE * limits.shared_memory - peak_shared_memory(demands)
    return int(max(min(shared, _USABLE * limits.memory - _peak(demands, Demand.memory)), 0))


def peak_shared_memory(demands: Sequence[Demand]) -> int:
    return _peak(demands, Demand.shared_memory)


def _peak(demands: Sequence[Demand], cost: Callable[[Demand], int]) -> int:
    """The running loader's cost, plus what the others keep: their workers, or only their rings."""
    idle = [
        cost(d) if d.lasts else d.idle_ring() * (cost is not Demand.descriptors) for d in demands
    ]
    return sum(idle) + max(
        (cost(d) - kept for d, kept in zip(demands, idle, strict=True)), default=0
    )
