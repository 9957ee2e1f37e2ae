"""What this rank may use of the machine: cores, memory, /dev/shm and file descriptors."""

from __future__ import annotations

import os
import shutil
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..files.cgroups import available_memory, cpu_quota
from .ranks import Gather, is_distributed, likely_on_this_node, together

UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Limits:
    """One rank's share.

    Attributes:
        memory: Free RAM within the cgroup's limit. All shared memory counts against it.
        shared_memory: The room in /dev/shm, where torch puts the batches that are stock's.
        cores_reason: Which limit gave the cores.
    """

    cores: int
    memory: int
    shared_memory: int
    descriptors: int
    cores_reason: str = 'the CPU affinity'
    ranks: int = 1

    @classmethod
    def read(
        cls, root: Path = Path('/'), ranks: int | None = None, gather: Gather = together
    ) -> Limits:
        """Measure now. Under a launcher, every rank that ``gather`` asks must call it.

        Args:
            root: Where ``proc``, ``sys`` and ``dev`` are.
            ranks: How many will share the machine; by default, as many as do now.
        """
        allowed = _affinity()
        ranks, rivals = _neighbours(allowed, gather) if ranks is None else (ranks, ranks)
        cores, reason = len(allowed) / rivals, f'an affinity of {len(allowed)} CPUs'
        quota = cpu_quota(root)
        if quota is not None and quota / ranks < cores:
            cores, reason, rivals = quota / ranks, f'a cgroup quota of {quota:g} CPUs', ranks
        if rivals > 1:
            reason += f' shared by {rivals} ranks'
        shm = root / 'dev/shm'
        shared = shutil.disk_usage(shm).free if shm.is_dir() else UNLIMITED
        memory = available_memory(root) // ranks
        return cls(max(int(cores), 1), memory, shared // ranks, _descriptors(), reason, ranks)


def _affinity() -> frozenset[int]:
    if hasattr(os, 'sched_getaffinity'):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _neighbours(allowed: frozenset[int], gather: Gather) -> tuple[int, int]:
    """The ranks on this node, and those of them that may run on our CPUs."""
    if not (gather is together and is_distributed()):
        return (likely_on_this_node(),) * 2
    host = socket.gethostname()
    local = [cpus for name, cpus in gather((host, allowed)) if name == host]
    return len(local), sum(bool(cpus & allowed) for cpus in local)


def _descriptors() -> int:
    if sys.platform == 'win32':
        return UNLIMITED
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return UNLIMITED if soft < 0 else soft - psutil.Process().num_fds()
