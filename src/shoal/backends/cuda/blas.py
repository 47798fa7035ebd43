"""Products through cuBLAS or hipBLAS.

CuPy's own wrappers refuse a stream that is being captured, though cuBLAS allows it. So this calls the very
library that CuPy has loaded, whose functions can be found through CuPy's extension module.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import cupy

from shoal.errors import ShoalError
from shoal.ir import DType
from shoal.kernels.gpu.schedule_selection import BlasGemm, Matrices

WORKSPACE_BYTES = 32 << 20
"""What NVIDIA advises for its largest cards. Given none, cuBLAS would allocate in every replay of a graph."""
_TF32_MATH = 3


class Blas:
    """Make and use it with its card current, from one thread at a time."""

    def __init__(self, workspace: int, *, tf32: bool) -> None:
        self._hip, self._workspace, self._handle = cupy.cuda.runtime.is_hip, workspace, c_void_p()
        self._prefix, self._v2 = ("hipblas", "") if self._hip else ("cublas", "_v2")
        try:
            self._library = ctypes.CDLL(cupy.cuda.cublas.__file__)
        except (ImportError, OSError) as error:
            raise ShoalError(
                f"large matrix products need {self._prefix}, which is missing: {error}"
            ) from None
        self._call(f"Create{self._v2}", ctypes.byref(self._handle))
        if tf32 and not self._hip:
            self._call("SetMathMode", self._handle, c_int(_TF32_MATH))

    def multiply(self, gemm: BlasGemm, addresses: list[int], stream: int) -> None:
        """The library's matrices are column-major, so it is asked for result.T = right.T @ left.T."""
        self._call(f"SetStream{self._v2}", self._handle, c_void_p(stream))
        if not self._hip:  # setting the stream forgets the workspace
            self._call("SetWorkspace_v2", self._handle, c_void_p(self._workspace), c_size_t(WORKSPACE_BYTES))
        letter, number = ("S", ctypes.c_float) if gemm.dtype is DType.float32 else ("D", ctypes.c_double)
        shapes = (gemm.rows, gemm.depth), (gemm.depth, gemm.columns), (gemm.rows, gemm.columns)
        (left_form, *left), (right_form, *right), (_, *result) = (
            self._operand(gemm, *each)
            for each in zip((gemm.left, gemm.right, gemm.result), shapes, addresses)
        )
        batched = gemm.batch > 1
        self._call(
            letter + ("gemmStridedBatched" if batched else f"gemm{self._v2}"),
            *(self._handle, right_form, left_form, c_int(gemm.columns), c_int(gemm.rows), c_int(gemm.depth)),
            *(ctypes.byref(number(1)), *right, *left, ctypes.byref(number(0)), *result),
            *[c_int(gemm.batch)] * batched,
        )

    def _operand(self, gemm: BlasGemm, matrices: Matrices, shape: tuple[int, int], address: int) -> list[Any]:
        """Whether the library is to transpose it, its address, its leading dimension and any batch stride."""
        row_major = matrices.column_stride == 1 and matrices.row_stride >= shape[1]
        return [
            c_int((111 if self._hip else 0) + (not row_major)),
            c_void_p(address + matrices.offset * gemm.dtype.itemsize),
            c_int(matrices.row_stride if row_major else matrices.column_stride),
            *[c_int64(matrices.batch_stride)] * (gemm.batch > 1),
        ]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            cause = ": the card has too little memory" if status == (2 if self._hip else 3) else ""
            raise ShoalError(f"{self._prefix}{name} failed with status {status}{cause}")
