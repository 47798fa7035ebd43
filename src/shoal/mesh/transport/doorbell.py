"""The atomic exchange with which ranks signal each other through shared memory."""

import ctypes
from collections.abc import Callable


def atomic_exchange() -> Callable[[int, int, int], int]:
    """Return a native function `exchange(address, value, timeout_ns)` for doorbells in shared memory.

    The function waits until the 64-bit word at `address` is zero or negative, or until the timeout. It then
    stores `value` and returns the old word. The exchange is atomic and ordered, so a rank that reads the
    value also sees everything that was written before it.
    """
    from shoal.backends.cpu.all_reduce import wait_and_exchange
    from shoal.backends.cpu.runtime_codegen import native

    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(
        native(wait_and_exchange)
    )
