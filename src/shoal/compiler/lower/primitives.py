"""How each primitive is lowered."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from shoal.compiler.buffers import Buffer, Immediate, IterationOrder, TensorView, axis_order, regroup, typical
from shoal.compiler.lower.convolution import lower_depthwise, lower_winograd
from shoal.compiler.lower.layout_rules import any_layout, dense_rows
from shoal.compiler.lower.lowering import Lowering, filled
from shoal.compiler.lower.matmul import (
    lower_attention,
    lower_byte_matmul,
    lower_matmul,
    lower_quantised_matmul,
)
from shoal.compiler.passes.depthwise_conv import DepthwiseConv
from shoal.compiler.passes.int8_matmul import Int8Matmul
from shoal.compiler.passes.pack_weights import PackedMatmul, PreparedWeight
from shoal.compiler.passes.quantized_matmul import QuantizedMatmul
from shoal.compiler.passes.sorting import SortRows
from shoal.compiler.passes.winograd_conv import WinogradConv
from shoal.errors import ShoalError
from shoal.ir import DType, Node, Op, Shape, Size, Value
from shoal.ir.sizes import product
from shoal.kernels.lang.elementwise import PRIMITIVES, identity
from shoal.kernels.lang.layout import Layout, SubAxis
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.scatter import ScatterSpec
from shoal.kernels.specs.sort import SortSpec
from shoal.kernels.specs.template import Access, Template
from shoal.ops.concat import Concat
from shoal.ops.creation import Constant, Iota, SizeOf, scalar_of
from shoal.ops.dot_product_attention import Attention
from shoal.ops.elementwise import Elementwise
from shoal.ops.indexing import Gather, Scatter
from shoal.ops.linalg import Matmul
from shoal.ops.operands import Cast
from shoal.ops.reductions import Reduction
from shoal.ops.views import BroadcastTo, Pad, Reshape, Slice, Transpose, Windows


def lower_node(node: Node, to: Lowering) -> None:
    (result,) = node.outputs
    to.tensors[result] = (
        filled(result.dtype, 0, result.shape) if 0 in result.shape else lower(node.op, node, to)
    )


@functools.singledispatch
def lower(op: Op, node: Node, to: Lowering) -> TensorView:
    """The tensor for the result of a node, which is not empty."""
    raise ShoalError(f"{op.name}: this device has no kernel for it ({node.origin})")


@lower.register
def _weight(op: Constant | PreparedWeight, node: Node, to: Lowering) -> TensorView:
    (value,) = node.outputs
    if (number := scalar_of(value)) is not None:
        return filled(value.dtype, number, value.shape)
    return TensorView(Buffer(value.dtype, value.size, "weight", value), Layout.dense(value.shape))


@lower.register
def _size(op: SizeOf, node: Node, to: Lowering) -> TensorView:
    return TensorView(Immediate(DType.int64, "size", op.size), Layout(()))


@lower.register
def _iota(op: Iota, node: Node, to: Lowering) -> TensorView:
    return TensorView(Immediate(DType.int64, "position"), Layout.dense([op.size]))


@lower.register
def _reshape(op: Reshape, node: Node, to: Lowering) -> TensorView:
    tensor = to.tensors[node.inputs[0]]
    if seen := tensor.seen(tensor.layout.reshape(op.shape)):
        return seen
    return TensorView(to.row_major(tensor, node.inputs[0].node).source, Layout.dense(op.shape))


@lower.register
def _transpose(op: Transpose, node: Node, to: Lowering) -> TensorView:
    return to.view(node.inputs[0], lambda layout: layout.transpose(op.axes))


@lower.register
def _broadcast(op: BroadcastTo, node: Node, to: Lowering) -> TensorView:
    return to.broadcast(node.inputs[0], op.shape)


@lower.register
def _slice(op: Slice, node: Node, to: Lowering) -> TensorView:
    return to.view(node.inputs[0], lambda layout: layout.slice(op.starts, op.shape, op.steps))


@lower.register
def _windows(op: Windows, node: Node, to: Lowering) -> TensorView:
    return to.view(
        node.inputs[0], lambda layout: layout.windows(node.outputs[0].shape, op.strides, op.dilations)
    )


@lower.register
def _elementwise(op: Elementwise | Cast, node: Node, to: Lowering) -> TensorView:
    if op.name not in PRIMITIVES and not isinstance(op, Cast):
        return lower.dispatch(Op)(op, node, to)
    dtype, shape = node.outputs[0].type
    return to.fuser.elementwise(op.name, dtype, [to.broadcast(x, shape) for x in node.inputs], shape, node)


@lower.register
def _concat(op: Concat, node: Node, to: Lowering) -> TensorView:
    result = _new_like(node, to, max(node.inputs, key=lambda part: typical(part.size)))
    shape = node.outputs[0].shape
    start: Size = 0
    for part in node.inputs:
        region = _region(result, {op.axis: (start, part.shape[op.axis])}, shape)
        to.fuser.store(to.broadcast(part, region.layout.shape), region, node)
        start += part.shape[op.axis]
    return result


@lower.register
def _pad(op: Pad, node: Node, to: Lowering) -> TensorView:
    (x, fill), shape = node.inputs, node.outputs[0].shape
    result = _new_like(node, to, x)
    inside: dict[int, tuple[Size, Size]] = {}
    borders = []
    for axis, (before, size, after) in enumerate(zip(op.before, x.shape, op.after)):
        borders += [
            _region(result, inside | {axis: side}, shape) for side in ((0, before), (before + size, after))
        ]
        inside[axis] = (before, size)
    for border in borders:
        to.fuser.store(to.broadcast(fill, border.layout.shape), border, node)
    to.fuser.store(to.tensors[x], _region(result, inside, shape), node)
    return result


def _new_like(node: Node, to: Lowering, model: Value) -> TensorView:
    """A buffer for the node's result, with its axes in the order that `model` has in memory.

    If windows will slide over it, its channels come last whatever the model has.
    """
    dtype, shape = node.outputs[0].type
    order = axis_order(to.tensors[model].layout)
    if node.outputs[0] in to.windowed and len(shape) > 2 and typical(shape[1]) >= to.panel_width(dtype):
        order = (0, *range(2, len(shape)), 1)
    return TensorView(Buffer(dtype, product(shape)), IterationOrder(shape, shape, order).dense())


def _region(whole: TensorView, ranges: dict[int, tuple[Size, Size]], shape: Shape) -> TensorView:
    starts, sizes = zip(*(ranges.get(axis, (0, size)) for axis, size in enumerate(shape)))
    region = whole.seen(whole.layout.slice(starts, sizes, [1] * len(shape)))
    assert region is not None
    return region


@lower.register
def _gather(op: Gather, node: Node, to: Lowering) -> TensorView:
    (x, indices), shape = node.inputs, node.outputs[0].shape
    table = to.in_memory(to.tensors[x], node)
    if any(len(axis) > 1 for axis in table.layout.axes):
        table = to.copy(table, axis_order(table.layout), node)
    to.checked_indices.add((_unarranged(indices), x.shape[op.axis]))
    first, stride = _at_index_zero(table, op.axis, shape)
    like = IterationOrder(shape, shape, axis_order(table.layout)).dense()
    return to.fuser.gather(first, to.broadcast(indices, shape), SubAxis(x.shape[op.axis], stride), like, node)


@lower.register
def _scatter(op: Scatter, node: Node, to: Lowering) -> TensorView:
    x, indices, updates = node.inputs
    result = to.tensors[x]
    if x not in to.overwritable:
        result = TensorView(Buffer(x.dtype, x.size), Layout.dense(x.shape))
        to.fuser.store(to.tensors[x], result, node)
    if 0 in updates.shape:
        return result
    first, stride = _at_index_zero(result, op.axis, updates.shape)
    given = [to.in_memory(to.broadcast(value, updates.shape), node) for value in (indices, updates)]
    axes = (range(op.axis), [op.axis], range(op.axis + 1, x.ndim))
    operands = [TensorView(each.source, regroup(each.layout, *axes)) for each in (first, *given)]

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return ScatterSpec(dtypes, accesses[0], x.shape[op.axis], stride, accesses[1], accesses[2], op.mode)

    checked = (_unarranged(indices), x.shape[op.axis]) in to.checked_indices
    anchor = to.anchor(node, make, 1, *((each, any_layout) for each in operands))
    to.fuser.schedule.modify(anchor, operands[2].layout.shape, can_fail=not checked)
    return result


@lower.register
def _sort(op: SortRows, node: Node, to: Lowering) -> TensorView:
    (x,), (result,) = node.inputs, node.outputs
    places = TensorView(Buffer(result.dtype, result.size), Layout.dense(result.shape))
    operands = [
        TensorView(each.source, regroup(each.layout, range(x.ndim - 1), [x.ndim - 1]))
        for each in (places, to.tensors[x])
    ]

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return SortSpec(dtypes, accesses[0], accesses[1], op.descending)

    anchor = to.anchor(node, make, 1, *zip(operands, (any_layout, dense_rows)))
    to.fuser.schedule.modify(anchor, operands[1].layout.shape, can_fail=True)
    return places


def _unarranged(value: Value) -> Value:
    while isinstance(value.op, Reshape | Transpose):
        value = value.operands[0]
    return value


def _at_index_zero(tensor: TensorView, axis: int, shape: Shape) -> tuple[TensorView, Size]:
    """The first slice along an axis, broadcast to `shape`, and the stride from there to the others."""
    axes, offset = tensor.layout
    first = tensor.seen(Layout((*axes[:axis], (), *axes[axis + 1 :]), offset).broadcast(shape))
    assert first is not None
    return first, axes[axis][0].stride if axes[axis] else 0


@lower.register
def _reduction(op: Reduction, node: Node, to: Lowering) -> TensorView:
    (value,), shape = node.inputs, node.outputs[0].shape
    x, span = to.tensors[value], op.count(value)
    if span in (0, 1):
        return x if span == 1 else filled(x.dtype, identity(op.combine, x.dtype), shape)
    # Walk the runs in their order in memory, except that the reduced ones stand together.
    order = IterationOrder.of(x.layout, value.shape) or IterationOrder.by_runs(x.layout, value.shape)
    reduced = [axis in op.axes for axis, runs in enumerate(x.layout.axes) for _ in runs]
    inner = list(itertools.takewhile(lambda run: not reduced[run], order.permutation[::-1]))[::-1]
    outer = [run for run in order.permutation if not reduced[run] and run not in inner]
    middle = [run for run in order.permutation if reduced[run]]
    domain = tuple(product(order.sizes[run] for run in runs) for runs in (outer, middle, inner))
    flat = x.seen(order._replace(permutation=(*outer, *middle, *inner)).flatten(x.layout))
    assert flat is not None
    kept = tuple(1 if is_reduced else size for size, is_reduced in zip(order.sizes, reduced))
    layout = IterationOrder(shape, kept, (*outer, *middle, *inner)).dense()
    return TensorView(to.fuser.reduce(op.combine, flat, domain, node), layout)


lower.register(Matmul | PackedMatmul, lower_matmul)
lower.register(QuantizedMatmul, lower_quantised_matmul)
lower.register(Int8Matmul, lower_byte_matmul)
lower.register(WinogradConv, lower_winograd)
lower.register(DepthwiseConv, lower_depthwise)
lower.register(Attention, lower_attention)
