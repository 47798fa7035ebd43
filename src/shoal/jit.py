"""Python functions of arrays, compiled: `jit`, and the transforms that compile when they meet arrays."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shoal.errors import ShoalError, checks_arguments
from shoal.ir import DType, Graph, Node, Shape, TensorType, Value
from shoal.ir.dtypes import as_dtype
from shoal.ir.rewrite import live_nodes, rewrite
from shoal.ir.tracing import TRACED, enclosing_graph, tracing
from shoal.ops.evaluate import evaluate_values
from shoal.ops.operands import argument_error
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.transforms import functions, pytrees

Function: TypeAlias = Callable[..., Any]

CACHED_PROGRAMS = 64
"""How many programs a function keeps. Past that, the one that was used longest ago goes."""


@checks_arguments
def jit(
    function: Function | None = None,
    static_argnums: int | Sequence[int] = (),
    *,
    device: str = "auto",
    threads: int | None = None,
) -> Function:
    """`function`, traced and compiled once for each structure, shapes and dtypes of its arguments.

    It takes and returns nested lists, tuples and dicts of arrays and numbers. The arguments at
    `static_argnums` stay Python values, which must be hashable, and each new one compiles again. Without a
    function, this gives a decorator, as in `@jit(static_argnums=1)`.
    """
    if function is None:
        return functools.partial(jit, static_argnums=static_argnums, device=device, threads=threads)
    _require_function("jit", function)
    staged = _staged(checks_arguments(function), Session(device, threads).compile, trace_integers=True)

    def with_static(*args: Any, **kwargs: Any) -> Any:
        positions = functions.argument_positions("jit", "static_argnums", static_argnums, len(args))
        return staged(*(_static(arg) if i in positions else arg for i, arg in enumerate(args)), **kwargs)

    return functools.wraps(function)(with_static if np.size(static_argnums) else staged)


@checks_arguments
def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives `function`'s float scalar, and its gradient by the arguments at `argnums`.

    With `has_aux`, `function` returns `(loss, aux)`, and this gives `((loss, aux), gradient)`.
    """
    return _transformed(
        "grad", function, functools.partial(functions.value_and_grad, function, argnums, has_aux)
    )


@checks_arguments
def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `function`'s float scalar by the arguments at `argnums`.

    With `has_aux`, `function` returns `(loss, aux)`, and this gives `(gradient, aux)`.
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = functions.value_and_grad(function, argnums, has_aux, *args, **kwargs)
        return (found, value[1]) if has_aux else found

    return _transformed("grad", function, gradient)


@checks_arguments
def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`function`, mapped over an axis of its arguments.

    `in_axes` and `out_axes` are an axis, None for what all examples share, or trees of those.
    """
    return _transformed("vmap", function, functools.partial(functions.vmap, function, in_axes, out_axes))


@checks_arguments
def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`function(*primals)` and its derivative along `tangents`. With `has_aux`, the aux comes third."""
    transformed = functools.partial(functions.jvp, function, has_aux=has_aux)
    return _transformed("jvp", function, transformed)(primals, tangents)


@checks_arguments
def hvp(function: Function, primals: Any, tangents: Any) -> Any:
    """The Hessian of a scalar function at `primals`, times `tangents`.

    Both are tuples with an item for each argument, and so is the result if there are several. A lone argument
    that is not a list or a tuple may stand bare.
    """
    if not isinstance(primals, tuple | list):
        primals, tangents = (primals,), (tangents,)
    return jvp(grad(function, 0 if len(primals) == 1 else range(len(primals))), primals, tangents)[1]


@dataclass(frozen=True)
class _Static:
    """A leaf that stays a Python value."""

    value: Any
    spelling: tuple[Hashable, ...]


def _spelling(item: Any, seen: set[int]) -> Iterator[Hashable]:
    """What `==` overlooks in an object: the types within it, and how its numbers are written.

    So 1, 1.0 and True differ, as do 0.0 and -0.0, at any depth.
    """
    kind: Any = type(item)
    yield kind
    parts: Any = ()
    if kind in (int, bool):
        yield item
    elif isinstance(item, numbers.Number | np.generic):
        yield repr(item)
    elif kind is not str and kind.__eq__ is not object.__eq__ and id(item) not in seen:
        if isinstance(item, Mapping):
            parts = [x for pair in item.items() for x in pair]
        elif isinstance(item, tuple | list | set | frozenset):
            parts = item
        elif dataclasses.is_dataclass(item):
            parts = [getattr(item, each.name) for each in dataclasses.fields(item) if each.compare]
        else:
            parts = [object.__getstate__(item)]
    for part in parts:
        yield from _spelling(part, seen | {id(item)})


