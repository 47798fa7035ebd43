"""Symbolic constant folding of ONNX's shape arithmetic, at import time.

ONNX computes shapes with ordinary ops on small tensors. Converters build those like any other op, and
`ShapeFolder` then folds the nodes that they built, so it needs a rule per Shoal op, not per ONNX op. Folded
contents that depend on dynamic dimensions are object arrays of symbolic `Size` expressions.

A `Size` is an unbounded integer, whereas int32 wraps and float32 rounds. So folded contents mean "this
expression, cast to the value's dtype", and an op that treats them as exact integers must assume that they fit
the dtype. If such a result is used as data, its nodes are kept and computed at run time. If it is used as a
shape, it stays an expression, and each run checks the assumption.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shoal import ops
from shoal.ir import Array, Dim, DType, Graph, Node, Size, TensorType, Value, sizes
from shoal.ir.types import Requirement
from shoal.ops.creation import Constant, SizeOf, size_of
from shoal.ops.numpy_interpreter import evaluate_node

MAX_FOLDED_ELEMENTS = 256

_MAX_EXACT_INT = {DType.int32: 2**31 - 1, DType.int64: 2**63 - 1, DType.float32: 2**24, DType.float64: 2**53}
"""The dtypes that may hold symbolic sizes, each with the magnitude up to which its integers are exact."""
_SMALL_DIM, _MAX_DIM = 16, 2**31 - 1
_MODULAR = ("add", "subtract", "multiply", "negative", "sum", "prod")
"""On integers, these ops give the same result modulo 2**bits whether or not their operands have wrapped."""
_EXACT_DTYPES = (DType.int64, DType.bool)
_DATA_MOVEMENT = ("reshape", "transpose", "broadcast_to", "slice", "concat", "pad")
_MAX_PARTIAL_DEPTH = 16
_MAX_COMPLEXITY = 2500
"""The limit on a size expression's characters times its terms, which estimates how long a product gets."""


