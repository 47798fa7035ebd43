"""GEMMs through cuBLAS or hipBLAS, called with ctypes.

CuPy's wrappers refuse a stream that is being captured into a graph, though cuBLAS allows it. So this module
calls the library that CuPy has loaded directly, and finds its symbols through CuPy's extension module.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import cupy

from shoal.errors import ShoalError
from shoal.ir import DType
from shoal.kernels.gpu.schedule_selection import BlasGemm, BlasOperand

WORKSPACE_BYTES = 32 << 20
"""The cuBLAS workspace size that NVIDIA advises for its largest GPUs. Without a workspace, cuBLAS would
allocate memory in every replay of a CUDA graph."""
_TF32_MATH = 3


class Blas:
    """A cuBLAS or hipBLAS handle. Create and use it with its GPU current, from one thread at a time."""

    def __init__(self, workspace: int, *, tf32: bool) -> None:
        self._hip, self._workspace, self._handle = cupy.cuda.runtime.is_hip, workspace, c_void_p()
        self._prefix, self._v2 = ("hipblas", "") if self._hip else ("cublas", "_v2")
        try:
            self._library = ctypes.CDLL(cupy.cuda.cublas.__file__)
        except (ImportError, OSError) as error:
            raise ShoalError(f"large matmuls need {self._prefix}, which is missing: {error}") from None
        self._call(f"Create{self._v2}", ctypes.byref(self._handle))
        if tf32 and not self._hip:
            self._call("SetMathMode", self._handle, c_int(_TF32_MATH))

    def multiply(self, gemm: BlasGemm, addresses: list[int], stream: Any) -> None:
        """Enqueue a GEMM on a CuPy stream, as result.T = right.T @ left.T, since BLAS is column-major."""
        self._call(f"SetStream{self._v2}", self._handle, c_void_p(stream.ptr))
        if not self._hip:  # cublasSetStream resets the workspace, so it is set again each time
            self._call("SetWorkspace_v2", self._handle, c_void_p(self._workspace), c_size_t(WORKSPACE_BYTES))
        letter, scalar = ("S", ctypes.c_float) if gemm.dtype is DType.float32 else ("D", ctypes.c_double)
        left_op, *left = self._operand(gemm, gemm.left, gemm.size_k, addresses[0])
        right_op, *right = self._operand(gemm, gemm.right, gemm.columns, addresses[1])
        _, *result = self._operand(gemm, gemm.result, gemm.columns, addresses[2])
        batched = gemm.batch > 1
        self._call(
            letter + ("gemmStridedBatched" if batched else f"gemm{self._v2}"),
            *(self._handle, right_op, left_op, c_int(gemm.columns), c_int(gemm.rows), c_int(gemm.size_k)),
            *(ctypes.byref(scalar(1)), *right, *left, ctypes.byref(scalar(0)), *result),
            *[c_int(gemm.batch)] * batched,
        )

    def _operand(self, gemm: BlasGemm, matrices: BlasOperand, columns: int, address: int) -> list[Any]:
        """One matrix's BLAS arguments: transpose flag, address, leading dimension and any batch stride."""
        row_major = matrices.column_stride == 1 and matrices.row_stride >= columns
        return [
            c_int((111 if self._hip else 0) + (not row_major)),
            c_void_p(address + matrices.offset * gemm.dtype.itemsize),
            c_int(matrices.row_stride if row_major else matrices.column_stride),
            *[c_int64(matrices.batch_stride)] * (gemm.batch > 1),
        ]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            cause = ": the GPU has too little memory" if status == (2 if self._hip else 3) else ""
            raise ShoalError(f"{self._prefix}{name} failed with status {status}{cause}")
