"""Measures the peak resident memory of the current process."""

import resource
import sys


def peak_bytes() -> int:
    """Return the peak resident set size. Linux uses /proc, since `getrusage` includes the parent's peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