def _key_spelling(structure: pytrees.Structure) -> Iterator[Hashable]:
    """The `_spelling` of the keys of a tree's dicts, other than strings."""
    if structure is not None:
        _, keys, children = structure
        for key in keys or ():
            yield from () if type(key) is str else _spelling(key, set())
        for child in children:
            yield from _key_spelling(child)


_Kind: TypeAlias = tuple[Shape, Any] | type | _Static
"""All that tracing sees of a leaf: an array's shape and dtype, a traced number's type, or the leaf itself."""


class _Compiled(NamedTuple):
    program: Program | None
    names: list[str | None]
    """The input that each leaf goes to, unless it is static."""
    scalars: list[tuple[str, np.dtype[Any]]]
    """The scalar inputs. Made into arrays here, numbers keep a run on its fast path."""
    structure: pytrees.Structure
    key_spelling: tuple[Hashable, ...]
    range_checks: list[Callable[[Mapping[str, Any]], None]]


def _transformed(op: str, function: Function, transformed: Function) -> Function:
    _require_function(op, function)
    checked = checks_arguments(functools.wraps(function)(transformed))
    return functools.wraps(function)(_staged(checked, _shared_program, trace_integers=False))


def _require_function(op: str, function: object) -> None:
    if not callable(function):
        raise argument_error(op, f"it takes a function, and got {type(function).__name__}")


