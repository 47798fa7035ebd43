"""Sizes: plain integers, or expressions in named dimensions that are known only at run time.

A `Dim` is a polynomial with integer coefficients in one canonical form, so `batch * (past + seq)` equals
`batch*past + batch*seq`. Division, `min` and `max` that do not simplify become opaque factors. An expression
that reduces to a constant is always returned as an `int`.
"""

from __future__ import annotations

import ast
import functools
import keyword
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from shoal.errors import ShoalError, user_line

MAX_EXPRESSION_LENGTH = 10_000
_PROOF_STEPS = 6
_MAX_PROOF_LENGTH = 400


class Atom(NamedTuple):
    """A factor of a polynomial: a named dimension, or the `//`, `min` or `max` of two sizes. It sorts by its
    text."""

    text: str
    function: str
    arguments: tuple[Any, ...]


Monomial: TypeAlias = tuple[Atom, ...]


class Dim:
    """A symbolic size. It compares equal to its text, so `x.shape == ("batch", 8)` holds."""

    __slots__ = ("name", "terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.text = " + ".join(_term_text(*term) for term in self.terms.items())
        if len(self.text) > MAX_EXPRESSION_LENGTH:
            raise ShoalError(f"a size expression is longer than {MAX_EXPRESSION_LENGTH} characters")
        self.name: str | None = None
        """The name of the dimension if the size is a single named dimension, and otherwise None."""
        match list(self.terms.items()):
            case [((Atom(_, "name", (name,)),), 1)]:
                self.name = name

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if isinstance(other, Dim) else other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Dim) else self._defer(other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Dim) else self._defer(other)

    def __radd__(self, other: int) -> Size:
        return self.__add__(other)

    def __rmul__(self, other: int) -> Size:
        return self.__mul__(other)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other) if isinstance(other, int | Dim) else self._defer(other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_divide(other, self) if isinstance(other, int) else self._defer(other)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def _defer(self, other: object) -> Size:
        """Returns NotImplemented so that a Value on the other side handles the operator. With a plain number
        the size's value would be needed at trace time, which is an error."""
        if isinstance(other, float | np.floating) or type(other) in (int, Dim):
            self._is_unknown()
        return NotImplemented  # type: ignore[no-any-return]

    def _is_unknown(self) -> NoReturn:
        raise ShoalError(
            f"the size {self} is not known until the program runs, so Python cannot compare or convert it. "
            f"Sizes have + - * // and %, and Graph.constant makes a Value of one ({user_line()})"
        )

    if not TYPE_CHECKING:  # so that the type checker still rejects these in Shoal's own code
        __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _defer
        __int__ = __float__ = __index__ = _is_unknown


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def named(name: str) -> Dim:
    """The dimension called `name`, which may be any text."""
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return Dim({(Atom(name if plain else ascii(name), "name", (name,)),): 1})


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def total(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.add, sizes, 0)


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_divide(a, multiple) * multiple


def minimum(a: Size, b: Size) -> Size:
    return a if surely_at_least(b, a) else b if surely_at_least(a, b) else _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return b if surely_at_least(b, a) else a if surely_at_least(a, b) else _extreme("max", a, b)


def surely_at_least(a: Size, b: Size) -> bool:
    """Whether a >= b can be proved for all values of the dimensions. False means false or unknown."""
    difference = a - b
    return difference >= 0 if isinstance(difference, int) else _never_negative(difference, _PROOF_STEPS)


def replace_axis(per_axis: Sequence[Any], axis: int, *entries: Any) -> tuple[Any, ...]:
    """Returns a shape, or any other per-axis sequence, with the entry at `axis` replaced by `entries`."""
    return (*per_axis[:axis], *entries, *per_axis[axis + 1 :])


def exact_quotient(a: Size, b: Size) -> Size | None:
    """Returns a / b if b divides a for all values of the dimensions, and otherwise None."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    return None if b == 0 else _long_division(a, b)


@functools.lru_cache(maxsize=4096)
def names_in(size: Size) -> frozenset[str]:
    """The named dimensions that a size depends on."""
    names: set[str] = set()
    for atoms in _terms(size):
        for atom in atoms:
            names.update(*([atom.arguments] if atom.function == "name" else map(names_in, atom.arguments)))
    return frozenset(names)


def names_within(item: Any) -> set[str]:
    """The named dimensions of every size in nested tuples."""
    if isinstance(item, tuple):
        return set().union(*map(names_within, item))
    return set(names_in(item)) if isinstance(item, Dim) else set()


def interpret(size: Size, values: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """Evaluates a symbolic size over any number type, such as kernel expressions, given the dimensions'
    values and implementations of `//`, `min` and `max`."""
    if isinstance(size, int):
        return size

    def factor(atom: Atom) -> Any:
        if atom.function == "name":
            return values[atom.arguments[0]]
        return functions[atom.function](*(interpret(part, values, functions) for part in atom.arguments))

    return sum(math.prod(map(factor, atoms), start=scale) for atoms, scale in size.terms.items())


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """Evaluates a size, given the value of each dimension. Division by zero gives 0."""
    if isinstance(size, int):
        return size
    return int(interpret(size, values, _INTEGER_FUNCTIONS)) if size.name is None else values[size.name]


def parse(text: str) -> Size:
    """Read a size from its text: names, integers, `+ - * //`, `min` and `max`."""

    def read(tree: ast.expr) -> Size:
        match tree:
            case ast.Name(id=name) | ast.Constant(value=str(name)):
                return named(name)
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -read(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(func=ast.Name(id="min" | "max" as function), args=[a, b], keywords=[]):
                return (minimum if function == "min" else maximum)(read(a), read(b))
        raise ValueError(tree)

    try:
        if len(text) <= MAX_EXPRESSION_LENGTH:
            return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError, ZeroDivisionError):
        pass
    raise ShoalError(f"{text[:80]!r} is not a size: write a name, or an expression such as 'past + seq'")


def as_size(spec: Any) -> Size:
    """Converts a user's integer, Dim, dimension name or size expression to a size."""
    if isinstance(spec, Dim):
        return spec
    if isinstance(spec, str):
        return named(spec) if spec.isidentifier() else parse(spec)
    try:
        return operator.index(spec)
    except TypeError:
        raise ShoalError(f"a size is an integer or the name of a dimension, and {spec!r} is not") from None


def as_shape(spec: Any) -> Shape:
    return tuple(map(as_size, as_list(spec)))


def as_list(spec: Any) -> list[Any]:
    """The items of a sequence or an array as a list. Any other object becomes a list of one."""
    several = isinstance(spec, tuple | list | range) or (isinstance(spec, np.ndarray) and spec.ndim > 0)
    return list(spec) if several else [spec]


_OPERATORS: dict[type[ast.operator], Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "//": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
}


def _term_text(atoms: Monomial, coefficient: int) -> str:
    scale = [str(coefficient)] if coefficient != 1 or not atoms else []
    return "*".join(scale + [atom.text for atom in atoms])


def _terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): size}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    sums = {atoms: coefficient for atoms, coefficient in sums.items() if coefficient}
    return Dim(sums) if any(sums) else sums.get((), 0)


