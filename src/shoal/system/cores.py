"""The CPU cores that this process may use."""

import math
import os

from shoal.system import cgroups


def usable_cores() -> int:
    """The number of cores that this process's affinity mask and any cgroup CPU quota allow."""
    return min([len(_affinity()) or os.cpu_count() or 1, *map(math.ceil, cgroups.cpu_quotas())])


def pinned_cores() -> tuple[int, ...]:
    """The core ids in the affinity mask, or () if there is no mask or a cgroup quota allows fewer cores."""
    return cores if len(cores := _affinity()) == usable_cores() else ()


def is_overloaded() -> bool:
    """Whether the one-minute load average is higher than the machine's number of cores."""
    return hasattr(os, "getloadavg") and os.getloadavg()[0] > (os.cpu_count() or 1)


def _affinity() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
