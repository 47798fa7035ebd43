"""Control flow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from shoal.errors import ShoalError
from shoal.formats.onnx import schema
from shoal.formats.onnx import values as items
from shoal.formats.onnx.registry import Integers, converts, require
from shoal.formats.onnx.scope import NodeContext, Scope
from shoal.formats.onnx.values import Growing, Item, Stacked, Tensors
from shoal.ir import DType, Graph, Shape, Size, TensorType, Value, sizes
from shoal.ir.rewrite import live_nodes
from shoal.ops import concatenate, flip, moveaxis, stack
from shoal.ops.control_flow import Cond, share_captures
from shoal.ops.creation import size_of
from shoal.ops.dynamic_shape import values_to_dims
from shoal.ops.logic import Equal
from shoal.ops.loops import ENDLESS, Loop
from shoal.ops.views import Reshape


@converts("If")
def branch(
    call: NodeContext, condition: Value, *, then_branch: schema.Graph, else_branch: schema.Graph
) -> Sequence[Item]:
    """With a condition that is known at import, only the chosen branch is built, and in line."""
    condition = _flag(condition)
    if isinstance(known := call.scope.importer.folder.known(condition).item(), bool):
        return call.scope.branch(then_branch if known else else_branch, call.graph)
    bodies = [Graph(name, parent=call.graph) for name in ("then", "otherwise")]
    then, otherwise = (
        _tensors(call.scope.branch(source, body)) for body, source in zip(bodies, (then_branch, else_branch))
    )
    types = [[value.type for value in results] for results in (then, otherwise)]
    alike = [x.ndim for x in then] == [x.ndim for x in otherwise]
    if not alike and (gap := _compared_sizes(call, condition)) is not None:
        # PyTorch writes `squeeze(axis)` so. The nodes that follow were written for a size of 1.
        call.require_zero(gap, "the condition must hold, since the other branch has another number of axes")
        return call.scope.branch(then_branch, call.graph)
    require(
        alike, f"the branches must give the same numbers of axes, and they give {types[0]} and {types[1]}"
    )
    names = {
        (place, axis): call.new_dimension()
        for place, pair in enumerate(zip(then, otherwise))
        for axis, (a, b) in enumerate(zip(pair[0].shape, pair[1].shape))
        if a != b
    }
    for body, results in zip(bodies, (then, otherwise)):
        if names:
            values_to_dims(
                stack([size_of(body, results[i].shape[axis]) for i, axis in names]), [*names.values()]
            )
        body.set_outputs(*(x.reshape(_renamed(x.shape, place, names)) for place, x in enumerate(results)))
        body.nodes = live_nodes(body.nodes, body.results)
    return call.graph.apply(Cond(*bodies), condition, *share_captures(bodies))


def _compared_sizes(call: NodeContext, condition: Value) -> Size | None:
    """The difference between two sizes, if the condition is that they are equal."""
    while isinstance(condition.op, Reshape):
        (condition,) = condition.operands
    if not isinstance(condition.op, Equal) or condition.operands[0].dtype.kind != "i":
        return None
    (a,), (b,) = map(call.known, condition.operands)
    return None if a is None or b is None else a - b


@converts("Loop")
def loop(
    call: NodeContext,
    most: Value | None = None,
    condition: Value | None = None,
    *carried: Item,
    body: schema.Graph,
) -> Sequence[Item]:
    """With a count and no condition, the body's own condition is ignored, as the standard says.

    A sequence is not carried: the members that the body appends are collected, as rows are.
    """
    graph, counted = call.graph, most is not None and condition is None
    count = graph.constant(ENDLESS) if most is None else most.astype(DType.int64).reshape(())
    flag = graph.constant(True) if condition is None else _flag(condition)
    require(len(body.inputs) >= 2 and body.outputs, "the body needs a counter and a condition")
    lists = {place: x for place, x in enumerate(carried) if isinstance(x, Tensors | Stacked)}
    start = [items.tensor(x, "a carried value") for place, x in enumerate(carried) if place not in lists]
    declared = body.inputs[0].type
    axes = len(declared.tensor.shape.dims) if declared and declared.tensor and declared.tensor.shape else 0

    def turn(scope: Scope, inner: Graph, counter: Value, *values: Value) -> list[Value]:
        tensors = iter(values)
        given = [Growing(place) if place in lists else next(tensors) for place in range(len(carried))]
        arguments = [counter.reshape([1] * axes), inner.constant(True), *given]
        going_on, *results = scope.branch(body, inner, arguments)
        require(len(results) >= len(carried), "the body gives fewer values than it carries")
        going_on, *kept = _tensors([going_on, *(x for place, x in enumerate(results) if place not in lists)])
        appended = [_appended(results[place], place) for place in lists]
        return [inner.constant(True) if counted else _flag(going_on), *kept, *appended]

    inner = _settled_body(call, turn, start, [])
    turns = _number_of_turns(call, count, flag, inner.results[0])
    results: list[Item] = list(_apply_loop(call, inner, [count, flag, *start], 0, turns))
    collected = _tensors([results.pop() for _ in lists])[::-1]
    for (place, before), rows in zip(lists.items(), collected):
        results.insert(place, _extended(before, rows))
    return results


def _number_of_turns(call: NodeContext, count: Value, *flags: Value) -> Size | None:
    if any(call.known(flag) != [True] for flag in flags) or (known := call.known(count)[0]) is None:
        return None
    require(known != ENDLESS, "the loop never ends")
    return sizes.maximum(known, 0)


def _appended(sequence: Item, place: int) -> Value:
    if not (isinstance(sequence, Growing) and sequence.place == place and sequence.added):
        raise ShoalError("the body must append to each sequence that it carries")
    return stack(sequence.added)


def _extended(before: Tensors | Stacked, rows: Value) -> Stacked:
    """`rows` is [turns, members of a turn, ...]."""
    earlier = [before.members] if isinstance(before, Stacked) else [x[None] for x in before.members]
    members = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    return Stacked(concatenate([*earlier, members]) if earlier else members)


@converts("Scan")
def scan(
    call: NodeContext,
    first: Value | None = None,
    *rest: Value,
    body: schema.Graph,
    num_scan_inputs: int,
    directions: Integers = (),
    scan_input_axes: Integers = (),
    scan_input_directions: Integers = (),
    scan_output_axes: Integers = (),
    scan_output_directions: Integers = (),
) -> list[Value]:
    """In opset 8 the first operand is `sequence_lens`, and all the others have a batch axis."""
    operands = rest if first is None else (first, *rest)
    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs is {num_scan_inputs}")

    def each_example(scope: Scope, inner: Graph, counter: Value, *rows: Value) -> list[Value]:
        within = call._replace(scope=dataclasses.replace(scope, graph=inner))
        return [inner.constant(True), *_scan(within, rows, body, num_scan_inputs, (), directions, (), ())]

    if call.opset < 9:
        require(first is None, "sequence_lens is not supported")
        return list(_walk(call, each_example, [], operands))
    require(first is not None and not directions, "it has the operands or attributes of opset 8")
    settings = scan_input_axes, scan_input_directions, scan_output_axes, scan_output_directions
    return _scan(call, operands, body, num_scan_inputs, *settings)


def _scan(
    call: NodeContext, operands: Sequence[Value], body: schema.Graph, count: int, *settings: Integers
) -> list[Value]:
    input_axes, input_directions, output_axes, output_directions = settings
    carried, given = operands[:-count], operands[-count:]
    scanned = [moveaxis(x, axis, 0) for x, axis in _each(given, input_axes)]
    scanned = [flip(x, 0) if backwards else x for x, backwards in _each(scanned, input_directions)]

    def turn(scope: Scope, inner: Graph, counter: Value, *values: Value) -> list[Value]:
        return [inner.constant(True), *_tensors(scope.branch(body, inner, values))]

    results = _walk(call, turn, carried, scanned)
    rows = [flip(x, 0) if back else x for x, back in _each(results[len(carried) :], output_directions)]
    return [*results[: len(carried)], *(moveaxis(x, 0, axis) for x, axis in _each(rows, output_axes))]


def _walk(
    call: NodeContext, turn: Callable[..., list[Value]], carried: Sequence[Value], scanned: Sequence[Value]
) -> Sequence[Value]:
    length = scanned[0].shape[0]
    scanned = [x.reshape(length, *x.shape[1:]) for x in scanned]
    start = [size_of(call.graph, length), call.graph.constant(True), *carried, *scanned]
    return _apply_loop(call, _settled_body(call, turn, carried, scanned), start, len(scanned), length)


def _settled_body(
    call: NodeContext, turn: Callable[..., list[Value]], carried: Sequence[Value], scanned: Sequence[Value]
) -> Graph:
    """The body of a loop. An axis of a carried value that it changes becomes a dimension of its own."""
    names: dict[tuple[int, int], str] = {}
    while True:
        body = Graph("body", parent=call.graph)
        types = [x.type.with_shape(_renamed(x.shape, place, names)) for place, x in enumerate(carried)]
        types = [TensorType(DType.int64, ()), *types, *(x.type.with_shape(x.shape[1:]) for x in scanned)]
        arguments = [body.input(f"argument_{i}", x.shape, x.dtype) for i, x in enumerate(types)]
        scope = dataclasses.replace(call.scope, turns=(*call.scope.turns, arguments[0]))
        results = turn(scope, body, *arguments)
        require(len(results) > len(carried), "the body gives fewer values than it carries")
        changed = {
            (place, axis)
            for place, (before, after) in enumerate(zip(arguments[1:], results[1 : 1 + len(carried)]))
            for axis, (old, new) in enumerate(zip(before.shape, after.shape))
            if old != new
        }
        if changed <= names.keys():
            body.set_outputs(*results)
            body.nodes = live_nodes(body.nodes, body.results)
            return body
        names |= {key: call.new_dimension() for key in sorted(changed - names.keys())}


def _apply_loop(
    call: NodeContext, body: Graph, operands: Sequence[Value], scanned: int, turns: Size | None
) -> Sequence[Value]:
    carried, inputs = len(operands) - 2 - scanned, list(body.inputs.values())
    outer = sizes.names_within(tuple(x.shape for x in operands))
    own = sizes.names_within(tuple(x.shape for x in inputs[1 : 1 + carried])) - outer
    own.update(name for node in body.nodes for name in node.op.defined_dims)
    names: list[str] = []

    def outside(size: Size | None) -> Size:
        if size is not None and own.isdisjoint(sizes.names_in(size)):
            return size
        names.append(call.new_dimension())
        return sizes.named(names[-1])

    shapes = [tuple(map(outside, x.shape)) for x in inputs[1 : 1 + carried]]
    if rows := body.results[1 + carried :]:
        length = outside(turns)
        shapes += [(length, *map(outside, x.shape)) for x in rows]
    op = Loop(tuple(names), body, carried, scanned, tuple(shapes))
    return call.graph.apply(op, *operands, *share_captures([body]))


def _renamed(shape: Shape, place: int, names: dict[tuple[int, int], str]) -> Shape:
    return tuple(sizes.named(names[place, i]) if (place, i) in names else x for i, x in enumerate(shape))


def _flag(condition: Value) -> Value:
    is_flag = condition.dtype is DType.bool and condition.size == 1
    require(is_flag, f"the condition must be one bool, and it is {condition.type}")
    return condition.reshape(())


def _tensors(results: Sequence[Item]) -> list[Value]:
    return [items.tensor(item, "a result of the subgraph") for item in results]


def _each(values: Sequence[Value], settings: Integers) -> list[tuple[Value, int]]:
    require(len(settings) in (0, len(values)), f"it needs {len(values)} axes or directions, not {settings}")
    return list(zip(values, settings or [0] * len(values)))