@functools.lru_cache(maxsize=4096)
def _add(a: Size, b: Size) -> Size:
    return _collect([*_terms(a).items(), *_terms(b).items()])


@functools.lru_cache(maxsize=4096)
def _multiply(a: Size, b: Size) -> Size:
    return _collect((tuple(sorted(x + y)), c * d) for x, c in _terms(a).items() for y, d in _terms(b).items())


@functools.lru_cache(maxsize=4096)
def _long_division(a: Size, b: Size) -> Size | None:
    quotient: Size = 0
    divisor, divisor_scale = next(iter(_terms(b).items()))
    while a != 0:
        atoms, scale = next(iter(_terms(a).items()))
        rest = list(atoms)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if scale % divisor_scale:
            return None
        term = _collect([(tuple(rest), scale // divisor_scale)])
        quotient, a = quotient + term, a - term * b
    return quotient


def _floor_divide(a: Size, b: Size) -> Size:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    whole: Size = 0
    if isinstance(b, int):
        if b < 0:
            return -a // -b
        if surely_at_least(a, 0) and surely_at_least(b - 1, a):
            return 0
        whole = _collect((atoms, scale // b) for atoms, scale in _terms(a).items())
        a -= whole * b
        if isinstance(a, int):
            return whole
        for inner, scale in _lone_factors(a):
            if scale == 1 and (fraction := _fraction(inner)):  # (x // q + rest) // b is one division
                return whole + (fraction[0] + (a - _size_of(inner)) * fraction[1]) // (fraction[1] * b)
    return whole + Dim({(Atom(f"(({a}) // ({b}))", "//", (a, b)),): 1})


def _extreme(function: str, a: Size, b: Size) -> Dim:
    a, b = sorted((a, b), key=str)
    return Dim({(Atom(f"{function}({a}, {b})", function, (a, b)),): 1})


def _size_of(atom: Atom) -> Dim:
    return Dim({(atom,): 1})


def _lone_factors(size: Dim) -> list[tuple[Atom, int]]:
    """The terms of a size that are a single `//`, `min` or `max`, with their coefficients, outermost
    first."""
    found = [(atoms[0], scale) for atoms, scale in size.terms.items() if len(atoms) == 1]
    return sorted((x for x in found if x[0].function != "name"), key=lambda term: -len(term[0].text))


def _fraction(atom: Atom) -> tuple[Size, int] | None:
    """The numerator and denominator, if the atom is a floor division by a constant."""
    return atom.arguments if atom.function == "//" and isinstance(atom.arguments[1], int) else None


@functools.lru_cache(maxsize=4096)
def _never_negative(size: Size, steps: int) -> bool:
    """Tries to prove that a size is never negative. Each step replaces one `//`, `min` or `max` with its
    bounds."""
    if all(scale >= 0 and all(map(_surely_nonnegative, atoms)) for atoms, scale in _terms(size).items()):
        return True
    if isinstance(size, int) or not steps or len(size.text) > _MAX_PROOF_LENGTH:
        return False
    for atom, scale in _lone_factors(size):
        rest = size - scale * _size_of(atom)
        if fraction := _fraction(atom):
            x, q = fraction  # q * (x // q) is from x - q + 1 to x, and q * size > -q is enough
            return _never_negative(q * rest + scale * (x - q + 1 if scale > 0 else x) + q - 1, steps - 1)
        if atom.function != "//":
            holds = any if (atom.function == "max") == (scale > 0) else all
            return holds(_never_negative(rest + scale * x, steps - 1) for x in atom.arguments)
    return False


@functools.lru_cache(maxsize=4096)
def _surely_nonnegative(atom: Atom) -> bool:
    if atom.function == "name":
        return True
    return (any if atom.function == "max" else all)(surely_at_least(part, 0) for part in atom.arguments)
