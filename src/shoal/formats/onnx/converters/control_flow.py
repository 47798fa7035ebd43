"""Converters for If, Loop and Scan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from shoal.errors import ShoalError
from shoal.formats.onnx.registry import Ints, converts, require
from shoal.formats.onnx.schema import GraphProto
from shoal.formats.onnx.scope import NodeContext, Scope
from shoal.formats.onnx.value_kinds import (
    CarriedSequence,
    DynamicSequence,
    OnnxValue,
    StaticSequence,
    as_tensor,
)
from shoal.ir import DType, Graph, Shape, Size, TensorType, Value, sizes
from shoal.ir.rewrite import live_nodes
from shoal.ops import concatenate, flip, moveaxis, stack
from shoal.ops.control_flow import Cond, share_captures
from shoal.ops.creation import size_of
from shoal.ops.dynamic_shape import values_to_dims
from shoal.ops.logic import Equal
from shoal.ops.loop_op import ENDLESS, Loop
from shoal.ops.views import Reshape

BodyBuilder: TypeAlias = Callable[..., list[Value]]
"""A function that builds one loop iteration from the scope, the body graph, the counter, the carried values
and the scanned rows. It returns the condition to continue, the new carried values and the scan outputs."""


@converts("If")
def convert_if(
    ctx: NodeContext, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto
) -> Sequence[OnnxValue]:
    """Convert If. If the condition is known at import time, only the taken branch is converted, inline."""
    condition = _scalar_bool(condition)
    if isinstance(known := ctx.importer.folder.evaluate(condition).item(), bool):
        return ctx.scope.convert_subgraph(then_branch if known else else_branch, ctx.graph)
    bodies = [Graph(name, parent=ctx.graph) for name in ("then", "otherwise")]
    then, otherwise = (
        _tensors(ctx.scope.convert_subgraph(source, body))
        for body, source in zip(bodies, (then_branch, else_branch))
    )
    types = [[value.type for value in results] for results in (then, otherwise)]
    same_ranks = [x.ndim for x in then] == [x.ndim for x in otherwise]
    if not same_ranks and (difference := _size_difference(ctx, condition)) is not None:
        # PyTorch exports `squeeze(axis)` as an If on the size being 1. Later nodes assume that it is.
        ctx.require_zero(difference, "the condition must hold, since the other branch has a different rank")
        return ctx.scope.convert_subgraph(then_branch, ctx.graph)
    require(same_ranks, f"the branches must give the same numbers of axes, not {types[0]} and {types[1]}")
    names = {
        (i, axis): ctx.new_dim()
        for i, pair in enumerate(zip(then, otherwise))
        for axis, (a, b) in enumerate(zip(pair[0].shape, pair[1].shape))
        if a != b
    }
    for body, results in zip(bodies, (then, otherwise)):
        if names:
            actual_sizes = stack([size_of(body, results[i].shape[axis]) for i, axis in names])
            values_to_dims(actual_sizes, [*names.values()])
        body.set_outputs(*(x.reshape(_with_dims(x.shape, i, names)) for i, x in enumerate(results)))
        body.nodes = live_nodes(body.nodes, body.results)
    return ctx.graph.apply(Cond(*bodies), condition, *share_captures(bodies))


def _size_difference(ctx: NodeContext, condition: Value) -> Size | None:
    """If the condition tests two import-time sizes for equality, return their difference."""
    while isinstance(condition.op, Reshape):
        (condition,) = condition.operands
    if not isinstance(condition.op, Equal) or condition.operands[0].dtype.kind != "i":
        return None
    (a,), (b,) = map(ctx.folded, condition.operands)
    return None if a is None or b is None else a - b


@converts("Loop")
def loop(
    ctx: NodeContext, max_count: Value | None, condition: Value | None, *carried: OnnxValue, body: GraphProto
) -> Sequence[OnnxValue]:
    """Convert Loop. With a trip count and no condition, the body's condition is ignored, as ONNX specifies.

    A loop-carried sequence is not really carried: the elements that the body appends are collected like scan
    outputs, and joined to the initial sequence after the loop.
    """
    graph, counted = ctx.graph, max_count is not None and condition is None
    count = graph.constant(ENDLESS) if max_count is None else max_count.astype(DType.int64).reshape(())
    flag = graph.constant(True) if condition is None else _scalar_bool(condition)
    require(len(body.input) >= 2 and body.output, "the body needs a counter and a condition")
    sequences = {i: x for i, x in enumerate(carried) if isinstance(x, StaticSequence | DynamicSequence)}
    initial = [as_tensor(x, "a carried value") for i, x in enumerate(carried) if i not in sequences]
    declared = body.input[0].type
    counter_shape = declared and declared.tensor_type and declared.tensor_type.shape

    def build_body(scope: Scope, inner: Graph, counter: Value, *values: Value) -> list[Value]:
        tensors = iter(values)
        carried_in = [CarriedSequence(i) if i in sequences else next(tensors) for i in range(len(carried))]
        counter = counter.reshape([1] * len(counter_shape.dim if counter_shape else ()))
        cond, *results = scope.convert_subgraph(body, inner, [counter, inner.constant(True), *carried_in])
        require(len(results) >= len(carried), "the body gives fewer values than it carries")
        cond, *outputs = _tensors([cond, *(x for i, x in enumerate(results) if i not in sequences)])
        appended = [_appended(results[i], i) for i in sequences]
        return [inner.constant(True) if counted else _scalar_bool(cond), *outputs, *appended]

    inner = _stable_body(ctx, build_body, initial, [])
    trip_count = _trip_count(ctx, count, flag, inner.results[0])
    results: list[OnnxValue] = list(_apply_loop(ctx, inner, [count, flag, *initial], 0, trip_count))
    collected = _tensors([results.pop() for _ in sequences])[::-1]
    for (i, before), rows in zip(sequences.items(), collected):
        results.insert(i, _extended(before, rows))
    return results


def _trip_count(ctx: NodeContext, count: Value, *flags: Value) -> Size | None:
    """Return the number of iterations if it is known before the loop runs, or else None."""
    if any(ctx.folded(flag) != [True] for flag in flags) or (known := ctx.folded(count)[0]) is None:
        return None
    require(known != ENDLESS, "the loop never ends")
    return sizes.maximum(known, 0)


def _appended(sequence: OnnxValue, i: int) -> Value:
    """Stack the elements that one iteration appended to the loop-carried sequence at position `i`."""
    if not (isinstance(sequence, CarriedSequence) and sequence.index == i and sequence.appended):
        raise ShoalError("the body must append to each sequence that it carries")
    return stack(sequence.appended)


def _extended(before: StaticSequence | DynamicSequence, rows: Value) -> DynamicSequence:
    """Append to a sequence the elements that a loop collected, shaped [iterations, count, ...]."""
    earlier = [before.stacked] if isinstance(before, DynamicSequence) else [x[None] for x in before.elements]
    elements = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    return DynamicSequence(concatenate([*earlier, elements]) if earlier else elements)


@converts("Scan")
def scan(
    ctx: NodeContext,
    first: Value | None,
    *rest: Value,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    """Convert Scan. In opset 8, the first operand is `sequence_lens`, and all others have a batch axis."""
    operands = rest if first is None else (first, *rest)
    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs is {num_scan_inputs}")

    def each_example(scope: Scope, inner: Graph, counter: Value, *rows: Value) -> list[Value]:
        within = ctx._replace(scope=dataclasses.replace(scope, graph=inner))
        return [inner.constant(True), *_scan(within, rows, body, num_scan_inputs, (), directions, (), ())]

    if ctx.opset < 9:
        require(first is None, "sequence_lens is not supported")
        return list(_scan_rows(ctx, each_example, [], operands))
    require(first is not None and not directions, "it has the operands or attributes of opset 8")
    attrs = scan_input_axes, scan_input_directions, scan_output_axes, scan_output_directions
    return _scan(ctx, operands, body, num_scan_inputs, *attrs)


def _scan(
    ctx: NodeContext, operands: Sequence[Value], body: GraphProto, count: int, *attrs: Ints
) -> list[Value]:
    """Convert an unbatched Scan. The last `count` operands are scanned, and the others are loop-carried."""
    input_axes, input_directions, output_axes, output_directions = attrs
    carried, inputs = operands[:-count], operands[-count:]
    scanned = [moveaxis(x, axis, 0) for x, axis in _zip_attr(inputs, input_axes)]
    scanned = [flip(x, 0) if backwards else x for x, backwards in _zip_attr(scanned, input_directions)]

    def build_body(scope: Scope, inner: Graph, counter: Value, *values: Value) -> list[Value]:
        return [inner.constant(True), *_tensors(scope.convert_subgraph(body, inner, values))]

    results = _scan_rows(ctx, build_body, carried, scanned)
    rows = [flip(x, 0) if back else x for x, back in _zip_attr(results[len(carried) :], output_directions)]
    return [*results[: len(carried)], *(moveaxis(x, 0, axis) for x, axis in _zip_attr(rows, output_axes))]


def _scan_rows(
    ctx: NodeContext, build_body: BodyBuilder, carried: Sequence[Value], scanned: Sequence[Value]
) -> Sequence[Value]:
    """Build a loop whose iteration i reads row i of each scanned input."""
    length = scanned[0].shape[0]
    scanned = [x.reshape(length, *x.shape[1:]) for x in scanned]
    initial = [size_of(ctx.graph, length), ctx.graph.constant(True), *carried, *scanned]
    return _apply_loop(ctx, _stable_body(ctx, build_body, carried, scanned), initial, len(scanned), length)


def _stable_body(
    ctx: NodeContext, build_body: BodyBuilder, carried: Sequence[Value], scanned: Sequence[Value]
) -> Graph:
    """Build a loop's body, repeatedly, until the shapes of the loop-carried values reach a fixed point.

    Each axis of a carried value whose size the body changes becomes a new dynamic dimension.
    """
    names: dict[tuple[int, int], str] = {}
    while True:
        body = Graph("body", parent=ctx.graph)
        types = [x.type.with_shape(_with_dims(x.shape, i, names)) for i, x in enumerate(carried)]
        types = [TensorType(DType.int64, ()), *types, *(x.type.with_shape(x.shape[1:]) for x in scanned)]
        arguments = [body.input(f"argument_{i}", x.shape, x.dtype) for i, x in enumerate(types)]
        scope = dataclasses.replace(ctx.scope, loop_counters=(*ctx.scope.loop_counters, arguments[0]))
        results = build_body(scope, body, *arguments)
        require(len(results) > len(carried), "the body gives fewer values than it carries")
        changed = {
            (i, axis)
            for i, (before, after) in enumerate(zip(arguments[1:], results[1 : 1 + len(carried)]))
            for axis, (old, new) in enumerate(zip(before.shape, after.shape))
            if old != new
        }
        if changed <= names.keys():
            body.set_outputs(*results)
            body.nodes = live_nodes(body.nodes, body.results)
            return body
        names |= {key: ctx.new_dim() for key in sorted(changed - names.keys())}


def _apply_loop(
    ctx: NodeContext, body: Graph, operands: Sequence[Value], scanned: int, trip_count: Size | None
) -> Sequence[Value]:
    """Add the Loop node. A result size that only the body defines becomes a new dimension outside it."""
    carried, inputs = len(operands) - 2 - scanned, list(body.inputs.values())
    outer = sizes.names_within(tuple(x.shape for x in operands))
    body_dims = sizes.names_within(tuple(x.shape for x in inputs[1 : 1 + carried])) - outer
    body_dims.update(name for node in body.nodes for name in node.op.defined_dims)
    names: list[str] = []

    def outer_size(size: Size | None) -> Size:
        if size is not None and body_dims.isdisjoint(sizes.names_in(size)):
            return size
        names.append(ctx.new_dim())
        return sizes.named(names[-1])

    shapes = [tuple(map(outer_size, x.shape)) for x in inputs[1 : 1 + carried]]
    if rows := body.results[1 + carried :]:
        length = outer_size(trip_count)
        shapes += [(length, *map(outer_size, x.shape)) for x in rows]
    op = Loop(tuple(names), body, carried, scanned, tuple(shapes))
    return ctx.graph.apply(op, *operands, *share_captures([body]))


def _with_dims(shape: Shape, index: int, names: dict[tuple[int, int], str]) -> Shape:
    """Return the shape of value `index`, with a named dimension at each (index, axis) that `names` has."""
    return tuple(sizes.named(names[index, i]) if (index, i) in names else x for i, x in enumerate(shape))


def _scalar_bool(condition: Value) -> Value:
    is_flag = condition.dtype is DType.bool and condition.size == 1
    require(is_flag, f"the condition must be one bool, and it is {condition.type}")
    return condition.reshape(())


def _tensors(results: Sequence[OnnxValue]) -> list[Value]:
    return [as_tensor(item, "a result of the subgraph") for item in results]


def _zip_attr(values: Sequence[Value], attr: Ints) -> list[tuple[Value, int]]:
    """Pair each value with its entry in an axes or directions attribute, which defaults to zeros."""
    require(len(attr) in (0, len(values)), f"it needs {len(values)} axes or directions, not {attr}")
    return list(zip(values, attr or [0] * len(values)))
