"""Converters for ONNX's sequences and optionals.

Their structure is resolved at import time, except for the length of a `DynamicSequence`.
"""

from __future__ import annotations

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx import value_kinds
from shoal.formats.onnx.converters.shapes import split_by_lengths
from shoal.formats.onnx.registry import ValueOrAttr, constant_numbers, converts, require
from shoal.formats.onnx.schema import GraphProto, TypeProto
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import (
    CarriedSequence,
    DynamicSequence,
    EmptyOptional,
    OnnxValue,
    StaticSequence,
)
from shoal.ir import Size, Value
from shoal.ir.sizes import replace_axis
from shoal.ops.concat import MAX_PARTS
from shoal.ops.promotion import one_axis


@converts("SequenceConstruct")
def construct(*elements: Value) -> OnnxValue:
    return StaticSequence(elements)


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> OnnxValue:
    return StaticSequence(())


@converts("SequenceLength")
def length(ctx: NodeContext, sequence: OnnxValue) -> Value:
    count = sequence.stacked.shape[0] if isinstance(sequence, DynamicSequence) else len(_elements(sequence))
    return ctx.from_sizes([count]).reshape(())


@converts("SequenceAt")
def sequence_at(ctx: NodeContext, sequence: OnnxValue, position: Value) -> Value:
    """Convert SequenceAt. If the position is known only at run time, all elements must have one type."""
    if isinstance(sequence, DynamicSequence):
        return ops.take(sequence.stacked, position.reshape(()), 0)
    elements = _elements(sequence)
    if isinstance(static_position := ctx.folded(position.reshape(()))[0], int):
        return elements[_normalize(static_position, len(elements), len(elements) - 1)]
    require(len({x.type for x in elements}) == 1, "a run-time position needs elements of one shape")
    return ops.take(ops.stack(elements), position.reshape(()), 0)


@converts("SequenceInsert")
def insert(sequence: OnnxValue, element: Value, position: int | None) -> OnnxValue:
    if isinstance(sequence, CarriedSequence) and position is None:
        return CarriedSequence(sequence.index, (*sequence.appended, element))
    if isinstance(sequence, DynamicSequence) and position is None:
        return DynamicSequence(ops.concatenate([sequence.stacked, element[None]]))
    elements = _elements(sequence)
    i = len(elements) if position is None else _normalize(position, len(elements), len(elements))
    return StaticSequence((*elements[:i], element, *elements[i:]))


@converts("SequenceErase")
def erase(sequence: OnnxValue, position: int = -1) -> OnnxValue:
    elements = _elements(sequence)
    i = _normalize(position, len(elements), len(elements) - 1)
    return StaticSequence((*elements[:i], *elements[i + 1 :]))


@converts("SplitToSequence")
def split_to_sequence(
    ctx: NodeContext, x: Value, split: ValueOrAttr | None, *, axis: int = 0, keepdims: bool = True
) -> OnnxValue:
    axis, keepdims = one_axis("SplitToSequence", axis, x.ndim), keepdims or split is not None
    if split is not None and split.ndim:
        lengths: list[Size] = ctx.to_sizes(split)
    else:
        size, chunk = x.shape[axis], 1 if split is None else constant_numbers(ctx, split, "split")[0]
        if not isinstance(size, int):
            require(chunk == 1, f"the dynamic axis of {x.type} can be split only into parts of 1")
            rows = ops.moveaxis(x, axis, 0)
            return DynamicSequence(ops.expand_dims(rows, axis + 1) if keepdims else rows)
        require(chunk > 0 and size <= chunk * MAX_PARTS, f"it must give at most {MAX_PARTS} parts")
        lengths = [min(chunk, size - start) for start in range(0, size, chunk)]
    parts = split_by_lengths(ctx, x, axis, lengths)
    return StaticSequence(tuple(part if keepdims else ops.squeeze(part, axis) for part in parts))


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: OnnxValue, *, axis: int, new_axis: bool = False) -> Value:
    if not isinstance(sequence, DynamicSequence):
        return (ops.stack if new_axis else ops.concatenate)(_elements(sequence), axis)
    count, *shape = sequence.stacked.shape
    axis = one_axis("ConcatFromSequence", axis, len(shape) + new_axis)
    result = ops.moveaxis(sequence.stacked, 0, axis)
    return result if new_axis else result.reshape(replace_axis(shape, axis, count * shape[axis]))


@converts("SequenceMap")
def sequence_map(
    ctx: NodeContext, sequence: OnnxValue, *others: OnnxValue, body: GraphProto
) -> list[OnnxValue]:
    count = len(_elements(sequence))
    columns = [x.elements if isinstance(x, StaticSequence) else [x] * count for x in (sequence, *others)]
    require(all(len(column) == count for column in columns), "the sequences differ in length")
    rows = [ctx.scope.convert_subgraph(body, ctx.graph, arguments) for arguments in zip(*columns)]
    return [
        StaticSequence(tuple(value_kinds.as_tensor(row[i], "a result of the body") for row in rows))
        for i in range(len(body.output))
    ]


@converts("Optional")
def optional(x: OnnxValue | None, *, type: TypeProto | None) -> OnnxValue:
    return EmptyOptional() if x is None else x


@converts("OptionalHasElement")
def has_element(ctx: NodeContext, x: OnnxValue | None) -> Value:
    return ctx.graph.constant(not (x is None or isinstance(x, EmptyOptional)))


@converts("OptionalGetElement")
def get_element(x: OnnxValue) -> OnnxValue:
    require(not isinstance(x, EmptyOptional), "the optional is empty")
    return x


def _elements(x: OnnxValue) -> tuple[Value, ...]:
    if not isinstance(x, StaticSequence):
        raise ShoalError(
            f"it takes a sequence of a fixed length, and its operand is {value_kinds.describe(x)}"
        )
    return x.elements


def _normalize(position: int, count: int, last: int) -> int:
    """Wrap a negative position in a sequence of `count` elements, and check that it is at most `last`."""
    require(-count <= position <= last, f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position
