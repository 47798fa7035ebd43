"""Shape arithmetic, done at import.

ONNX computes shapes with ordinary ops on small tensors. Converters build those like any others, and the
Folder follows the nodes that they build, so it needs a rule per op of Shoal's rather than per op of ONNX's.
Contents that depend on dynamic dimensions are object arrays of `Size`.

A `Size` is an unbounded integer, while int32 wraps and float32 rounds. So contents stand for the formula cast
to the value's dtype, and an op that reads them as plain integers has to assume that they fit. As data, its
result is then computed by the run. As a shape it stays a formula, and each run checks the assumption.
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
from shoal.ops.evaluate import evaluate_node

MAX_FOLDED_ELEMENTS = 256

_EXACT_UP_TO = {DType.int32: 2**31 - 1, DType.int64: 2**63 - 1, DType.float32: 2**24, DType.float64: 2**53}
"""The dtypes that may hold formulas, each with the magnitude up to which it has every integer."""
_SMALL_DIMENSION, _LARGE_DIMENSION = 16, 2**31 - 1
_MODULAR = ("add", "subtract", "multiply", "negative", "sum", "prod")
"""On integers these give the same result whether their operands have wrapped or not."""
_WHOLE = (DType.int64, DType.bool)
_REARRANGING = ("reshape", "transpose", "broadcast_to", "slice", "concat", "pad")
_DEEPEST_PART = 16
_MOST_SIZE_BULK = 2500
"""Characters times terms, which is about what a size adds to the length of a product of two."""


class ShapeFolder:
    """The contents of those values that are small, and known before any input is."""

    def __init__(self) -> None:
        self.contents: dict[Value, Array] = {}
        self.assumptions: defaultdict[Value, frozenset[Requirement]] = defaultdict(frozenset)
        """What the dimensions must satisfy for a value's contents to be right."""
        self._parts: dict[Value, Array] = {}
        self._built: dict[tuple[object, ...], Value] = {}

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if len(node.outputs) != 1 or (result := node.outputs[0]) in self.contents:
                continue
            if all(value in self.contents for value in node.inputs) and is_small(result.type):
                operands = [self.contents[value] for value in node.inputs]
                assumed = _assumptions_of(node, operands)
                if all(map(_is_plausible, assumed)) and (contents := _fold(node, operands)) is not None:
                    self.contents[result] = contents
                    self._assume(result, assumed)

    def _assume(self, value: Value, assumed: Iterable[Requirement] = ()) -> None:
        self.assumptions[value] = frozenset(assumed).union(*(self.assumptions[x] for x in value.operands))

    def within(self, graph: Graph, value: Value) -> Value:
        """`value` as `graph` sees it. Known integers are built afresh, leaving their arithmetic dead."""
        if (contents := self.contents.get(value)) is None:
            return graph.adopt(value)
        # A fixed size stays a constant when it shares a tensor with dimensions that are cast to int32.
        assumed = self.assumptions[value] if contents.dtype == object else self._doubts(value)
        if not assumed and (value.dtype.kind != "f" or value.graph is not graph):
            return self.build(graph, contents, value.dtype)
        inner = graph.adopt(value)
        self.contents[inner], self.assumptions[inner] = contents, self.assumptions[value]
        return inner

    def known(self, value: Value) -> Array:
        """What is known of a value that decides a shape or a branch. Each run checks what that assumes."""
        part = self._in_part(value, _DEEPEST_PART)
        assumed = self._doubts(value) + [x for x in _fitting(part, value.dtype) if not _is_certain(x)]
        for each in sorted(assumed, key=repr) if any(x is not None for x in part.flat) else ():
            problem = f"arithmetic on shapes is exact in its dtype only while {each}"
            value.graph.requirements.setdefault(each, problem)
        return part

    def _doubts(self, value: Value) -> list[Requirement]:
        return [each for each in self.assumptions[value] if not _is_certain(each)]

    def _in_part(self, value: Value, depth: int) -> Array:
        """As much of a small tensor as is known, with None for the other elements."""
        if value in self.contents:
            return self.contents[value].astype(object)
        if value not in self._parts:
            part: Any = np.full(value.type.shape_at({}), None, object)
            op = value.op
            whole = all(x.dtype in _WHOLE and is_small(x.type) for x in (value, *value.operands))
            if depth and op and whole and all(map(_is_fixed, op.attributes.values())):
                if op.name in _REARRANGING:
                    part = op.reference(*(self._in_part(x, depth - 1) for x in value.operands))
                elif op.name in _RULES and not (op.name == "cast" and value.dtype is DType.bool):
                    rule = np.frompyfunc(functools.partial(_if_known, value), len(value.operands), 1)
                    part = rule(*(self._in_part(x, depth - 1) for x in value.operands))
                self._assume(value)
            self._parts[value] = np.asarray(part, object)
        return self._parts[value]

    def build(self, graph: Graph, contents: Array, dtype: DType) -> Value:
        """A value with these contents, made of constants and sizes alone. Equal ones are built once."""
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

    def from_sizes(self, graph: Graph, listed: Size | Sequence[Size]) -> Value:
        contents = np.array(listed, object)
        symbolic = any(isinstance(size, Dim) for size in contents.flat)
        return self.build(graph, contents if symbolic else contents.astype(np.int64), DType.int64)


