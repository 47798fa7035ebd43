"""Lowering matmul and attention, and arranging their operands the way that their kernels read fastest."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.compiler.buffers import Buffer, TensorView, regroup, typical
from shoal.compiler.lower.layout_rules import (
    aligned_rows,
    any_layout,
    dense_panels,
    dense_rows,
    evenly_spaced_rows,
    word_runs,
)
from shoal.compiler.lower.lowering import Lowering, filled
from shoal.compiler.passes.int8_matmul import Int8Matmul
from shoal.compiler.passes.pack_weights import PackedMatmul
from shoal.compiler.passes.quantized_matmul import QuantizedMatmul
from shoal.ir import DType, Node, Shape, Size, Value
from shoal.ir.sizes import product
from shoal.kernels.lang.layout import Layout, SubAxis
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.attention import AttentionSpec
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.matmul import Int8MatmulSpec, MatmulSpec, QuantizedMatmulSpec
from shoal.kernels.specs.template import Access, Template
from shoal.ops.dot_product_attention import Attention
from shoal.ops.linalg import Matmul

_WORTH_A_COPY = 48
"""The depth, and the number of columns, from which a matmul gains more from a copy than it costs."""
_STRIP_WIDTHS = (8, 6, 12, 10, 7, 9, 5, 4)


def lower_matmul(op: Matmul | PackedMatmul, node: Node, to: Lowering) -> TensorView:
    (x, y), (dtype, shape) = node.inputs, node.outputs[0].type
    (*batch, rows, columns), depth, packed = shape, x.shape[-1], isinstance(op, PackedMatmul)
    if 0 in (depth, y.shape[-2]):
        return filled(dtype, 0, shape)
    if len(to.tensors[x].layout.axes[-1]) > 1:
        to.prefer_row_major(x, node)
    left = _batched(to, x, batch, (rows, depth), node)
    right = _batched(to, y, batch, y.shape[-3:] if packed else (depth, columns), node)
    left, right = _sharing_rows(left, right)
    width = to.panel_width(dtype)
    if to.rearranges_operands and min(typical(depth), typical(columns)) >= _WORTH_A_COPY:
        left = _untransposed(to, left, node)
        if not packed and (panels := _free_panels(to, right, width, node)):
            right, packed = panels, True
    cached = to.stays_cached(right)

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return MatmulSpec(dtypes, dtype, columns, accesses[0], accesses[1], packed, body, cached=cached)

    domain = (*left.layout.shape[:2], columns)
    anchor = to.anchor(node, make, width, (left, any_layout), (right, dense_panels if packed else any_layout))
    return TensorView(to.fuser.anchor(anchor, domain, dtype), Layout.dense(shape))


def lower_quantised_matmul(op: QuantizedMatmul, node: Node, to: Lowering) -> TensorView:
    (x, panels, *groups), (dtype, shape) = node.inputs, node.outputs[0].type
    rows = product(shape[:-1])

    def matrix(value: Value) -> TensorView:
        tensor = to.tensors[value]
        return TensorView(tensor.source, regroup(tensor.layout, [], range(value.ndim - 1), [value.ndim - 1]))

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        left, right, scales, totals = accesses
        return QuantizedMatmulSpec(
            dtypes, dtype, op.columns, left, right, True, body, op.format, scales, totals
        )

    operands = [(matrix(x), aligned_rows), (_batched(to, panels, [], panels.shape, node), dense_panels)]
    operands += [(matrix(each), dense_rows) for each in groups]
    anchor = to.anchor(node, make, to.panel_width(dtype), *operands)
    return TensorView(to.fuser.anchor(anchor, (1, rows, op.columns), dtype), Layout.dense(shape))


def lower_byte_matmul(op: Int8Matmul, node: Node, to: Lowering) -> TensorView:
    (x, panels), (dtype, shape) = node.inputs, node.outputs[0].type
    left = _batched(to, x, shape[:-2], x.shape[-2:], node)
    left, right = _sharing_rows(left, _batched(to, panels, shape[:-2], panels.shape[-3:], node))
    cached = to.stays_cached(right)

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return Int8MatmulSpec(dtypes, dtype, op.columns, accesses[0], accesses[1], True, body, cached=cached)

    anchor = to.anchor(node, make, to.panel_width(dtype), (left, word_runs), (right, dense_panels))
    return TensorView(
        to.fuser.anchor(anchor, (*left.layout.shape[:2], op.columns), dtype), Layout.dense(shape)
    )


def lower_attention(op: Attention, node: Node, to: Lowering) -> TensorView:
    (q, k, v, *masks), (dtype, shape) = node.inputs, node.outputs[0].type
    (*batch, queries, features), (keys, depth) = shape, k.shape[-2:]
    for value in (k, v):  # each block of queries reads them all, so their rows should lie together
        if not Layout(to.tensors[value].layout.axes[-2:]).is_dense():
            to.prefer_row_major(value, node)
    matrices = [(q, (queries, depth)), (k, (keys, depth)), (v, (keys, features))]
    matrices += [(mask, (queries, keys)) for mask in masks]
    operands = [_batched(to, value, batch, matrix, node) for value, matrix in matrices]

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        q, k, v, *mask = accesses
        settings = (op.scale, op.diagonal, op.zero_rows)
        return AttentionSpec(dtypes, dtype, q, k, v, mask[0] if mask else None, *settings, body)

    rules = [any_layout, any_layout, evenly_spaced_rows, *[any_layout] * len(masks)]
    anchor = to.anchor(node, make, to.panel_width(dtype), *zip(operands, rules))
    return TensorView(
        to.fuser.anchor(anchor, (product(batch), queries, features), dtype), Layout.dense(shape)
    )


def _batched(to: Lowering, value: Value, batch: Sequence[Size], last: Shape, node: Node) -> TensorView:
    """`value` in memory, with one batch axis and then the `last` axes."""
    tensor, count = to.in_memory(to.broadcast(value, (*batch, *last)), node), len(batch)
    return TensorView(
        tensor.source, regroup(tensor.layout, range(count), *([count + n] for n in range(len(last))))
    )


def _sharing_rows(left: TensorView, right: TensorView) -> tuple[TensorView, TensorView]:
    """If the whole batch has one right operand, it is one tall matrix on the left."""
    if right.layout.varies(0):
        return left, right
    tall = TensorView(left.source, regroup(left.layout, [], [0, 1], [2]))
    return tall, TensorView(right.source, Layout(((), *right.layout.axes[1:]), right.layout.offset))


def _untransposed(to: Lowering, left: TensorView, node: Node) -> TensorView:
    """A transposed left operand costs a cache line a step. In narrow strips it is read in sequence."""
    batch, rows, depth = left.layout.shape
    transposed = left.layout.axes[1] == (SubAxis(rows, 1),) and left.layout.varies(2)
    if not transposed or typical(rows) <= _STRIP_WIDTHS[0]:
        return left
    width = next((width for width in _STRIP_WIDTHS if rows % width == 0), None)
    if width is None:
        return to.row_major(left, node)
    strips = _strips(left.dtype, (batch, rows // width, depth, width))
    copy = TensorView(strips.source, regroup(strips.layout, [0], [1, 3], [2]))
    to.fuser.store(left, copy, node)
    return copy


def _free_panels(to: Lowering, right: TensorView, width: int, node: Node) -> TensorView | None:
    """The right operand already packed, if the kernel that computes it can do that on the way."""
    batch, depth, columns = right.layout.shape
    if not isinstance(columns, int) or columns % width:
        return None
    panels = _strips(right.dtype, (batch, columns // width, depth, width))
    copy = TensorView(panels.source, regroup(panels.layout, [0], [2], [1, 3]))
    return panels if to.fuser.store_if_free(right, copy, node) else None


def _strips(dtype: DType, shape: Shape) -> TensorView:
    """A buffer of [batch, strips, depth, width]. A gap keeps the strips out of each other's cache sets."""
    batch, count, depth, width = shape
    pitch = depth * width + CACHE_LINE // dtype.itemsize
    outer, inner = Layout.dense((batch, count), pitch), Layout.dense((depth, width))
    return TensorView(Buffer(dtype, batch * count * pitch), Layout(outer.axes + inner.axes))
