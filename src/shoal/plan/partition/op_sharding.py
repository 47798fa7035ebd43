"""The ways to split one matmul or convolution, and the rewrite that computes it in pieces."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from shoal.ir import Graph, Node, Size, Value, apply
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import Translation, rewrite, use_counts
from shoal.ir.sizes import evaluate
from shoal.ops.block_quantization import Dequantize
from shoal.ops.concat import concatenate
from shoal.ops.convolution import Conv
from shoal.ops.linalg import Matmul
from shoal.ops.operands import Cast
from shoal.ops.views import Reshape, Transpose, narrow

Way: TypeAlias = Literal["rows", "columns", "k", "batch", "channels"]


class Split(NamedTuple):
    way: Way
    units: Size
    """Into how many equal parts it can go."""
    operand_axes: tuple[int | None, int | None]
    """None for an operand that every piece needs whole."""
    result_axis: int | None
    """None if the pieces' results are summed."""


class Piece(NamedTuple):
    worker: int
    units: int


class Sharding(NamedTuple):
    """Along a dynamic axis, the pieces keep these proportions at any size."""

    split: Split
    pieces: tuple[Piece, ...]


def splits(node: Node) -> list[Split]:
    """None for any op but a matmul or a convolution."""
    if isinstance(node.op, Conv):
        (x, weights), groups = node.inputs, node.op.groups
        channels = (
            Split("channels", groups, (1, 0), 1)
            if groups > 1
            else Split("channels", weights.shape[0], (None, 0), 1)
        )
        return [Split("batch", x.shape[0], (0, None), 0), channels]
    if not isinstance(node.op, Matmul):
        return []
    x, y, last = *node.inputs, node.outputs[0].ndim - 1

    def split(way: Way, axes: tuple[int | None, int | None], result_axis: int | None) -> Split:
        cut = [(value, axis) for value, axis in zip(node.inputs, axes) if axis is not None]
        return Split(
            way, cut[-1][0].shape[cut[-1][1]] // max(_grain(*pair) for pair in cut), axes, result_axis
        )

    return [
        split("rows", (x.ndim - 2, None), last - 1),
        split("columns", (None, y.ndim - 1), last),
        split("k", (x.ndim - 1, y.ndim - 2), None),
    ]


def shard(
    graph: Graph, shardings: Mapping[Node, Sharding], *, own_params: bool = False
) -> tuple[Graph, list[dict[Node, int]]]:
    """The graph with these nodes in pieces, and for each of them, the worker of each piece's product.

    The products of one node stand side by side. With `own_params`, a piece's slice of a param becomes a param
    in its place, so that no stage needs the whole.
    """
    owners: list[dict[Node, int]] = []

    def rule(new: Graph, node: Node, translation: Translation) -> Value | None:
        if node not in shardings:
            return None
        operands = [translation[value] for value in node.inputs]
        # So that a stage can begin at the first piece, something must come before it.
        operands = [apply(Reshape(x.shape), x) if x.name in new.inputs else x for x in operands]
        (split, pieces), dtype = shardings[node], node.outputs[0].dtype
        if split.result_axis is None:  # partial sums are not rounded
            operands = [x.astype(dtype.widened) for x in operands]
        total = sum(piece.units for piece in pieces)
        bounds = [
            split.units * done // total for done in itertools.accumulate((x.units for x in pieces), initial=0)
        ]
        parts = [_operands(split, operands, *pair, own_params) for pair in itertools.pairwise(bounds)]
        results = [apply(_op(node, *each), *each) for each in parts]
        owners.append({x.node: piece.worker for x, piece in zip(results, pieces) if x.node})
        if split.result_axis is None:
            return functools.reduce(operator.add, results).astype(dtype)
        whole, shape = concatenate(results, split.result_axis), node.outputs[0].shape
        return apply(Reshape(shape), whole) if whole.shape != shape or whole is results[0] else whole

    sharded = rewrite(graph, rule, Matmul | Conv)
    if own_params:
        used = use_counts(sharded)
        sharded.params = {name: x for name, x in sharded.params.items() if x in used}
        sharded.arrays = {name: x for name, x in sharded.arrays.items() if name in sharded.sources}
    return sharded, owners


def _operands(split: Split, operands: list[Value], start: Size, stop: Size, own_params: bool) -> list[Value]:
    parts = []
    for value, axis in zip(operands, split.operand_axes):
        if axis is not None:
            size = value.shape[axis]
            grain = size // split.units if isinstance(size, int) and isinstance(split.units, int) else 1
            value = _slice(value, axis, start * grain, (stop - start) * grain, own_params)
        parts.append(value)
    return parts


def _op(node: Node, x: Value, weights: Value) -> Matmul | Conv:
    if isinstance(node.op, Conv) and node.op.groups > 1:
        groups = x.shape[1] // weights.shape[1]
        return dataclasses.replace(node.op, groups=groups if isinstance(groups, int) else node.op.groups)
    assert isinstance(node.op, Matmul | Conv)
    return node.op


def _slice(value: Value, axis: int, start: Size, count: Size, own_params: bool) -> Value:
    """Weights are cut where they are stored, so that those of a piece stay narrow or packed."""
    op, graph = value.op, value.graph
    if not (isinstance(start, int) and isinstance(count, int)) or not _is_stored(value):
        return narrow(value, axis, start, count)
    if isinstance(op, Transpose):
        return apply(op, _slice(value.operands[0], op.axes[axis], start, count, own_params))
    if isinstance(op, Dequantize) and axis == value.ndim - 1:
        block = BLOCK_FORMATS[op.format]
        start, count = (each // block.size * block.nbytes for each in (start, count))
    if op:
        return apply(op, _slice(value.operands[0], axis, start, count, own_params))
    part = narrow(value, axis, start, count)
    if not own_params or part is value:
        return part
    name = unused_name(f"{value.name}/{axis}/{start}", set(graph.sources))
    if value.name in graph.arrays:
        graph.arrays[name] = graph.arrays[value.name][
            (*[slice(None)] * axis, slice(start, evaluate(start + count, {})))
        ]
    return graph.param(name, part.shape, part.dtype)


def _is_stored(value: Value) -> bool:
    while isinstance(value.op, Transpose | Cast | Dequantize):
        value = value.operands[0]
    return value.graph.params.get(value.name) is value


def _grain(value: Value, axis: int) -> int:
    """Packed weights part only between blocks."""
    while isinstance(op := value.op, Transpose | Cast | Dequantize):
        if isinstance(op, Dequantize):
            return BLOCK_FORMATS[op.format].size if axis == value.ndim - 1 else 1
        value, axis = value.operands[0], op.axes[axis] if isinstance(op, Transpose) else axis
    return 1
