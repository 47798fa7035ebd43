"""The CPU cores that this process may use."""

import math
import os

from shoal.system import cgroups


def usable_cores() -> int:
    """How many cores the affinity mask and any cgroup quota allow."""
    return min([len(_affinity()) or os.cpu_count() or 1, *map(math.ceil, cgroups.cpu_quotas())])


def pinned_cores() -> tuple[int, ...]:
    """The cores in the affinity mask. It is empty if there is no mask, or if a quota allows fewer."""
    return cores if len(cores := _affinity()) == usable_cores() else ()


def is_overloaded() -> bool:
    """Whether the machine has lately had more threads ready to run than it has cores."""
    return hasattr(os, "getloadavg") and os.getloadavg()[0] > (os.cpu_count() or 1)


def _affinity() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
