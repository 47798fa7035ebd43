"""Matrix products."""

from __future__ import annotations

from shoal import ops
from shoal.formats.onnx import qdq
from shoal.formats.onnx.registry import converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Value, apply
from shoal.ops.einsum import einsum
from shoal.ops.host_ops import Determinant


@converts("MatMul")
def matmul(call: NodeContext, x: Value, y: Value) -> Value:
    return qdq.matmul(call.scope.importer.dequantised, x, y)


@converts("Gemm")
def gemm(
    call: NodeContext,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(y.ndim == 2, f"the second operand must be a matrix, and it is {y.type}")
    left = x.swapaxes(-1, -2) if transA and x.ndim > 1 else x
    result = qdq.matmul(call.scope.importer.dequantised, left, y, bool(transB))
    result = result if alpha == 1 else result * alpha
    if bias is not None and beta != 0:
        result = result + (bias if beta == 1 else bias * beta)
    return result.astype(x.dtype)


@converts("Einsum")
def einstein_sum(call: NodeContext, first: Value, *rest: Value, equation: str) -> Value:
    return einsum(equation, first, *rest)


@converts("GroupedMatMul")
def grouped_matmul(
    call: NodeContext, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """Each row of `x` by each of the matrices that its row of `groups` names."""
    require((x.ndim, weights.ndim, groups.ndim) == (2, 3, 2), "the operands must have 2, 3 and 2 axes")
    chosen = ops.take(weights.swapaxes(1, 2) if transB else weights, groups, 0)
    result = (x[:, None, None] @ chosen)[:, :, 0]
    return result if bias is None else result + ops.take(bias, groups, 0)


@converts("Det")
def determinant(call: NodeContext, x: Value) -> Value:
    return apply(Determinant(), x)
