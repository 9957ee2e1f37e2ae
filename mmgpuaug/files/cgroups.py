"""The CPU time and the memory that this process's cgroups leave it, under v1 and v2."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folders, v1 and v2, and their ancestors, whose limits bind too.

    In a container the named folder may not exist, and the mount's top is the container's own.
    """
    for line in _words(root / 'proc/self/cgroup', '\n'):
        _, controllers, name = line.split(':', 2)
        if not controllers or controller in controllers.split(','):
            top = root / 'sys/fs/cgroup' / (controller if controllers else '')
            own = Path(name.lstrip('/'))
            yield from (top / folder for folder in (own, *own.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []


def cpu_quota(root: Path = Path('/')) -> float | None:
    """The tightest cgroup quota, in CPUs."""
    quotas = []
    for folder in _cgroups(root, 'cpu'):
        v1 = _words(folder / 'cpu.cfs_quota_us') + _words(folder / 'cpu.cfs_period_us')
        words = _words(folder / 'cpu.max') or v1
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def available_memory(root: Path = Path('/')) -> int:
    """Free RAM within every cgroup limit.

    File cache counts as free, since it gives way. Shared memory does not: the kernel lists it
    under ``file`` and ``cache``, but keeps its pages off the two lists that are read here.
    """
    free = [psutil.virtual_memory().available]
    for folder in _cgroups(root, 'memory'):
        limit = _words(folder / 'memory.max') or _words(folder / 'memory.limit_in_bytes')
        used = _words(folder / 'memory.current') or _words(folder / 'memory.usage_in_bytes')
        if limit and used and limit[0].isdigit():
            words = _words(folder / 'memory.stat')
            stat = dict(zip(words[::2], words[1::2], strict=False))
            lists = ('inactive_file', 'active_file')
            cache = sum(int(stat.get(f'total_{name}', stat.get(name, 0))) for name in lists)
            free.append(max(int(limit[0]) - int(used[0]) + cache, 0))
    return min(free)