def _staged(function: Function, compile_graph: Callable[[Graph], Program], trace_integers: bool) -> Function:
    """A function of Values as one that takes arrays too. Within a trace it joins that trace."""

    def call(structure: pytrees.Structure, kinds: Sequence[_Kind], *values: Value) -> Any:
        traced = iter(values)
        for value, kind in zip(values, [kind for kind in kinds if not isinstance(kind, _Static)]):
            if kind in (bool, int, float):
                value.graph.weak[value] = set()
        leaves = [kind.value if isinstance(kind, _Static) else next(traced) for kind in kinds]
        args, kwargs = pytrees.unflatten(structure, leaves)
        return function(*args, **kwargs)

    @functools.lru_cache(CACHED_PROGRAMS)
    def compiled(structure: pytrees.Structure, kinds: tuple[_Kind, ...], *keys: Hashable) -> _Compiled:
        types = _types(kinds)
        body, _, results = functions.trace(
            functools.partial(call, structure, kinds), list(types.values()), None
        )
        names = dict(zip(types, body.inputs))
        scalars = [(names[i], x.dtype.numpy) for i, x in types.items() if not x.shape]
        program = compile_graph(body) if body.outputs else None
        places = [names.get(i) for i in range(len(kinds))]
        return _Compiled(
            program, places, scalars, results, tuple(_key_spelling(structure)), _range_checks(body)
        )

    def staged(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytrees.flatten((args, kwargs))
        kinds = tuple(
            [(x.shape, x.dtype) if type(x) is np.ndarray else _kind(x, trace_integers) for x in leaves]
        )
        if TRACED.get() or Value in kinds:
            with tracing(enclosing_graph(leaves)) as graph:
                result = call(structure, kinds, *(values := _as_values(graph, leaves, kinds)).values())
            for place in (place for place, kind in enumerate(kinds) if kind is int):
                _require_fit(leaves[place], _narrowed(values[place]))
            return result
        found = compiled(structure, kinds)
        if found.key_spelling and found.key_spelling != (keys := tuple(_key_spelling(structure))):
            found = compiled(structure, kinds, *keys)
        program, names, scalars, results, _, range_checks = found
        inputs: dict[Any, Any] = dict(zip(names, leaves))
        inputs.pop(None, None)
        for name, dtype in scalars:
            inputs[name] = np.array(inputs[name], dtype)
        for check in range_checks:
            check(inputs)
        return pytrees.unflatten(results, program.run(inputs) if program else ())

    return staged


def _range_checks(graph: Graph) -> list[Callable[[Mapping[str, Any]], None]]:
    """A check of a call's inputs for each traced Python int that meets an array of another integer dtype."""

    def check(value: Value, nodes: list[Node], dtypes: list[DType], inputs: Mapping[str, Any]) -> None:
        if nodes:
            known = {x: inputs[name] for name, x in graph.inputs.items()}
            _require_fit(int(evaluate_values(nodes, [value], known, {})[0]), dtypes)
        else:
            _require_fit(int(inputs[value.name]), dtypes)

    narrowed = {value: dtypes for value in graph.weak if (dtypes := _narrowed(value))}
    return [functools.partial(check, x, live_nodes(graph.nodes, [x]), narrowed[x]) for x in narrowed]


def _narrowed(number: Value) -> list[DType]:
    """The other integer dtypes that a weak Value has taken on."""
    return sorted(
        dtype for dtype in number.graph.weak[number] if dtype.kind in "iu" and dtype != number.dtype
    )


def _require_fit(number: int, dtypes: Sequence[DType]) -> None:
    """As in NumPy, a Python int that an array's dtype cannot hold is an error, and does not wrap."""
    for dtype in dtypes:
        if not dtype.limits[0] <= number <= dtype.limits[1]:
            raise argument_error(
                "jit", f"the Python int {number} meets an array of {dtype}, which cannot hold it"
            )


def _kind(leaf: Any, trace_integers: bool) -> _Kind:
    kind = type(leaf)
    if kind is Value or kind is float:
        return kind
    if trace_integers and kind in (int, bool):
        if not -(2**63) <= leaf < 2**63:
            raise argument_error("jit", f"the argument {leaf} does not fit in an int64: see static_argnums")
        return kind
    if hasattr(kind, "__array__"):
        try:
            array = np.asarray(leaf)
        except (TypeError, ValueError, RuntimeError) as error:
            raise argument_error(
                "jit", f"a {kind.__name__} among the arguments gives no array: {error}"
            ) from None
        return array.shape, array.dtype
    if trace_integers and kind is not _Static:
        raise argument_error(
            "jit", f"an argument holds a {kind.__name__}, which is not an array: see static_argnums"
        )
    return leaf if kind is _Static else _static(leaf)


def _static(leaf: Any) -> _Static:
    try:
        hash(leaf)
    except TypeError:
        raise argument_error(
            "jit", f"a static argument must be hashable, and a {type(leaf).__name__} is not"
        ) from None
    return _Static(leaf, tuple(_spelling(leaf, set())))


def _types(kinds: Sequence[_Kind]) -> dict[int, TensorType]:
    """The type of each leaf that is traced, by its place. Python floats are as wide as the widest array."""
    arrays = {
        i: TensorType(_dtype(kind[1]), kind[0]) for i, kind in enumerate(kinds) if isinstance(kind, tuple)
    }
    double = any(tensor.dtype is DType.float64 for tensor in arrays.values())
    dtypes = {bool: DType.bool, int: DType.int64, float: DType.float64 if double else DType.float32}
    scalars = {i: TensorType(dtypes[kind], ()) for i, kind in enumerate(kinds) if kind in dtypes}
    return dict(sorted((arrays | scalars).items()))


def _dtype(given: Any) -> DType:
    try:
        return as_dtype(given)
    except ShoalError as error:
        raise argument_error("jit", str(error)) from None


def _as_values(graph: Graph, leaves: Sequence[Any], kinds: Sequence[_Kind]) -> dict[int, Value]:
    """The leaves that are traced, by their place, with arrays and numbers as constants."""
    kinds = [(x.shape, x.dtype) if isinstance(x, Value) else kind for x, kind in zip(leaves, kinds)]
    return {
        i: leaves[i] if isinstance(leaves[i], Value) else graph.constant(leaves[i], tensor.dtype)
        for i, tensor in _types(kinds).items()
    }


def _shared_program(graph: Graph) -> Program:
    """Equal graphs share a program, since `grad(f)(x)` in a loop makes a new function at each turn."""
    graph = rewrite(graph)
    values = [*graph.inputs.values(), *(value for node in graph.nodes for value in node.outputs)]
    place = {value: position for position, value in enumerate(values)}
    nodes = tuple((node.op, node.origin, *map(place.get, node.inputs)) for node in graph.nodes)
    outline = (tuple(value.type for value in values), nodes, tuple(map(place.get, graph.results)))
    return _recent_program(_Outlined(outline, graph))


@dataclass(frozen=True)
class _Outlined:
    outline: Hashable
    graph: Graph = field(compare=False)


@functools.lru_cache(CACHED_PROGRAMS)
def _recent_program(key: _Outlined) -> Program:
    return Session().compile(key.graph)
