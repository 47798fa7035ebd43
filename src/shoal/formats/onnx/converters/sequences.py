"""Sequences and optionals. What they hold is known at import, but for the length of a `Stacked`."""

from __future__ import annotations

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx import schema, values
from shoal.formats.onnx.converters.shapes import split_by_lengths
from shoal.formats.onnx.registry import Setting, converts, fixed_numbers, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.values import Absent, Growing, Item, Stacked, Tensors
from shoal.ir import Size, Value
from shoal.ops.concat import MAX_PARTS
from shoal.ops.operands import one_axis


@converts("SequenceConstruct")
def construct(call: NodeContext, *members: Value) -> Item:
    return Tensors(members)


@converts("SequenceEmpty")
def empty(call: NodeContext, *, dtype: int = 1) -> Item:
    return Tensors(())


@converts("SequenceLength")
def length(call: NodeContext, sequence: Item) -> Value:
    count = sequence.members.shape[0] if isinstance(sequence, Stacked) else len(_members(sequence))
    return call.vector([count]).reshape(())


@converts("SequenceAt")
def member_at(call: NodeContext, sequence: Item, position: Value) -> Value:
    """A position that is known only at run time needs members of one type."""
    if isinstance(sequence, Stacked):
        return ops.take(sequence.members, position.reshape(()), 0)
    members = _members(sequence)
    if isinstance(known := call.known(position.reshape(()))[0], int):
        return members[_place(known, len(members), len(members) - 1)]
    require(
        len({x.type for x in members}) == 1, "a position known only at run time needs members of one shape"
    )
    return ops.take(ops.stack(members), position.reshape(()), 0)


@converts("SequenceInsert")
def insert(call: NodeContext, sequence: Item, member: Value, position: int | None = None) -> Item:
    if isinstance(sequence, Growing) and position is None:
        return Growing(sequence.place, (*sequence.added, member))
    if isinstance(sequence, Stacked) and position is None:
        return Stacked(ops.concatenate([sequence.members, member[None]]))
    members = _members(sequence)
    place = len(members) if position is None else _place(position, len(members), len(members))
    return Tensors((*members[:place], member, *members[place:]))


@converts("SequenceErase")
def erase(call: NodeContext, sequence: Item, position: int = -1) -> Item:
    members = _members(sequence)
    place = _place(position, len(members), len(members) - 1)
    return Tensors((*members[:place], *members[place + 1 :]))


@converts("SplitToSequence")
def split_up(
    call: NodeContext, x: Value, split: Setting | None = None, *, axis: int = 0, keepdims: int = 1
) -> Item:
    axis = one_axis("SplitToSequence", axis, x.ndim)
    if split is not None and split.ndim:
        lengths: list[Size] = call.sizes(split)
    else:
        size, piece = x.shape[axis], 1 if split is None else fixed_numbers(call, split, "split")[0]
        if not isinstance(size, int):
            require(piece == 1, f"the dynamic axis of {x.type} can be split only into parts of 1")
            rows = ops.moveaxis(x, axis, 0)
            return Stacked(ops.expand_dims(rows, axis + 1) if keepdims or split is not None else rows)
        require(piece > 0 and size <= piece * MAX_PARTS, f"it must give at most {MAX_PARTS} parts")
        lengths = [min(piece, size - start) for start in range(0, size, piece)]
    parts = split_by_lengths(call, x, axis, lengths)
    return Tensors(
        tuple(each if keepdims or split is not None else ops.squeeze(each, axis) for each in parts)
    )


@converts("ConcatFromSequence")
def join(call: NodeContext, sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, Stacked):
        return (ops.stack if new_axis else ops.concatenate)(_members(sequence), axis)
    count, *shape = sequence.members.shape
    axis = one_axis("ConcatFromSequence", axis, len(shape) + bool(new_axis))
    result = ops.moveaxis(sequence.members, 0, axis)
    return result if new_axis else result.reshape(*shape[:axis], count * shape[axis], *shape[axis + 1 :])


@converts("SequenceMap")
def map_over(call: NodeContext, sequence: Item, *others: Item, body: schema.Graph) -> list[Item]:
    count = len(_members(sequence))
    columns = [x.members if isinstance(x, Tensors) else [x] * count for x in (sequence, *others)]
    require(all(len(column) == count for column in columns), "the sequences differ in length")
    rows = [call.scope.branch(body, call.graph, arguments) for arguments in zip(*columns)]
    return [
        Tensors(tuple(values.tensor(row[place], "a result of the body") for row in rows))
        for place in range(len(body.outputs))
    ]


@converts("Optional")
def optional(call: NodeContext, item: Item | None = None, *, type: schema.Type | None = None) -> Item:
    return Absent() if item is None else item


@converts("OptionalHasElement")
def has_element(call: NodeContext, item: Item | None = None) -> Value:
    return call.graph.constant(not (item is None or isinstance(item, Absent)))


@converts("OptionalGetElement")
def get_element(call: NodeContext, item: Item) -> Item:
    require(not isinstance(item, Absent), "the optional is empty")
    return item


def _members(item: Item) -> tuple[Value, ...]:
    if not isinstance(item, Tensors):
        raise ShoalError(f"it takes a sequence of a fixed length, and its operand is {values.describe(item)}")
    return item.members


def _place(position: int, count: int, last: int) -> int:
    require(-count <= position <= last, f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position
