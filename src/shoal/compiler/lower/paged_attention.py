"""Lowers paged attention, and chooses the layout of the KV cache states that it reads."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.compiler.buffers import IterationOrder, TensorView
from shoal.compiler.lower import operand_constraints as rules
from shoal.compiler.lower.lowering import Lowering, Operand
from shoal.ir import DType, Graph, Node, Shape, Value
from shoal.ir.sizes import ceil_divide, evaluate, minimum
from shoal.kernels.specs.base import Access, Template
from shoal.kernels.specs.fused_ops import Body
from shoal.kernels.specs.paged_attention import (
    KEY_BLOCK,
    MAX_SPLIT_TOKENS,
    PagedAttentionSpec,
    Pages,
    SplitBuffers,
    partial_pitch,
)
from shoal.ops.indexing import Scatter
from shoal.ops.paged_attention import PagedAttention, named_operands


def state_orders(graph: Graph, ctx: Lowering) -> dict[Value, IterationOrder]:
    """The memory order of each state that is not to be row-major: the key pages that a CPU kernel reads."""
    orders = {}
    for node in graph.nodes if ctx.rearranges_operands else ():
        if isinstance(node.op, PagedAttention):
            x = named_operands(node.inputs)
            for keys in (x.keys, x.key_scales):
                if (
                    keys is not None
                    and isinstance(keys.op, Scatter)
                    and keys.operands[0] in ctx.updated_in_place
                ):
                    orders[keys.operands[0]] = _transposed_pages(keys.shape, node.op.page_size)
    return orders


def _transposed_pages(shape: Shape, page_size: int) -> IterationOrder:
    """The order [kv_heads, pages, features, page_size], in which each page is a GEMM panel."""
    kv_heads, slots, features = shape
    return IterationOrder(shape, (kv_heads, slots // page_size, page_size, features), (0, 1, 3, 2))


def lower_paged_attention(op: PagedAttention, node: Node, ctx: Lowering) -> TensorView:
    at = named_operands(range(count := len(node.inputs)))

    def operand(index: int) -> Operand:
        tensor = ctx.tensors[node.inputs[index]]
        if ctx.rearranges_operands and index in (at.keys, at.key_scales):
            return _as_transposed_pages(tensor, op, node, ctx), rules.any_layout
        is_pool = index in (at.keys, at.values, at.key_scales, at.value_scales)
        return tensor, rules.dense_panels if is_pool else rules.any_layout

    operands = list(map(operand, range(count)))
    if ctx.rearranges_operands:
        operands += [(buffer, rules.any_layout) for buffer in _split_buffers(op, node, ctx)]

    def make_spec(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        a, split = named_operands(accesses[:count]), accesses[count:]
        return PagedAttentionSpec(
            dtypes,
            queries=a.queries,
            keys=Pages(a.keys, a.key_scales),
            values=Pages(a.values, a.value_scales),
            block_table=a.block_table,
            sequence_ids=a.sequence_ids,
            positions=a.positions,
            sinks=a.sinks,
            split=SplitBuffers(*split) if split else None,
            scale=op.scale,
            page_size=op.page_size,
            window=op.window,
            soft_cap=op.soft_cap,
            body=body,
        )

    result = ctx.fused_kernel(node, make_spec, node.outputs[0].shape, *operands)
    ctx.fuser.schedule.mark_fallible(result)
    return result


def _as_transposed_pages(keys: TensorView, op: PagedAttention, node: Node, ctx: Lowering) -> TensorView:
    """Keys in the order of `_transposed_pages`. They are copied unless they are a state that has that
    order."""
    if keys.layout == (layout := _transposed_pages(keys.shape, op.page_size).dense()):
        return keys
    copy = TensorView(TensorView.empty(keys.dtype, keys.shape).source, layout)
    ctx.fuser.store(keys, copy, node)
    return copy


def _split_buffers(op: PagedAttention, node: Node, ctx: Lowering) -> list[TensorView]:
    """The tensors of `SplitBuffers`. Layers share their counts, so that one kernel per run zeroes them."""
    x, (tokens, heads, value_dim) = named_operands(node.inputs), node.outputs[0].shape
    blocks = ceil_divide(x.block_table.shape[1] * op.page_size, KEY_BLOCK)
    if op.window:
        blocks = minimum(blocks, ceil_divide(op.window, KEY_BLOCK) + 1)
    shape = (minimum(tokens, MAX_SPLIT_TOKENS), blocks, heads, partial_pitch(evaluate(value_dim, {})))
    return [
        TensorView.empty(DType.float32, shape),
        ctx.zeros(DType.int64, (MAX_SPLIT_TOKENS, x.keys.shape[0])),
    ]
