"""How much memory this process may use, and giving back what it no longer needs."""

import contextlib
import ctypes
import functools
import gc
import mmap
import os
from collections.abc import Iterator

from shoal.errors import ShoalError
from shoal.system import cgroups


@functools.cache
def usable_memory() -> int:
    """Bytes of physical memory, or the cgroup's limit where that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.memory_limits()])


def require_memory(size: int, purpose: str) -> None:
    """Refuse an allocation that cannot fit, before the operating system kills the process for it."""
    if size > usable_memory():
        raise ShoalError(
            f"{purpose} needs {format_bytes(size)} of memory, "
            f"and this machine has {format_bytes(usable_memory())}"
        )


def can_map(count: int, size: int) -> bool:
    """Whether the system would now grant `count` more mappings of `size` bytes each."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        for number in range(count):  # neighbours with equal permissions would merge into one
            access = mmap.PROT_READ | mmap.PROT_WRITE * (number % 2)
            held.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE, access))
        return True
    return False


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB for reuse. Other allocators have no such call."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Passes make many small objects, and Python's collector would spend a third of the time walking them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
