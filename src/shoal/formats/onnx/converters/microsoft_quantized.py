"""The ops that ONNX Runtime's quantisers write, beyond the standard ones."""

from __future__ import annotations

from collections.abc import Sequence

from shoal import ops
from shoal.formats.onnx import low_precision, values
from shoal.formats.onnx.converters import quantization
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import Attributes, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.values import Item, LowPrecision
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import ceil_divide
from shoal.ops.operands import one_axis

_TRIPLES = "it needs a scale and a zero point for each operand and for the result"

converts("com.microsoft.QuantizeLinear")(quantization.quantize)
converts("com.microsoft.DequantizeLinear")(quantization.dequantize)


@converts("com.microsoft.MatMulIntegerToFloat")
def dequantised_matmul(
    call: NodeContext,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    factor = widened(x_scale) * y_scale
    result = quantization.matmul(call, x, y, x_zero, y_zero).astype(factor.dtype) * factor
    return (result if bias is None else result + bias).astype(x_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def matmul_by_range(
    call: NodeContext,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, scale, zero = quantization.quantised_by_range(x)
    return dequantised_matmul(call, codes, y, scale, y_scale, zero, y_zero, bias)


@converts("com.microsoft.QGemm")
def gemm(
    call: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Item:
    sums = quantization.matmul(call, x.T if transA else x, y.T if transB else y, x_zero, y_zero)
    result = (sums if bias is None else sums + bias).astype(x_scale.dtype) * (x_scale * y_scale * alpha)
    return result if scale is None else quantization.quantize(call, result, scale, zero)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(call: NodeContext, *operands: Value) -> Item:
    require(len(operands) == 8, _TRIPLES)
    result = call.as_op(_standard_name(call), {}, *_dequantised(call, operands[:6]))
    return quantization.quantize(call, result, *operands[6:])


@converts(
    *(f"com.microsoft.QLinear{name}" for name in ("LeakyRelu", "Sigmoid", "AveragePool", "GlobalAveragePool"))
)
def unary(
    call: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: int = 0,
    others: Attributes,
) -> Item:
    real = quantization.dequantize(call, x, x_scale, x_zero)
    result = call.as_op(_standard_name(call), others, ops.moveaxis(real, -1, 1) if channels_last else real)
    return quantization.quantize(call, ops.moveaxis(result, 1, -1) if channels_last else result, scale, zero)


@converts("com.microsoft.QLinearSoftmax")
def softmax(
    call: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Item:
    axes = range(one_axis("QLinearSoftmax", axis, x.ndim), x.ndim) if opset < 13 else axis
    result = ops.softmax(quantization.dequantize(call, x, x_scale, x_zero), axes)
    return quantization.quantize(call, result, scale, zero)


@converts("com.microsoft.QLinearConcat")
def concatenate(call: NodeContext, scale: Value, zero: Value, *rest: Value, axis: int) -> Item:
    return quantization.quantize(call, ops.concatenate(_dequantised(call, rest), axis), scale, zero)


@converts("com.microsoft.QLinearWhere")
def where(call: NodeContext, condition: Value, *rest: Value) -> Item:
    require(len(rest) == 8, _TRIPLES)
    return quantization.quantize(
        call, call.as_op("Where", {}, condition, *_dequantised(call, rest[:6])), *rest[6:]
    )


def _dequantised(call: NodeContext, triples: Sequence[Value]) -> list[Value]:
    require(triples and len(triples) % 3 == 0, _TRIPLES)
    return [quantization.dequantize(call, *triples[first : first + 3]) for first in range(0, len(triples), 3)]


def _standard_name(call: NodeContext) -> str:
    return call.op_type.removeprefix("com.microsoft.QLinear")


@converts("com.microsoft.MatMulNBits")
def matmul_by_blocks(
    call: NodeContext,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Value:
    """The weights become floats when they are set. `accuracy_level` only allows less precision."""
    require(groups is None, "g_idx is not supported")
    require(block_size > 0, f"block_size must be positive, and it is {block_size}")
    blocks = ceil_divide(K, block_size)
    codes = _unpacked(packed.reshape(N, blocks, -1), bits, block_size).astype(scales.dtype)
    if zeros is not None and zeros.dtype.kind != "f":
        zeros = _unpacked(zeros.reshape(N, -1), bits, blocks).astype(scales.dtype)
    centred = codes - (2 ** (bits - 1) if zeros is None else zeros.reshape(N, blocks, 1))
    result = x @ (centred * scales.reshape(N, blocks, 1)).reshape(N, -1)[:, :K].T
    return result if bias is None else result + bias


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    call: NodeContext,
    table: Item,
    indices: Value,
    scales: Value,
    zeros: Item | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the chosen rows are dequantised. A table of uint8 holds several codes a byte."""
    axes = [one_axis("GatherBlockQuantized", axis, scales.ndim) for axis in (gather_axis, quantize_axis)]
    require(
        axes == [0, scales.ndim - 1] != [0, 0],
        "it must gather along the first axis, in blocks along the last",
    )

    def chosen(item: Item, count: Size | None = None) -> Value:
        if isinstance(item, LowPrecision):
            return low_precision.decode(LowPrecision(ops.take(item.codes, indices, 0), item.dtype))
        return _unpacked(ops.take(values.tensor(item, "the table"), indices, 0), bits, count)

    codes = chosen(table)
    steps = ops.take(scales, indices, 0)
    middle = 0 if isinstance(table, LowPrecision) else 2 ** (bits - 1)
    offsets = ops.full_like(steps, middle) if zeros is None else chosen(zeros, steps.shape[-1])
    return quantization.dequantize(call, codes, steps, offsets, axis=-1, block_size=block_size)


def _unpacked(packed: Value, bits: int, count: Size | None) -> Value:
    """The first `count` codes along the last axis, which lie in each byte from its lowest bits up."""
    choose("bits", bits, dict.fromkeys([2, 4, 8]))
    require(packed.dtype is DType.uint8, f"packed codes must be uint8, and they are {packed.type}")
    codes = ops.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))[..., :count]