class ShapeFolder:
    """Tracks the contents of small values that depend only on constants and on the inputs' shapes."""

    def __init__(self) -> None:
        self.contents: dict[Value, Array] = {}
        self.assumptions: defaultdict[Value, frozenset[Requirement]] = defaultdict(frozenset)
        """For each value, the conditions on the dimensions under which its folded contents are correct."""
        self._partial: dict[Value, Array] = {}
        self._built: dict[tuple[object, ...], Value] = {}

    def fold_nodes(self, nodes: Sequence[Node]) -> None:
        """Fold each node whose operands are all folded and whose result is small, and record its contents."""
        for node in nodes:
            if len(node.outputs) != 1 or (result := node.outputs[0]) in self.contents:
                continue
            if all(value in self.contents for value in node.inputs) and is_small(result.type):
                operands = [self.contents[value] for value in node.inputs]
                assumed = _assumptions_of(node, operands)
                if all(map(_is_plausible, assumed)) and (contents := _fold(node, operands)) is not None:
                    self.contents[result] = contents
                    self._record_assumptions(result, assumed)

    def _record_assumptions(self, value: Value, assumed: Iterable[Requirement] = ()) -> None:
        """Set a value's assumptions to those given and those of all its operands."""
        self.assumptions[value] = frozenset(assumed).union(*(self.assumptions[x] for x in value.operands))

    def capture(self, graph: Graph, value: Value) -> Value:
        """Make a value usable in `graph`, which may be a subgraph of the value's own.

        Folded integers are rebuilt from constants and sizes, so the nodes that computed them become dead
        code.
        """
        if (contents := self.contents.get(value)) is None:
            return graph.adopt(value)
        # Static contents ignore assumptions that always hold, so a static size stays a constant even if it
        # comes from a shape tensor whose dynamic dimensions were cast to int32.
        assumed = self.assumptions[value] if contents.dtype == object else self._unproven(value)
        if not assumed and (value.dtype.kind != "f" or value.graph is not graph):
            return self.build(graph, contents, value.dtype)
        inner = graph.adopt(value)
        self.contents[inner], self.assumptions[inner] = contents, self.assumptions[value]
        return inner

    def evaluate(self, value: Value) -> Array:
        """Return the known elements of a value that determines a shape or a branch, with None for the rest.

        Any assumption that this relies on is added to the graph's requirements, which each run checks.
        """
        elements = self._fold_partially(value, _MAX_PARTIAL_DEPTH)
        assumed = self._unproven(value) + [
            x for x in _fits_dtype(elements, value.dtype) if not _always_holds(x)
        ]
        for each in sorted(assumed, key=repr) if any(x is not None for x in elements.flat) else ():
            problem = f"arithmetic on shapes is exact in its dtype only while {each}"
            value.graph.requirements.setdefault(each, problem)
        return elements

    def _unproven(self, value: Value) -> list[Requirement]:
        return [each for each in self.assumptions[value] if not _always_holds(each)]

    def _fold_partially(self, value: Value, depth: int) -> Array:
        """Fold as many elements of a small tensor as possible, with None for the others."""
        if value in self.contents:
            return self.contents[value].astype(object)
        if value not in self._partial:
            elements: Any = np.full(value.type.shape_at({}), None, object)
            op = value.op
            is_exact = all(x.dtype in _EXACT_DTYPES and is_small(x.type) for x in (value, *value.operands))
            if depth and op and is_exact and all(map(_is_static, op.attributes.values())):
                operands = (self._fold_partially(x, depth - 1) for x in value.operands)
                if op.name in _DATA_MOVEMENT:
                    elements = op.reference(*operands)
                elif op.name in _RULES and not (op.name == "cast" and value.dtype is DType.bool):
                    rule = np.frompyfunc(functools.partial(_fold_element, value), len(value.operands), 1)
                    elements = rule(*operands)
                self._record_assumptions(value)
            self._partial[value] = np.asarray(elements, object)
        return self._partial[value]

    def build(self, graph: Graph, contents: Array, dtype: DType) -> Value:
        """Build a value with these contents from constants and `size_of` nodes, reusing an equal one."""
        symbolic = contents.dtype == object
        key = (graph, dtype, contents.shape, tuple(contents.flat) if symbolic else contents.tobytes())
        if key not in self._built:
            if not symbolic:
                value = graph.constant(contents, dtype)
            elif contents.size == 1:
                value = size_of(graph, contents.item())
            else:
                value = ops.stack([size_of(graph, size) for size in contents.flat])
            value = ops.cast(value, dtype).reshape(contents.shape)
            self._built[key], self.contents[value] = value, contents
        return self._built[key]

    def from_sizes(self, graph: Graph, size_list: Size | Sequence[Size]) -> Value:
        contents = np.array(size_list, object)
        symbolic = any(isinstance(size, Dim) for size in contents.flat)
        return self.build(graph, contents if symbolic else contents.astype(np.int64), DType.int64)


def is_small(tensor: TensorType) -> bool:
    return tensor.is_static and sizes.evaluate(tensor.size, {}) <= MAX_FOLDED_ELEMENTS


def is_too_complex(size: Size) -> bool:
    """Return whether a size expression is too long to keep symbolic, so a run should compute it instead.

    An expression can double in length at each layer of a model.
    """
    return isinstance(size, Dim) and len(size.text) * len(size.terms) > _MAX_COMPLEXITY


def _fold(node: Node, operands: Sequence[Array]) -> Array | None:
    """Compute a node's contents from its operands' contents, or return None if the node cannot be folded."""
    op, dtype = node.op, node.outputs[0].dtype
    if isinstance(op, Constant):
        return op.value.array
    if isinstance(op, SizeOf):
        return _to_contents(np.array(op.size, object), dtype)
    if op.defined_dims or not all(map(_is_static, op.attributes.values())):
        return None
    if all(operand.dtype != object for operand in operands):
        return evaluate_node(node, operands, {})[0]
    if op.name == "gather" and operands[1].dtype != object:
        return _to_contents(op.reference(*operands), dtype)
    if (symbolic := _as_sizes(operands)) is None:
        return None
    if op.name in _DATA_MOVEMENT:
        return _to_contents(op.reference(*symbolic), dtype)
    if op.name in ("sum", "prod"):
        return _to_contents(getattr(symbolic[0], op.name)(op.attributes["axes"], keepdims=True), dtype)
    if op.name in _RULES:
        return _to_contents(np.frompyfunc(_rule(node.outputs[0]), len(symbolic), 1)(*symbolic), dtype)
    return None