def is_small(tensor: TensorType) -> bool:
    return tensor.is_static and sizes.evaluate(tensor.size, {}) <= MAX_FOLDED_ELEMENTS


def is_unwieldy(size: Size) -> bool:
    """A formula can double in length at each layer, so a long one is better left for the run to work out."""
    return isinstance(size, Dim) and len(size.text) * len(size.terms) > _MOST_SIZE_BULK


def _fold(node: Node, operands: Sequence[Array]) -> Array | None:
    op, dtype = node.op, node.outputs[0].dtype
    if isinstance(op, Constant):
        return op.value.array
    if isinstance(op, SizeOf):
        return _settled(np.array(op.size, object), dtype)
    if op.defined_dims or not all(map(_is_fixed, op.attributes.values())):
        return None
    if all(operand.dtype != object for operand in operands):
        return evaluate_node(node, operands, {})[0]
    if op.name == "gather" and operands[1].dtype != object:
        return _settled(op.reference(*operands), dtype)
    if (whole := _as_sizes(operands)) is None:
        return None
    if op.name in _REARRANGING:
        return _settled(op.reference(*whole), dtype)
    if op.name in ("sum", "prod"):
        return _settled(getattr(whole[0], op.name)(op.attributes["axes"], keepdims=True), dtype)
    if op.name in _RULES:
        return _settled(np.frompyfunc(_rule(node.outputs[0]), len(whole), 1)(*whole), dtype)
    return None


def _rule(result: Value) -> Callable[..., Size | None]:
    assert result.op
    name = result.op.name
    return functools.partial(_equal, graph=result.graph) if name == "equal" else _RULES[name]


def _if_known(result: Value, *operands: Any) -> Size | None:
    """One element of an int64 or bool result. A bool may be a formula that gives 0 or 1."""
    assert result.op
    if None in (operands[:1] if result.op.name == "where" else operands):
        return None
    size = _rule(result)(*operands)
    if size is None and result.op.name == "equal" and -1 in operands:
        # Exporters replace each -1 in a shape through Equal and Where, which must not cost a host step.
        size = 1 - sizes.minimum(_absolute(operands[0] - operands[1]), 1)
    return size if size is not None and _is_manageable(size) else None


def _assumptions_of(node: Node, operands: Sequence[Array]) -> list[Requirement]:
    """What must hold for a node to compute on formulas as if they were unbounded integers."""
    name, is_float = node.op.name, node.outputs[0].dtype.kind == "f"
    if name in (*_REARRANGING, "gather", "where") or (name in _MODULAR and not is_float):
        return []
    assumed = [each for x, contents in zip(node.inputs, operands) for each in _fitting(contents, x.dtype)]
    if is_float and name in ("divide", "fmod", "remainder"):
        assumed += [Requirement(_absolute(x), ">=", 1) for x in operands[1].flat if isinstance(x, Dim)]
    return assumed


def _fitting(contents: Array, dtype: DType) -> list[Requirement]:
    """That each formula has a value that `dtype` holds exactly. `_is_manageable` sees to that for int64."""
    formulas = [] if dtype in _WHOLE else [x for x in contents.flat if isinstance(x, Dim)]
    return [Requirement(_EXACT_UP_TO[dtype], ">=", _absolute(size)) for size in formulas]


def _holds_up_to(assumption: Requirement, dimension: int) -> bool:
    limit, _, size = assumption
    return isinstance(limit, int) and _bound(size, defaultdict(lambda: dimension)) <= limit


def _is_plausible(assumption: Requirement) -> bool:
    """What overflows even for small dimensions may be meant to, as a hash is, and is left to the run."""
    return isinstance(assumption.left, Dim) or _holds_up_to(assumption, _SMALL_DIMENSION)


def _is_certain(assumption: Requirement) -> bool:
    return _holds_up_to(assumption, _LARGE_DIMENSION)


@functools.lru_cache(maxsize=4096)
def _is_manageable(size: Size) -> bool:
    """Whether it is short and fits int64, taking a product of distinct dimensions to be below 2**31."""
    extremes = [defaultdict(lambda: 1, {name: _LARGE_DIMENSION}) for name in sizes.names_in(size) or [""]]
    return not is_unwieldy(size) and all(_bound(size, x) <= _EXACT_UP_TO[DType.int64] for x in extremes)


def _bound(size: Size, dimensions: Mapping[str, int]) -> int:
    """A bound on the magnitude, given one on each dimension."""

    def of_factor(atom: sizes.Atom) -> int:
        if atom.function == "name":
            return dimensions[atom.arguments[0]]
        a, b = (_bound(each, dimensions) for each in atom.arguments)
        if atom.function == "//":
            return -(-a // b) if isinstance(atom.arguments[1], int) else a
        is_capped = atom.function == "min" and all(sizes.surely_at_least(x, 0) for x in atom.arguments)
        return min(a, b) if is_capped else max(a, b)

    if isinstance(size, int):
        return abs(size)
    return sum(abs(scale) * math.prod(map(of_factor, atoms)) for atoms, scale in size.terms.items())


def _is_fixed(attribute: object) -> bool:
    if isinstance(attribute, tuple):
        return all(map(_is_fixed, attribute))
    return not isinstance(attribute, Dim | Graph)


def _as_sizes(operands: Sequence[Array]) -> list[Array] | None:
    """The operands as object arrays of Size, unless one holds a fraction."""
    floats = [operand for operand in operands if operand.dtype.kind not in "Obiu"]
    if not all(float(number).is_integer() for operand in floats for number in operand.flat):
        return None
    whole = np.frompyfunc(lambda size: size if isinstance(size, Dim) else int(size), 1, 1)
    return [np.asarray(whole(operand), object) for operand in operands]


def _settled(result: Any, dtype: DType) -> Array | None:
    """A rule's result as contents. What is undecided, unwieldy or out of range is left to run time."""
    contents = np.asarray(result, object)
    low, high = dtype.limits
    if any(size is None or (not isinstance(size, Dim) and not low <= size <= high) for size in contents.flat):
        return None
    if any(isinstance(size, Dim) for size in contents.flat):
        return contents if dtype in _EXACT_UP_TO and all(map(_is_manageable, contents.flat)) else None
    return contents.astype(dtype.numpy)


def _absolute(a: Size) -> Size:
    return sizes.maximum(a, -a)


def _where(condition: Size, a: Size | None, b: Size | None) -> Size | None:
    if isinstance(condition, Dim):
        return None if a is None or b is None else b + condition * (a - b)
    return a if condition else b


def _equal(a: Size, b: Size, graph: Graph | None = None) -> bool | None:
    """A formula such as `n - 1` is never negative if it is the size of a tensor in or around `graph`."""
    if a == b:
        return True
    for size, number in ((a, b), (b, a)):
        if isinstance(number, int) and number < 0 and _is_required(Requirement(size, ">=", 0), graph):
            return False
    return False if _less(a, b) or _less(b, a) else None


def _is_required(requirement: Requirement, graph: Graph | None) -> bool:
    return graph is not None and (
        requirement in graph.requirements or _is_required(requirement, graph.parent)
    )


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
