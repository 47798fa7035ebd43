"""The CPU and memory limits that Linux cgroups put on this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quotas() -> Iterator[float]:
    """Yield each cgroup limit on this process's CPU time, as a number of cores."""
    for folder in _folders("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            yield quota[0] / quota[1]


def memory_limits() -> Iterator[int]:
    """Yield each cgroup limit on this process's memory, in bytes."""
    for folder in _folders("memory"):
        yield from _numbers(folder, "memory.max") + _numbers(folder, "memory.limit_in_bytes")


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, under both cgroup v1 and v2."""
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (ROOT / controllers / part for part in (path, *path.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Read the integers in some cgroup files. The list is empty if any file is missing or says `max`."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