def _rule(result: Value) -> Callable[..., Size | None]:
    """Return the function that folds one element of the elementwise op that produces `result`."""
    assert result.op
    name = result.op.name
    return functools.partial(_equal, graph=result.graph) if name == "equal" else _RULES[name]


def _fold_element(result: Value, *operands: Any) -> Size | None:
    """Fold one element of an int64 or bool result. A bool may fold to an expression that is 0 or 1."""
    assert result.op
    if None in (operands[:1] if result.op.name == "where" else operands):
        return None
    size = _rule(result)(*operands)
    if size is None and result.op.name == "equal" and -1 in operands:
        # Exporters replace each -1 in a shape with Equal and Where. Folding them avoids a host op.
        size = 1 - sizes.minimum(_absolute(operands[0] - operands[1]), 1)
    return size if size is not None and _is_foldable(size) else None


def _assumptions_of(node: Node, operands: Sequence[Array]) -> list[Requirement]:
    """Return the conditions under which a node may treat symbolic sizes as unbounded integers."""
    name, is_float = node.op.name, node.outputs[0].dtype.kind == "f"
    if name in (*_DATA_MOVEMENT, "gather", "where") or (name in _MODULAR and not is_float):
        return []
    assumed = [each for x, contents in zip(node.inputs, operands) for each in _fits_dtype(contents, x.dtype)]
    if is_float and name in ("divide", "fmod", "remainder"):
        assumed += [Requirement(_absolute(x), ">=", 1) for x in operands[1].flat if isinstance(x, Dim)]
    return assumed


def _fits_dtype(contents: Array, dtype: DType) -> list[Requirement]:
    """Return the conditions that each symbolic element is exactly representable in `dtype`.

    For int64 there are none, because `_is_foldable` has already checked that.
    """
    expressions = [] if dtype in _EXACT_DTYPES else [x for x in contents.flat if isinstance(x, Dim)]
    return [Requirement(_MAX_EXACT_INT[dtype], ">=", _absolute(size)) for size in expressions]


def _holds_up_to(assumption: Requirement, dimension: int) -> bool:
    """Return whether an assumption is sure to hold while no dimension is larger than `dimension`."""
    limit, _, size = assumption
    return isinstance(limit, int) and _max_abs(size, defaultdict(lambda: dimension)) <= limit


def _is_plausible(assumption: Requirement) -> bool:
    """Return False for an assumption that may fail even when all dimensions are small.

    Such an overflow may be intended, as in a hash, so the node is left to run time.
    """
    return isinstance(assumption.left, Dim) or _holds_up_to(assumption, _SMALL_DIM)


def _always_holds(assumption: Requirement) -> bool:
    return _holds_up_to(assumption, _MAX_DIM)


@functools.lru_cache(maxsize=4096)
def _is_foldable(size: Size) -> bool:
    """Return whether a size expression is short and fits int64.

    A product of distinct dimensions is assumed to be below 2**31.
    """
    extremes = [defaultdict(lambda: 1, {name: _MAX_DIM}) for name in sizes.names_in(size) or [""]]
    return not is_too_complex(size) and all(
        _max_abs(size, x) <= _MAX_EXACT_INT[DType.int64] for x in extremes
    )


