"""Which part of its operands an op needs, to compute one part of its result."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from shoal.ir import Node, Op, Shape, Size, Value
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ir.sizes import exact_quotient, product
from shoal.ops.block_quantization import Dequantize
from shoal.ops.concat import Concat
from shoal.ops.convolution import Conv
from shoal.ops.dot_product_attention import Attention
from shoal.ops.elementwise import Elementwise
from shoal.ops.indexing import Gather, Scatter
from shoal.ops.linalg import Matmul
from shoal.ops.modulation import AdaLayerNorm, GatedResidual
from shoal.ops.normalization import AlongAxes
from shoal.ops.operands import Cast
from shoal.ops.pooling import MaxPool, SumPool
from shoal.ops.reductions import ArgExtreme, Reduction
from shoal.ops.views import BroadcastTo, Pad, Reshape, Slice, Transpose


class ShardSpec(NamedTuple):
    """An axis, seen as `runs` equal runs, of each of which a rank has the same stretch.

    A matrix that holds queries, keys and values side by side is cut in three runs.
    """

    axis: int
    runs: Size = 1


Cuts: TypeAlias = list[ShardSpec | None]
"""A cut for each operand, or None for one that is needed whole."""


def finest(value: Value, cut: ShardSpec) -> int:
    """The most equal stretches that a run of this value can be cut into. With 1 it cannot be cut."""
    length = exact_quotient(value.shape[cut.axis], cut.runs)
    if isinstance(length, int) and isinstance(value.op, Dequantize) and cut.axis == value.ndim - 1:
        length = exact_quotient(length, BLOCK_FORMATS[value.op.format].size)
    return length if isinstance(length, int) and length else 1


def operand_cuts(node: Node, cut: ShardSpec) -> Cuts | None:
    """None if each part of the result needs more than a part of the operands."""
    (axis, runs), ndim = cut, node.outputs[0].ndim
    match node.op:
        case Elementwise() | Cast() | BroadcastTo() | GatedResidual() | Dequantize():
            apart = True
        case Reshape():
            return _through_reshape(node.inputs[0].shape, product(node.outputs[0].shape[:axis]) * runs)
        case Transpose(axes):
            return [ShardSpec(axes[axis], runs)]
        case Slice() as op:
            return _through_slice(op, node.inputs[0].shape[axis], cut)
        case Matmul() if axis >= ndim - 2:
            x, y = node.inputs
            return (
                [None, ShardSpec(y.ndim - 1, runs)]
                if axis == ndim - 1
                else [ShardSpec(x.ndim - 2, runs), None]
            )
        case Conv(groups=1) if axis == 1:
            return [None, ShardSpec(0, runs)]
        case Matmul() | Attention():
            apart = axis < ndim - 2
        case MaxPool() | SumPool():
            apart = axis < 2
        case AdaLayerNorm():
            apart = axis < ndim - 1
        case AlongAxes(axes) | Reduction(axes):
            apart = axis not in axes
        case Concat(along) | Gather(along) | Scatter(along) | ArgExtreme(along):
            apart = axis != along
        case Pad(before, after):
            apart = before[axis] == 0 and after[axis] == 0
        case _:
            apart = False
    return [_broadcast(x, axis - ndim, runs) for x in node.inputs] if apart else None


def inner_cuts(node: Node) -> Cuts | None:
    """For a product, the cuts along what it sums over. Each rank then has a term of the whole result."""
    match node.op:
        case Matmul():
            return [ShardSpec(node.inputs[0].ndim - 1), ShardSpec(node.inputs[1].ndim - 2)]
        case Conv(groups=1):
            return [ShardSpec(1), ShardSpec(1)]
    return None


def op_for_part(node: Node, cut: ShardSpec, size: Size) -> Op:
    """The node's op for a part of its result, which has this size along the cut."""
    shape = resized(node.outputs[0].shape, cut.axis, size)
    match node.op:
        case Reshape() | BroadcastTo():
            return type(node.op)(shape)
        case Slice(starts, whole, steps):
            start = starts[cut.axis] and starts[cut.axis] * size // whole[cut.axis]
            return Slice(resized(starts, cut.axis, start), shape, steps)
    return node.op


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _broadcast(x: Value, axis_from_end: int, runs: Size) -> ShardSpec | None:
    return (
        ShardSpec(x.ndim + axis_from_end, runs)
        if -axis_from_end <= x.ndim and x.shape[axis_from_end] != 1
        else None
    )


def _through_reshape(shape: Shape, count: Size) -> Cuts | None:
    """In row-major order a cut is just a count of runs, whatever the shape."""
    for axis, size in enumerate(shape):
        runs = exact_quotient(count, product(shape[:axis]))
        if runs is not None and isinstance(length := exact_quotient(size, runs), int) and length > 1:
            return [ShardSpec(axis, runs)]
    return None


def _through_slice(op: Slice, size: Size, cut: ShardSpec) -> Cuts | None:
    """A slice may take some whole runs of the axis."""
    start, count, step = (each[cut.axis] for each in (op.starts, op.shape, op.steps))
    if (start, count, step) == (0, size, 1):
        return [cut]
    length = exact_quotient(count, cut.runs)
    if not (step == 1 and isinstance(length, int) and isinstance(start, int) and isinstance(size, int)):
        return None
    return [ShardSpec(cut.axis, size // length)] if length and start % length == size % length == 0 else None
