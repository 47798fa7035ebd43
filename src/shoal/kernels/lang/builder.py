"""Statements of the kernel language, and the builder that collects them into a function."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shoal.ir import DType
from shoal.ir.dtypes import HALF_FLOATS
from shoal.kernels.lang.expr import INDEX, Expr, Index, Term, as_expr, literal


def carrier(dtype: DType) -> DType:
    """The type that holds an element in a kernel. 16-bit floats travel as their bits."""
    return DType.uint16 if dtype in HALF_FLOATS else dtype


class Memory(NamedTuple):
    """An array of `dtype`: a parameter, a local array or an address, from element `start` on."""

    base: Expr
    dtype: DType
    start: Index = 0

    def __add__(self, elements: Index) -> Memory:  # type: ignore[override]
        return Memory(self.base, self.dtype, self.start + elements)

    def as_dtype(self, dtype: DType) -> Memory:
        """The same bytes as wider elements."""
        return Memory(Expr("offset", self.dtype, 1, [self.base, as_expr(self.start)]), dtype)


def memory_at(address: Term, dtype: DType = INDEX) -> Memory:
    return Memory(Expr("pointer", INDEX, 1, [as_expr(address)]), dtype)


def address_of(memory: Memory) -> Expr:
    return Expr("address", INDEX, 1, [memory.base]) + memory.start * memory.dtype.itemsize


@dataclass(eq=False)
class Statement:
    """`let` evaluates its argument here. `loop`, `repeat` and `if` hold blocks. The rest are effects."""

    kind: str
    args: tuple[Expr, ...] = ()
    blocks: tuple[list[Statement], ...] = ()


@dataclass
class Function:
    """Takes scalars and arrays that do not overlap, and returns an int64."""

    parameters: list[Expr] = field(default_factory=list)
    locals: list[Expr] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


class Variable:
    def __init__(self, builder: Builder, cell: Expr) -> None:
        self._builder, self._cell = builder, cell

    def get(self) -> Expr:
        return self._builder.let(Expr("get", self._cell.dtype, self._cell.lanes, [self._cell]))

    def set(self, value: Term) -> None:
        self._builder.emit("set", self._cell, as_expr(value, self._cell.dtype).spread(self._cell.lanes))


class Builder:
    index = INDEX
    """The type of indices and loop counters."""

    def __init__(self) -> None:
        self.function = Function()
        self._block = self.function.body

    def emit(self, kind: str, *args: Expr) -> None:
        self._block.append(Statement(kind, args))

    def let(self, value: Expr) -> Expr:
        """Evaluate here. Otherwise an expression is evaluated wherever it is first used."""
        self.emit("let", value)
        return value

    def pin(self, index: Index) -> Index:
        return index if isinstance(index, int) else self.let(index)

    def scalar_parameter(self) -> Expr:
        self.function.parameters.append(Expr("scalar", INDEX, 1))
        return self.function.parameters[-1]

    def array_parameter(self, dtype: DType) -> Memory:
        self.function.parameters.append(Expr("array", dtype, 1))
        return Memory(self.function.parameters[-1], dtype)

    def local_array(self, dtype: DType, count: int) -> Memory:
        self.function.locals.append(Expr("local", dtype, 1, detail=count))
        return Memory(self.function.locals[-1], dtype)

    def variable(self, initial: Term) -> Variable:
        value = as_expr(initial)
        self.function.locals.append(Expr("cell", value.dtype, value.lanes))
        variable = Variable(self, self.function.locals[-1])
        variable.set(value)
        return variable

    def load(self, memory: Memory, index: Index = 0, lanes: int = 1, mask: Expr | None = None) -> Expr:
        """Consecutive elements, or one for each lane of a vector of indices. Masked lanes read as 0."""
        place = as_expr(memory.start + index, self.index)
        stored = DType.uint8 if memory.dtype is DType.bool else carrier(memory.dtype)
        args = [memory.base, place] if mask is None else [memory.base, place, mask]
        return self.let(Expr("load", stored, max(lanes, place.lanes), args)).to(carrier(memory.dtype))

    def store(self, memory: Memory, index: Index, value: Term, mask: Expr | None = None) -> None:
        place = as_expr(memory.start + index, self.index)
        stored = as_expr(value, carrier(memory.dtype))
        assert stored.dtype is carrier(memory.dtype), (stored.dtype, memory.dtype)
        stored = stored.to(DType.uint8) if memory.dtype is DType.bool else stored
        self.emit("store", memory.base, place, stored, *([] if mask is None else [mask]))

    def prefetch(self, memory: Memory, index: Index, level: int = 1) -> None:
        """Start fetching into the given level of cache. The element need not exist."""
        self.emit("prefetch", address_of(memory + index), literal(level, INDEX))

    def atomic(self, operation: str, memory: Memory, index: Index, operand: Term = 0) -> Expr:
        """`load`, `add` or `exchange` an int64 in one order for all threads, and return the old value."""
        return self._effect("atomic", operation, [address_of(memory + index), as_expr(operand)])

    def call(self, callee: str | Expr, *arguments: Term, returns: DType = INDEX) -> Expr:
        """Call a C function, by name or address, whose arguments are integers or pointers."""
        name, first = (callee, []) if isinstance(callee, str) else (None, [callee])
        return self._effect("call", name, [*first, *map(as_expr, arguments)], returns)

    def finish(self, result: Term = 0) -> None:
        """Return from the function."""
        self.emit("return", as_expr(result))

    def leave(self) -> None:
        """Leave the innermost loop."""
        self.emit("break")

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """`for counter in range(start, stop, step)`. A loop that is known to run once is just its body."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            if start < stop <= start + step:
                yield start
                return
            if stop <= start:
                with self._inside([]):
                    yield start
                return
        counter = Expr("counter", self.index, 1)
        with self._nested("loop", counter, *(as_expr(bound, self.index) for bound in (start, stop, step))):
            yield counter

    def repeat(self) -> contextlib.AbstractContextManager[None]:
        """Loop until `leave` or `finish`."""
        return self._nested("repeat")

    def when(self, condition: Expr | bool) -> contextlib.AbstractContextManager[None]:
        if isinstance(condition, bool):
            return self._inside(self._block if condition else [])
        return self._nested("if", condition)

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other branch of the `when` that has just ended, whose condition was an expression."""
        statement = self._block[-1]
        assert statement.kind == "if"
        statement.blocks += ([],)
        return self._inside(statement.blocks[1])

    def _effect(self, op: str, detail: Any, args: Sequence[Expr], dtype: DType = INDEX) -> Expr:
        return self.let(Expr(op, dtype, 1, args, detail))

    def _nested(self, kind: str, *args: Expr) -> contextlib.AbstractContextManager[None]:
        self._block.append(Statement(kind, args, ([],)))
        return self._inside(self._block[-1].blocks[0])

    @contextlib.contextmanager
    def _inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer
