"""How much memory this process has used."""

import resource
import sys


def peak_bytes() -> int:
    """The most that has been resident at once. On Linux, `getrusage` would count the parent's peak too."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
