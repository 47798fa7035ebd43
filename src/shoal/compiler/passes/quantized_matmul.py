"""Matmuls on block-quantised weights: the weights stay packed, and activations become int8 by groups."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.int8_matmul import keep_integers
from shoal.compiler.passes.pack_weights import PreparedWeight, invariant_values
from shoal.ir import Array, Checks, DType, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ir.sizes import ceil_divide, evaluate
from shoal.ops.block_quantization import Dequantize
from shoal.ops.linalg import Matmul
from shoal.ops.logic import where
from shoal.ops.maths import round
from shoal.ops.views import Transpose, squeeze

_LARGEST_QUANT = 127


@dataclass(frozen=True)
class Interleave(Op):
    """Rows of blocks as the panels that the kernel reads: [panels, bytes of a row, width]."""

    format: str
    width: int

    moves_data = True

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return x.with_shape((ceil_divide(x.shape[0], self.width), x.shape[1], self.width))

    def reference(self, x: Array) -> Array:
        block, width = BLOCK_FORMATS[self.format], self.width
        rows = np.pad(x, [(0, -len(x) % width), (0, 0)]) if len(x) % width else np.ascontiguousarray(x)
        blocks = rows.reshape(len(rows) // width, width, -1, block.nbytes).swapaxes(1, 2)
        panels = np.empty((*blocks.shape[:2], block.nbytes * width), np.uint8)
        start = 0
        for first, count, unit in block.parts:
            source = blocks[..., first : first + count].view(f"u{unit}").swapaxes(2, 3)
            panels[..., start : start + count * width].view(f"u{unit}").reshape(source.shape)[...] = source
            start += count * width
        return panels.reshape(len(panels), -1, width)


@dataclass(frozen=True)
class QuantizedMatmul(Op):
    """Operands are int8 activations, the interleaved weights, and each activation group's scale and total."""

    format: str
    columns: int

    def infer(self, check: Checks, x: TensorType, *others: TensorType) -> TensorType:
        return TensorType(DType.float32, (*x.shape[:-1], self.columns))


def keep_quantised(graph: Graph, capabilities: Capabilities) -> Graph:
    """Rewrite `x @ dequantize(weights).T`, and integer matmuls."""
    graph = keep_integers(graph, capabilities)
    if not any(isinstance(node.op, Dequantize) for node in graph.nodes):
        return graph
    fixed, width = invariant_values(graph), capabilities.panel_width(DType.uint8)

    quantised = functools.cache(_quantised)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not (found := blocks_of(node, fixed)):
            return None
        (format, blocks), x = found, translation[node.inputs[0]]
        panels = apply(PreparedWeight(), apply(Interleave(format, width), translation[blocks]))
        quants, scales, totals = quantised(x, BLOCK_FORMATS[format].group)
        return apply(QuantizedMatmul(format, evaluate(blocks.shape[0], {})), quants, panels, scales, totals)

    return rewrite(graph, rule, Matmul)


def blocks_of(matmul: Node, fixed: set[Value]) -> tuple[str, Value] | None:
    """The format and the blocks, if a matmul is `x @ dequantize(blocks).T` and they are fixed."""
    turned = matmul.inputs[1]
    if turned.op != Transpose((1, 0)) or 0 in turned.shape:
        return None
    (weights,) = turned.operands
    if not isinstance(weights.op, Dequantize) or weights.operands[0] not in fixed:
        return None
    return weights.op.format, weights.operands[0]


def _quantised(x: Value, size: int) -> tuple[Value, Value, Value]:
    """`x` as int8, and the scale and the total of each group of `size` along its last axis."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    largest = abs(groups).max(-1, keepdims=True)
    quants = round(groups * where(largest > 1e-30, _LARGEST_QUANT / largest, 0))
    scales = largest * (1 / _LARGEST_QUANT)
    totals = quants.sum(-1, keepdims=True) * scales
    return quants.astype(DType.int8).reshape(x.shape), squeeze(scales, -1), squeeze(totals, -1)
