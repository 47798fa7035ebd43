"""The stand-in for cuBLAS and hipBLAS: column-major GEMMs in NumPy.

As in CuPy, this module's `__file__` is a shared library in which the BLAS functions can be found.
"""

import ctypes

import numpy as np

from . import compiler, memory, runtime, streams

_INVALID_VALUE, _TF32_MATH = 7, 3


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int64), ctypes.c_double, ctypes.c_double)
def _on_gemm(fields, alpha, beta):
    stream, workspace, math, size, transa, transb, m, n, k, batch = fields[:10]
    queue = streams.by_pointer(stream)
    try:
        assert {transa, transb} <= {0, 1} and (alpha, beta) == (1, 0)
        assert workspace or runtime.is_hip or not queue.is_capturing(), "the graph would allocate"
        a = _matrices(size, batch, m, k, transa, *fields[10:13])
        b = _matrices(size, batch, k, n, transb, *fields[13:16])
        c = _matrices(size, batch, m, n, False, *fields[16:19])
        assert not np.may_share_memory(a, c) and not np.may_share_memory(b, c)
        rounded = _as_tf32 if math == _TF32_MATH and size == 4 else np.asarray

        def multiply():
            streams.counts["gemms"] += 1
            with np.errstate(all="ignore"):
                c[...] = rounded(a) @ rounded(b)

        queue.enqueue(multiply)
    except Exception:  # an exception cannot propagate through the C caller
        return _INVALID_VALUE
    return 0


def _matrices(size, batch, rows, columns, transposed, address, leading, stride):
    if transposed:
        return _matrices(size, batch, columns, rows, False, address, leading, stride).swapaxes(1, 2)
    assert leading >= max(rows, 1)
    chunk, strides = memory.chunk_at(address), (stride * size, size, leading * size)
    return np.ndarray((batch, rows, columns), f"f{size}", chunk.bytes, address - chunk.start, strides)


def _as_tf32(matrices):
    return (np.ascontiguousarray(matrices).view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)


_library = compiler.support()
ctypes.c_void_p.in_dll(_library, "on_gemm").value = ctypes.cast(_on_gemm, ctypes.c_void_p).value
__file__ = str(_library._name)
