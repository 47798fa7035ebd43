"""Expressions of the kernel language: pure, typed, and either scalars or vectors of explicit width.

Python numbers and scalars spread to the other operand's lanes, so a value that is the same in every lane
stays a scalar for as long as it can. Floats follow IEEE, and only `fma` fuses. Integer arithmetic wraps.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from shoal.ir import DType, Scalar

INDEX = DType.int64


def _binary(op: str) -> Callable[[Expr, Term], Expr]:
    return lambda a, b: arithmetic(op, a, b)


def _reflected(op: str) -> Callable[[Expr, Term], Expr]:
    return lambda a, b: arithmetic(op, b, a)


class Expr:
    __slots__ = ("args", "detail", "dtype", "lanes", "op")

    def __init__(
        self, op: str, dtype: DType, lanes: int, args: Sequence[Expr] = (), detail: Any = None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.lanes = lanes
        self.args = tuple(args)
        self.detail = detail

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    """For integers this truncates. The divisor must not be 0, and the quotient must fit."""
    __floordiv__, __rfloordiv__ = _binary("quotient"), _reflected("quotient")
    __mod__, __rmod__ = _binary("modulo"), _reflected("modulo")
    """`//` and `%` are for indices, which are never negative."""
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _reflected("lt")
    __le__, __ge__ = _binary("le"), _reflected("le")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Expr:
        return function("neg", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype is DType.bool else -1)

    def __abs__(self) -> Expr:
        return function("abs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is built: use Builder.when")

    def to(self, dtype: DType) -> Expr:
        """Convert the number. Floats saturate at an integer's limits, and NaN becomes 0."""
        if dtype is self.dtype:
            return self
        if self.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
            inside = smaller(larger(select(self.eq(self), self, 0), dtype.limits[0]), dtype.limits[1])
            return Expr("truncate", DType.int32, self.lanes, [inside]).to(dtype)
        return self.ne(0) if dtype is DType.bool else Expr("convert", dtype, self.lanes, [self])

    def bits_as(self, dtype: DType) -> Expr:
        """The same bits. A narrower type has more lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self if dtype is self.dtype else Expr("bitcast", dtype, lanes, [self])

    def spread(self, lanes: int) -> Expr:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.op == "literal":
            return literal(self.detail, self.dtype, lanes)
        return Expr("spread", self.dtype, lanes, [self])

    def lane(self, position: int) -> Expr:
        return self if self.lanes == 1 else Expr("lane", self.dtype, 1, [self], position)


Term: TypeAlias = Expr | Scalar
Index: TypeAlias = Expr | int

_COMPARISONS = ("lt", "le", "eq", "ne")
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "quotient": 1}


def literal(number: Scalar, dtype: DType, lanes: int = 1) -> Expr:
    return Expr("literal", dtype, lanes, detail=float(number) if dtype.kind == "f" else int(number))


def as_expr(term: Term, dtype: DType = INDEX) -> Expr:
    return term if isinstance(term, Expr) else literal(term, dtype)


def matched(*terms: Term, lanes: int = 1) -> list[Expr]:
    """The terms with one dtype and one width."""
    given = [term for term in terms if isinstance(term, Expr)]
    dtype = given[0].dtype if given else INDEX
    assert all(term.dtype is dtype for term in given), [term.dtype for term in given]
    lanes = max([lanes, *(term.lanes for term in given)])
    return [as_expr(term, dtype).spread(lanes) for term in terms]


def arithmetic(op: str, left: Term, right: Term) -> Expr:
    a, b = matched(left, right)
    if a.dtype.kind != "f":
        if b.op == "literal" and b.detail == _IDENTITIES.get(op):
            return a
        if a.op == "literal" and op in ("add", "mul") and a.detail == _IDENTITIES[op]:
            return b
    return Expr(op, DType.bool if op in _COMPARISONS else a.dtype, a.lanes, [a, b])


def function(name: str, *terms: Term) -> Expr:
    """One of `neg`, `abs`, `sqrt`, `floor`, `ceil`, `round`, `fma` and `rem`, which every renderer has."""
    args = matched(*terms)
    return Expr(name, args[0].dtype, args[0].lanes, args)


def library(name: str, *terms: Term) -> Expr:
    """A function of the C maths library, called lane by lane."""
    args = matched(*terms)
    lanes = [Expr("library", args[0].dtype, 1, [x.lane(i) for x in args], name) for i in range(args[0].lanes)]
    return vector(lanes)


def fma(a: Term, b: Term, c: Term) -> Expr:
    """a * b + c, with one rounding where the target can."""
    x, y, z = matched(a, b, c)
    return function("fma", x, y, z) if x.dtype.kind == "f" else x * y + z


def settled(x: Expr) -> Expr:
    """`x` as it was rounded. Shader compilers may regroup arithmetic, but not across this."""
    return Expr("settled", x.dtype, x.lanes, [x])


def select(condition: Expr, then: Term, otherwise: Term) -> Expr:
    a, b = matched(then, otherwise, lanes=condition.lanes)
    return Expr("select", a.dtype, a.lanes, [condition.spread(a.lanes), a, b])


def larger(a: Term, b: Term) -> Expr:
    """The larger term, or `a` if either is NaN. This is one instruction."""
    x, y = matched(a, b)
    return select(y > x, y, x)


def smaller(a: Term, b: Term) -> Expr:
    """The smaller term, or `a` if either is NaN."""
    x, y = matched(a, b)
    return select(y < x, y, x)


def least(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else smaller(a, b)


def most(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else larger(a, b)


def pieces(count: Index, size: Index) -> Index:
    """How many pieces of `size` cover `count`."""
    return (count + (size - 1)) // size


def vector(scalars: Sequence[Expr]) -> Expr:
    return scalars[0] if len(scalars) == 1 else Expr("vector", scalars[0].dtype, len(scalars), scalars)


def lane_numbers(lanes: int, dtype: DType = INDEX) -> Expr:
    return vector([literal(number, dtype) for number in range(lanes)])


def first_lanes(count: Index, lanes: int) -> Expr:
    """The mask that keeps the first `count` lanes. The count must fit 32 bits."""
    return lane_numbers(lanes, DType.int32) < as_expr(count).to(DType.int32)


def shuffle(a: Expr, b: Expr, choice: Sequence[int]) -> Expr:
    """Lanes chosen from `a` followed by `b`."""
    return (
        a.lane(choice[0])
        if len(choice) == 1
        else Expr("shuffle", a.dtype, len(choice), [a, b], tuple(choice))
    )


def fold_lanes(x: Expr, combine: Callable[[Expr, Expr], Expr] = operator.add) -> Expr:
    """Combine the lanes in a fixed order, by halves."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, x.lanes)))
    return x


