"""Returning freed memory to the operating system."""

import contextlib
import ctypes


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB for reuse. Other allocators have no such call."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