def _max_abs(size: Size, dimensions: Mapping[str, int]) -> int:
    """Return an upper bound on the absolute value of a size, given an upper bound on each dimension."""

    def of_factor(atom: sizes.Atom) -> int:
        if atom.function == "name":
            return dimensions[atom.arguments[0]]
        a, b = (_max_abs(each, dimensions) for each in atom.arguments)
        if atom.function == "//":
            return -(-a // b) if isinstance(atom.arguments[1], int) else a
        is_capped = atom.function == "min" and all(sizes.surely_at_least(x, 0) for x in atom.arguments)
        return min(a, b) if is_capped else max(a, b)

    if isinstance(size, int):
        return abs(size)
    return sum(abs(scale) * math.prod(map(of_factor, atoms)) for atoms, scale in size.terms.items())


def _is_static(attribute: object) -> bool:
    """Return whether an op's attribute contains no dynamic dimension and no subgraph."""
    if isinstance(attribute, tuple):
        return all(map(_is_static, attribute))
    return not isinstance(attribute, Dim | Graph)


def _as_sizes(operands: Sequence[Array]) -> list[Array] | None:
    """Convert operands to object arrays of Size, or return None if one holds a non-integer."""
    floats = [operand for operand in operands if operand.dtype.kind not in "Obiu"]
    if not all(float(number).is_integer() for operand in floats for number in operand.flat):
        return None
    to_size = np.frompyfunc(lambda size: size if isinstance(size, Dim) else int(size), 1, 1)
    return [np.asarray(to_size(operand), object) for operand in operands]


def _to_contents(result: Any, dtype: DType) -> Array | None:
    """Validate a folding rule's result, and return it as contents.

    Return None, leaving the node to run time, if an element is unknown, too complex or out of the dtype's
    range.
    """
    contents = np.asarray(result, object)
    low, high = dtype.limits
    if any(size is None or (not isinstance(size, Dim) and not low <= size <= high) for size in contents.flat):
        return None
    if any(isinstance(size, Dim) for size in contents.flat):
        return contents if dtype in _MAX_EXACT_INT and all(map(_is_foldable, contents.flat)) else None
    return contents.astype(dtype.numpy)


def _absolute(a: Size) -> Size:
    return sizes.maximum(a, -a)


def _where(condition: Size, a: Size | None, b: Size | None) -> Size | None:
    if isinstance(condition, Dim):
        return None if a is None or b is None else b + condition * (a - b)
    return a if condition else b


def _equal(a: Size, b: Size, graph: Graph | None = None) -> bool | None:
    """Decide `a == b`, or return None if it depends on the dimensions.

    An expression such as `n - 1` cannot equal a negative number if `graph` or a graph around it requires the
    expression to be non-negative, as it does for a tensor's size.
    """
    if a == b:
        return True
    for size, number in ((a, b), (b, a)):
        if isinstance(number, int) and number < 0 and _is_required(Requirement(size, ">=", 0), graph):
            return False
    return False if _less(a, b) or _less(b, a) else None


def _is_required(requirement: Requirement, graph: Graph | None) -> bool:
    """Return whether `graph`, or a graph that encloses it, already has this requirement."""
    while graph is not None and requirement not in graph.requirements:
        graph = graph.parent
    return graph is not None


def _less(a: Size, b: Size) -> bool | None:
    if sizes.surely_at_least(b, a + 1):
        return True
    return False if sizes.surely_at_least(a, b) else None


def _truncate_divide(a: Size, b: Size) -> Size | None:
    if (quotient := sizes.exact_quotient(a, b)) is not None:
        return quotient
    if b == 0 or not sizes.surely_at_least(b, 0):
        return None
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def _fmod(a: Size, b: Size) -> Size | None:
    quotient = _truncate_divide(a, b)
    return None if quotient is None else a - quotient * b


_RULES: dict[str, Callable[..., Size | None]] = {
    "abs": _absolute,
    "add": operator.add,
    "cast": lambda a: a,
    "ceil": lambda a: a,
    "divide": sizes.exact_quotient,
    "equal": _equal,
    "floor": lambda a: a,
    "fmod": _fmod,
    "less": _less,
    "less_equal": lambda a, b: _less(a, b + 1),
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "multiply": operator.mul,
    "negative": operator.neg,
    "remainder": lambda a, b: None if b == 0 else a % b,
    "subtract": operator.sub,
    "truncate_divide": _truncate_divide,
    "where": _where,
}