def any_lane(mask: Expr) -> Expr:
    return mask if mask.lanes == 1 else Expr("any", DType.bool, 1, [mask])


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """The columns of a square of vectors, by swapping ever smaller blocks across the diagonal."""
    square, block = list(rows), len(rows) // 2
    while block:
        for row in (row for row in range(len(square)) if not row & block):
            square[row], square[row + block] = _swap_blocks(square[row], square[row + block], block)
        block //= 2
    return square


def transposed_quads(rows: Sequence[Expr]) -> list[Expr]:
    """The four columns of eight vectors of four lanes. No shuffle crosses the middle of a vector."""

    def mix(x: Expr, y: Expr, choice: Sequence[int]) -> Expr:
        return shuffle(x, y, [half + (n if n < 4 else n + 4) for half in (0, 4) for n in choice])

    a, b, c, d = (shuffle(low, high, range(8)) for low, high in zip(rows[:4], rows[4:], strict=True))
    pairs = [(mix(a, b, choice), mix(c, d, choice)) for choice in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, choice) for x, y in pairs for choice in ((0, 1, 4, 5), (2, 3, 6, 7))]


def lane_sums(rows: Sequence[Expr]) -> Expr:
    """The sum of each row of a square, as one vector: a transposition that adds as it goes."""
    while half := len(rows) // 2:
        rows = [operator.add(*_swap_blocks(a, b, half)) for a, b in zip(rows[:half], rows[half:])]
    return rows[0]


def _swap_blocks(a: Expr, b: Expr, block: int) -> tuple[Expr, Expr]:
    """Exchange the odd blocks of `a` with the even blocks of `b`."""
    upper = [a.lanes + lane - block if lane & block else lane for lane in range(a.lanes)]
    lower = [a.lanes + lane if lane & block else lane + block for lane in range(a.lanes)]
    return shuffle(a, b, upper), shuffle(a, b, lower)


def joined(vectors: list[Expr]) -> Expr:
    while len(vectors) > 1:
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
