"""The limits that `ulimit` puts on this process."""

import contextlib
import resource
import sys
from pathlib import Path


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files to `count`, or as near to it as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def spare_address_space() -> int | None:
    """How many more bytes the process may map under `ulimit -v`, or None if no such limit is enforced."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or sys.platform != "linux":
        return None
    return limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
