"""The atomic exchange with which ranks signal each other through shared memory."""

import ctypes
from collections.abc import Callable


def swap_function() -> Callable[[int, int, int], int]:
    """Exchanges the word at an address for a value, once it is not positive or some nanoseconds have passed.

    It is atomic, so a rank that sees the value also sees all that was written before it.
    """
    from shoal.backends.cpu.all_reduce import swap
    from shoal.backends.cpu.thread_pool import native

    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(native(swap))
