"""The limits that Linux control groups put on this process, as in a container. Elsewhere there are none."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quotas() -> Iterator[float]:
    """Each limit on CPU time, as a number of cores."""
    for folder in _folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and min(quota) > 0:
            yield quota[0] / quota[1]


def memory_limits() -> Iterator[int]:
    for folder in _folders("memory"):
        yield from _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")


def _folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version of the hierarchy."""
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (ROOT / controllers / part for part in (path, *path.parents))


def _numbers(path: Path) -> list[int]:
    """The integers in a cgroup file; none if it is missing or says `max`."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
