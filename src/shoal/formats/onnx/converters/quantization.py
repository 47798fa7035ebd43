"""Quantised models: to integers and back, and products of integers."""

from __future__ import annotations

from collections.abc import Sequence

from shoal import ops
from shoal.formats.onnx import low_precision
from shoal.formats.onnx.converters.conv_pool import conv_settings
from shoal.formats.onnx.converters.elementwise import as_dtype, dtype_name_of, numbers_of, widened
from shoal.formats.onnx.converters.indexing import along
from shoal.formats.onnx.qdq import Dequantized
from shoal.formats.onnx.registry import Attributes, Integers, bind, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_name, dtype_of
from shoal.formats.onnx.values import Item
from shoal.ir import DType, Value
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ops.int8 import MinMax, integer_conv, integer_matmul
from shoal.ops.operands import one_axis
from shoal.ops.views import narrow as view_along


@converts("QuantizeLinear")
def quantize(
    call: NodeContext,
    x: Value,
    scale: Item,
    zero: Item | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Item:
    name = dtype_name_of(zero) if zero is not None else dtype_name(output_dtype) if output_dtype else "uint8"
    require(
        not output_dtype or name == dtype_name(output_dtype), "output_dtype differs from the zero point's"
    )
    steps = _spread(numbers_of(scale), x, axis, block_size)
    dtype = dtype_of(precision) if precision else steps.dtype if steps.dtype.kind == "f" else DType.float32
    quotient = widened(x.astype(dtype) / steps.astype(dtype))
    offset = None if zero is None else _spread(numbers_of(zero), x, axis, block_size).astype(quotient.dtype)
    if "int" not in name:
        shifted = quotient if offset is None else ops.where(offset == 0, quotient, quotient + offset)
        return as_dtype(shifted, name, saturate)
    whole = ops.round(quotient) if offset is None else ops.round(quotient) + offset
    if name in low_precision.FORMATS:
        whole = ops.clip(
            whole, int(low_precision.meanings(name).min()), int(low_precision.meanings(name).max())
        )
    return as_dtype(whole, name)


@converts("DequantizeLinear")
def dequantize(
    call: NodeContext,
    x: Item,
    scale: Item,
    zero: Item | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    numbers, steps = numbers_of(x), numbers_of(scale)
    dtype = dtype_of(output_dtype) if output_dtype else steps.dtype
    require(dtype.kind == "f", f"the scale must be a float, and it is {steps.type}")
    shape = numbers.shape
    offset = _or_zero(None, numbers) if zero is None else numbers_of(zero)
    numbers, steps, offset = _aligned(numbers, [steps, offset], axis, block_size)
    result = numbers.astype(dtype.widened)
    result = ((result if zero is None else result - offset.astype(result.dtype)) * steps).astype(dtype)
    call.scope.importer.dequantised[result] = Dequantized(numbers, steps, offset)
    return result.reshape(shape)


def _aligned(x: Value, settings: Sequence[Value], axis: int, block_size: int) -> list[Value]:
    """`x` and settings that broadcast against it. Whole blocks get an axis of their own: then no scale is
    repeated, so the compiler works out a weight once, and not in each run."""
    if block_size <= 0 or x.shape[axis := one_axis("a quantisation", axis, x.ndim)] % block_size != 0:
        return [x, *(_spread(each, x, axis, block_size) for each in settings)]
    require(
        all(each.size == 1 or each.ndim == x.ndim for each in settings), f"the blocks do not fit {x.type}"
    )
    blocks = x.reshape(*x.shape[:axis], x.shape[axis] // block_size, block_size, *x.shape[axis + 1 :])
    return [
        blocks,
        *(each.reshape(()) if each.size == 1 else ops.expand_dims(each, axis + 1) for each in settings),
    ]


def _spread(setting: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point for the tensor, for an axis or for blocks, made to broadcast against `x`."""
    if setting.size == 1:
        return setting.reshape(())
    axis = one_axis("a quantisation", axis, x.ndim)
    if not block_size:
        require(setting.ndim == 1, f"{setting.type} must be a scalar or a vector, or else needs a block_size")
        return setting.reshape(along(axis, setting.size, x.ndim))
    require(block_size > 0 and setting.ndim == x.ndim, f"{setting.type} does not fit {x.type} in blocks")
    ahead, count, behind = setting.shape[:axis], setting.shape[axis], setting.shape[axis + 1 :]
    copies = ops.broadcast_to(ops.expand_dims(setting, axis + 1), (*ahead, count, block_size, *behind))
    return view_along(copies.reshape(*ahead, count * block_size, *behind), axis, 0, x.shape[axis])


@converts("DynamicQuantizeLinear")
def quantize_by_range(call: NodeContext, x: Value) -> list[Value]:
    return quantised_by_range(x)


def quantised_by_range(x: Value) -> list[Value]:
    """`x` as uint8, with its scale and its zero point."""
    least, most = x.graph.apply(MinMax(), x)
    least, most = ops.minimum(least, 0), ops.maximum(most, 0)
    scale = ops.where(most == least, 1, (most - least) / 255)
    zero = ops.round(ops.clip(-least / scale, 0, 255))
    return [(ops.round(x / scale) + zero).astype(DType.uint8), scale, zero.astype(DType.uint8)]


@converts("DequantizePacked")
def dequantize_blocks(
    call: NodeContext, x: Value, *, format: str, shape: Integers, output_dtype: int = 1
) -> Value:
    name = choose("format", format, {f"gguf:{name.lower()}": name for name in BLOCK_FORMATS})
    require(shape, "the shape needs an axis")
    width = shape[-1] // BLOCK_FORMATS[name].size * BLOCK_FORMATS[name].nbytes
    return ops.dequantize(x.reshape(*shape[:-1], width), name).reshape(shape).astype(dtype_of(output_dtype))


@converts("MatMulInteger")
def matmul(
    call: NodeContext, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    return integer_matmul(x, y, _per_row(_or_zero(x_zero, x)), _or_zero(y_zero, y))


@converts("QLinearMatMul")
def scaled_matmul(
    call: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    factor = _per_row(widened(x_scale)) * widened(_or_zero(y_scale, y)) / widened(_per_row(scale))
    return _requantised(matmul(call, x, y, x_zero, y_zero), factor, _per_row(zero))


@converts("ConvInteger")
def conv(
    call: NodeContext,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    others: Attributes,
) -> Value:
    given = bind(call, conv_settings, others, x, weights)
    return integer_conv(x, weights, _or_zero(x_zero, x), _or_zero(weights_zero, weights), **given)


@converts("QLinearConv")
def scaled_conv(
    call: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    sliding: Attributes,
) -> Value:
    sums = call.as_op("ConvInteger", sliding, x, weights, x_zero, weights_zero)
    sums = sums if bias is None else sums + _spread(bias, sums, 1, 0)
    factor = x_scale.reshape(()) * _spread(weights_scale, sums, 1, 0) / scale.reshape(())
    return _requantised(sums, factor, zero.reshape(()))


def _requantised(sums: Value, factor: Value, zero: Value) -> Value:
    return (ops.round(sums.astype(factor.dtype) * factor) + zero).astype(zero.dtype)


def _or_zero(setting: Value | None, x: Value) -> Value:
    if setting is None:
        return x.graph.constant(0, x.dtype)
    return setting.reshape(()) if setting.size == 1 else setting


def _per_row(setting: Value) -> Value:
    return setting.reshape(()) if setting.size == 1 else setting[:, None] if setting.ndim == 1 else setting
